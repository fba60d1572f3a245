"""A whole pass on one tape, which then stands in for the model on any input of that shape."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import Posterior, Task
from dubito.engines.forward import Forward
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.engines.layout import aten
from dubito.engines.recorder import Recorder
from dubito.engines.rewrite import shortened
from dubito.engines.tape import Slot, Step, Tape, leaves

# These find out their shape inside other operations, so they carry no tag that says so.
_SHAPED_BY_VALUES = {aten.nonzero_numpy.default, aten.where.default}


class Untraceable(DubitoError):
    """The message is a clause that says why one pass does not stand for all."""


@dataclass(frozen=True)
class Trace:
    """``tape`` reads ``images`` beside its noises, and keeps the (B, D, *) features at each of ``hooks``."""

    images: Slot
    tape: Tape
    hooks: list[FeatureHook]


class CallKind(NamedTuple):
    """All that a trace depends on."""

    model: nn.Module
    task: Task
    posterior: Posterior
    shape: torch.Size
    seed: int
    cycle: int
    hooks: set[FeatureHook]

    @classmethod
    def of(cls, call: Forward) -> "CallKind":
        return cls(call.model, call.task, call.posterior, call.images.shape, call.seed, call.cycle, set(call.hooks))


def trace(forward: Forward) -> Trace:
    """Draws are numbered as if there were no ``forward.turn``. The captures only say which hooks to keep."""
    tracer = Tracer()
    captures = [_TracedCapture(each, tracer) for each in forward.captures]
    tracer.record(replace(forward, samples=forward.cycle, turn=None, captures=captures))
    with torch.inference_mode():
        return Trace(tracer.images, shortened(tracer.checked_tape()), tracer.hooks)


class Tracer(Recorder):
    """Follows the images as if they were noise."""

    def __init__(self) -> None:
        super().__init__()
        self.hooks: list[FeatureHook] = []

    def saw_input(self, images: Tensor) -> None:
        self.images = self._new_slot(images)

    def checked_tape(self) -> Tape:
        if self.tape is None:
            raise Untraceable(str(self.obstacle).replace("noisy ", ""))
        if step := next(filter(_decides_by_data, self.tape.steps), None):
            raise Untraceable(f"what the model does depends on the values in a tensor ({step.op})")
        return self.tape

    def keep(self, hook: FeatureHook, value: Tensor) -> None:
        if hook not in self.hooks:
            # A copy, since the model may yet write to it.
            copy, moved = Slot(value.shape), Slot(value.movedim(hook.channel_axis, 1).shape)
            self._steps.append(Step(aten.clone.default, [self._slot(value)], {}, [copy]))
            self._steps.append(Step(aten.movedim.int, [copy, hook.channel_axis, 1], {}, [moved]))
            self._kept.append(moved)
            self.hooks.append(hook)


class _TracedCapture(FeatureCapture):
    def __init__(self, capture: FeatureCapture, tracer: Tracer) -> None:
        super().__init__(list(capture.hooks.values()))
        self._tracer = tracer

    def _keep(self, key: tuple[str, bool, int], value: Tensor) -> None:
        if hook := self.hooks.get(key):
            self._tracer.keep(hook, value)


def _decides_by_data(step: Step) -> bool:
    if step.op is aten.index.Tensor:
        indices = [each for each in leaves(step.args[1]) if isinstance(each, Slot)]
        return any(each.constant is None and each.dtype == torch.bool for each in indices)
    gives_number = any(not isinstance(result, Slot | None) for result in step.results)
    return gives_number or step.op in _SHAPED_BY_VALUES or torch.Tag.dynamic_output_shape in step.op.tags  # type: ignore[attr-defined]
