"""Which noise reaches the output, and in which module it enters."""

from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, jit, nn

from dubito.core.errors import DubitoError, ModelError
from dubito.core.protocols import Noise, Site
from dubito.engines.forward import Forward, NoNoise, Observer
from dubito.engines.layout import CONVOLUTIONS, aten
from dubito.engines.recorder import Recorder
from dubito.engines.tape import Tape

_LAYERS = {*CONVOLUTIONS, aten.conv_transpose2d.input, aten.conv3d.default, aten.linear.default, aten.matmul.default}


class _SiteNamer(Observer):
    def __init__(self, inner: Observer) -> None:
        self.inner = inner
        self.running = [""]
        self.sites: list[Site] = []

    def watching(self, model: nn.Module) -> AbstractContextManager[object]:
        for name, module in model.named_modules():
            if not isinstance(module, jit.ScriptModule):
                module.register_forward_pre_hook(partial(self.enter, name))
                module.register_forward_hook(self.leave)
        return self.inner.watching(model)

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.inner.run(op, args, kwargs)

    def saw_noise(self, noise: Noise, value: Tensor) -> None:
        self.sites.append(Site(self.running[-1], noise))
        self.inner.saw_noise(noise, value)

    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        self.inner.saw_output(output, used_generator)

    def enter(self, name: str, *_: object) -> None:
        self.running.append(name)

    def leave(self, *_: object) -> None:
        self.running.pop()


def find_sites(forward: Forward) -> list[Site]:
    """The sites in the order that one pass meets them. Where it cannot be recorded, all of them count."""
    recorder = Recorder()
    try:
        sites = _named_sites(forward, recorder)
    except ModelError:
        return _named_sites(forward, Observer())
    return [site for site in sites if recorder.tape is None or site.noise in recorder.tape.noises.values()]


def noise_is_last(forward: Forward) -> bool:
    """Whether a draw repeats at most one layer, and so costs next to nothing."""
    try:
        forward(0, recorder := Recorder())
    except DubitoError:
        return False
    return recorder.tape is not None and is_one_layer(recorder.tape)


def is_one_layer(tape: Tape) -> bool:
    return sum(step.op in _LAYERS for step in tape.steps) <= 1


def _named_sites(forward: Forward, observer: Observer) -> list[Site]:
    try:
        forward(0, namer := _SiteNamer(observer))
    except NoNoise:
        return []
    return namer.sites
