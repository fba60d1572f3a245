"""A pass that is run again and again with gradients, while what no noise reaches is computed once."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from dubito.core.fallbacks import log_fallback
from dubito.core.maps import Maps
from dubito.core.protocols import Noise
from dubito.engines.forward import Forward
from dubito.engines.recorder import Recorder
from dubito.engines.rewrite import resizes_deferred
from dubito.engines.tape import Diverged, Tape


class _TrainingRecorder(Recorder):
    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        # A layer that trains draws its random numbers from its own tensors, so those steps are on the tape.
        super().saw_output(output, used_generator=False)


class CachedForward:
    """Without ``record``, or where there can be no tape, the whole model runs each time.

    Attributes:
        size: The bytes that it keeps alive, beside the model.
    """

    def __init__(self, forward: Forward, record: bool) -> None:
        self._tape = _recorded(forward) if record else None
        self._forward: Forward | None = None
        self.size = _keep_constants(self._tape) if self._tape else 0
        if self._tape is None or any(step.is_guard for step in self._tape.steps):
            self._forward = replace(forward, images=forward.images.clone())
            self.size += forward.images.nbytes

    def play(self, value_of: Callable[[Noise], Tensor]) -> Maps:
        if tape := self._tape:
            try:
                return Maps(tape.play(lambda slot: value_of(tape.noises[slot]))[0][None], tape.resizes)
            except Diverged:
                log_fallback("Some steps of fitting run the whole model", "its code branches on what is learned")
        assert self._forward
        return Maps(self._forward.differentiable(value_of)[None])


def _recorded(forward: Forward) -> Tape | None:
    recorder = _TrainingRecorder()
    recorder.record(forward)
    if recorder.obstacle:
        log_fallback(f"Every step of fitting runs the whole {type(forward.model).__name__}", recorder.obstacle)
    return recorder.tape and resizes_deferred(recorder.tape)


def _keep_constants(tape: Tape) -> int:
    """Autograd refuses tensors from inference mode, so each becomes a copy. Returns their bytes."""
    copies: dict[int, tuple[Tensor, Tensor]] = {}
    for slot in {slot for step in tape.steps for slot in step.reads()}:
        if (constant := slot.constant) is None:
            continue
        if constant.is_inference() and id(constant) not in copies:
            copies[id(constant)] = constant, constant.clone()
        slot.constant = copies[id(constant)][1] if constant.is_inference() else constant.detach()
    return sum(copy.nbytes for _, copy in copies.values())
