"""Which noise reaches the output, and in which module it enters."""

from contextlib import AbstractContextManager, suppress
from functools import partial

from torch import Tensor, jit, nn

from dubito.core.errors import DubitoError, ModelError
from dubito.core.protocols import Noise, Site
from dubito.engines.forward import Forward, NoNoise, Observer
from dubito.engines.layout import CONVOLUTIONS, aten
from dubito.engines.recorder import Recorder
from dubito.engines.tape import Tape

_LAYERS = {*CONVOLUTIONS, aten.conv_transpose2d.input, aten.conv3d.default, aten.linear.default, aten.matmul.default}


class _SiteNamer(Observer):
    """Notes in which module each noise enters."""

    def __init__(self) -> None:
        super().__init__()
        self.sites: list[Site] = []
        self._running = [""]

    def watching(self, model: nn.Module) -> AbstractContextManager[object]:
        for name, module in model.named_modules():
            if not isinstance(module, jit.ScriptModule):
                module.register_forward_pre_hook(partial(self._enter, name))
                module.register_forward_hook(self._leave)
        return super().watching(model)

    def saw_noise(self, noise: Noise, value: Tensor) -> None:
        self.sites.append(Site(self._running[-1], noise))
        super().saw_noise(noise, value)

    def _enter(self, name: str, *_: object) -> None:
        self._running.append(name)

    def _leave(self, *_: object) -> None:
        self._running.pop()


class _SiteRecorder(_SiteNamer, Recorder):
    """Its tape also tells which of the sites reach the output."""


def find_sites(forward: Forward) -> list[Site]:
    """The sites in the order that one pass meets them. Where it cannot be recorded, all of them count."""
    with suppress(NoNoise):
        with suppress(ModelError):
            forward(0, seen := _SiteRecorder())
            return [site for site in seen.sites if seen.tape is None or site.noise in seen.tape.noises.values()]
        forward(0, namer := _SiteNamer())
        return namer.sites
    return []


def noise_is_last(forward: Forward) -> bool:
    """Whether a draw repeats at most one layer, and so costs next to nothing."""
    try:
        forward(0, recorder := Recorder())
    except DubitoError:
        return False
    return recorder.tape is not None and is_one_layer(recorder.tape)


def is_one_layer(tape: Tape) -> bool:
    return sum(step.op in _LAYERS for step in tape.steps) <= 1
