"""The engine of one video stream or one long job: the model, as it is at the start, in ONNX Runtime."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from dubito.core.errors import first_line
from dubito.core.maps import Maps
from dubito.engines.agreement import agrees
from dubito.engines.fast import FastEngine, gathered, replayed
from dubito.engines.forward import Forward, Turn
from dubito.engines.hooks import FeatureCapture
from dubito.engines.parts import SplitTrace, without_writes
from dubito.engines.rewrite import optimised
from dubito.engines.tape import Slot
from dubito.engines.trace import Untraceable, trace

# Frozen draws run one by one, while torch can play more than this many as one wide layer.
_MOST_DRAWS = 8
# Once one kind of call is frozen, another must come this often in a row, or changing sizes would freeze each frame.
_PATIENCE = 3


class OnnxEngine:
    """Gives what the plain loop gives, and turns to the fast runner for whatever it cannot freeze.

    Args:
        once: Freeze only the first kind of call that can be, so that no result depends on the calls before it.
    """

    def __init__(self, once: bool = False) -> None:
        self._once, self._fallback = once, FastEngine()
        self._kind: object = None
        self._frozen: SplitTrace | str = ""
        self._size: tuple[int, ...] = ()
        self._waiting: list[object] = []

    def draws(self, forward: Forward) -> Iterator[Maps]:
        frozen = self._frozen_for(forward)
        return self._fallback.draws(forward) if isinstance(frozen, str) else gathered(_play(frozen, forward))

    def is_frozen_for(self, size: Sequence[int]) -> bool:
        """Whether another call like the last, on images of ``size``, does without the model."""
        return self._size == tuple(size) and not isinstance(self._frozen, str)

    def explain(self, forward: Forward) -> str:
        frozen = self._frozen_for(forward)
        if isinstance(frozen, str):
            return f"The model is not frozen, because {frozen}. {self._fallback.explain(forward)}"
        return "The model is frozen in ONNX Runtime: {} operations run once a frame, and {} for each draw.".format(
            *frozen.operations
        )

    def _frozen_for(self, forward: Forward) -> SplitTrace | str:
        """Or the reason why there is none."""
        if not forward.images.is_cpu or forward.images.dtype != torch.float32 or forward.bfloat16:
            return "it does not run in float32 on the CPU"
        kind = _kind(forward)
        if kind != self._kind and self._once and not isinstance(self._frozen, str):
            return "the input is unlike the first"
        if kind != self._kind:
            self._waiting = [each for each in self._waiting if each == kind] + [kind]
            if self._kind is not None and len(self._waiting) < _PATIENCE:
                return "the input has only just changed"
            self._frozen, self._kind, self._size = _freeze(forward), kind, tuple(forward.images.shape[2:])
        self._waiting = []
        return self._frozen


def _kind(forward: Forward) -> object:
    """All that a trace depends on."""
    taps = {tap for capture in forward.captures for tap in capture.taps.values()}
    return (
        forward.model,
        forward.task,
        forward.posterior,
        forward.images.shape,
        forward.seed,
        _turn(forward).cycle,
        taps,
    )


def _turn(forward: Forward) -> Turn:
    return forward.turn or Turn(0, forward.samples)


def _freeze(forward: Forward) -> SplitTrace | str:
    if not find_spec("onnxruntime"):
        return "ONNX Runtime is not installed"
    try:
        from dubito.engines.onnx_session import Session

        frozen = SplitTrace(without_writes(trace(forward)), Session)
        return frozen if _passes_check(frozen, forward) else "the frozen model did not match the model's own output"
    except Untraceable as obstacle:
        return str(obstacle)
    except Exception as error:  # ONNX Runtime's errors share no base. A fault of the model's recurs in the fallback.
        return f"it could not be converted ({first_line(error)})"


def _play(frozen: SplitTrace, forward: Forward) -> Iterator[Maps]:
    def noise_for(slot: Slot, draw: int) -> Tensor:
        return forward.in_turn(frozen.noises[slot]).sample(range(draw, draw + 1))[0]

    if forward.samples <= _MOST_DRAWS or not frozen.shares_taps:
        return frozen.draws(forward, noise_for)
    with torch.inference_mode():
        tape = optimised(frozen.rest(forward))
    return replayed(tape, forward, range(forward.samples))


def _passes_check(frozen: SplitTrace, forward: Forward) -> bool:
    """On another image and draw than were traced, which shows any value that was frozen by mistake."""
    images = forward.images + torch.randn(forward.images.shape, generator=torch.Generator().manual_seed(0)) / 8
    taps = [tap for capture in forward.captures for tap in capture.taps.values()]
    ours, theirs = FeatureCapture(taps), FeatureCapture(taps)
    forward = replace(forward, images=images, samples=1, turn=Turn(1, _turn(forward).cycle))
    found = next(_play(frozen, replace(forward, captures=[ours]))).whole()[0]
    expected = replace(forward, captures=[theirs])(0)
    return (
        agrees(found, expected)
        and ours.features.keys() == theirs.features.keys()
        and all(agrees(ours.features[tap], values) for tap, values in theirs.features.items())
    )
