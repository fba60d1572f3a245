"""The engine of one video stream or one long job: the model, as it is at the start, in ONNX Runtime."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.util import find_spec

import torch
from torch import Tensor

from dubito.core.errors import first_line
from dubito.core.fallbacks import log_fallback
from dubito.core.maps import Maps
from dubito.engines.agreement import agrees
from dubito.engines.fast import FastEngine, gathered, replayed
from dubito.engines.forward import Forward, Turn
from dubito.engines.hooks import FeatureCapture
from dubito.engines.onnx_graphs import to_onnx
from dubito.engines.parts import Part, SplitTrace, Values, without_writes
from dubito.engines.rewrite import optimised
from dubito.engines.tape import Slot
from dubito.engines.trace import CallKind, Untraceable, trace

# Frozen draws run one by one, while torch can play more than this many as one wide layer.
_MOST_DRAWS = 8
# Each kind of call holds a copy of the weights. Past this many, a new kind takes the oldest one's place, but only
# once it has come so often in a row: otherwise changing sizes would freeze the model for every frame.
_MOST_KINDS, _PATIENCE = 4, 3


class OnnxEngine:
    """Gives what the plain loop gives, and turns to the fast engine for whatever it cannot freeze.

    Attributes:
        takes_new_kinds: Switch it off after the first prediction, and no result depends on the calls before it.
    """

    def __init__(self) -> None:
        self.takes_new_kinds = True
        self._fallback, self._lock = FastEngine(), threading.Lock()
        self._frozen: list[tuple[CallKind, SplitTrace | str]] = []
        self._waiting: list[CallKind] = []

    def draws(self, forward: Forward) -> Iterator[Maps]:
        frozen = self._frozen_for(forward)
        if not isinstance(frozen, str):
            return gathered(_play(frozen, forward))
        log_fallback(f"{type(forward.model).__name__} runs in PyTorch and not in ONNX Runtime", frozen)
        return self._fallback.draws(forward)

    def is_frozen_for(self, size: Sequence[int]) -> bool:
        """Whether more calls like the earlier ones, on images of ``size``, do without the model."""
        outcomes = [each for kind, each in list(self._frozen) if kind.shape[2:] == tuple(size)]
        return bool(outcomes) and not any(isinstance(each, str) for each in outcomes)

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
        kind = CallKind.of(forward)
        with self._lock:
            self._waiting = [each for each in self._waiting[1 - _PATIENCE :] if each == kind] + [kind]
            if frozen := next((each for known, each in self._frozen if known == kind), None):
                return frozen
            if not self.takes_new_kinds:
                return "the input is unlike the first"
            if len(self._frozen) == _MOST_KINDS and len(self._waiting) < _PATIENCE:
                return "the input has only just changed"
            self._frozen = [*self._frozen[1 - _MOST_KINDS :], (kind, _freeze(forward))]
            return self._frozen[-1][1]


class Session:
    """One part of a trace, run by ONNX Runtime."""

    def __init__(self, part: Part) -> None:
        import onnxruntime

        # Steps with indices, such as unpooling, are faster in PyTorch.
        if step := next((each for each in part.steps if each.is_guard), None):
            raise Untraceable(f"{step.op} is not among the operations that can be frozen")
        graph, constants = to_onnx(part)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.log_severity_level = 4  # a failure comes as an exception too
        # Threads that spin between runs would take the cores from torch's.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        # The session may go on reading them, so they are copies that it keeps alive.
        self._constants = [onnxruntime.OrtValue.ortvalue_from_numpy(each.numpy().copy()) for each in constants.values()]
        options.add_external_initializers(list(constants), self._constants)
        self._session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        self._inputs = {each.name: slot for each, slot in zip(self._session.get_inputs(), part.inputs, strict=True)}
        self._outputs = part.outputs

    def __call__(self, values: Values) -> Values:
        feed = {name: values[slot].detach().contiguous().numpy() for name, slot in self._inputs.items()}
        return dict(zip(self._outputs, map(torch.from_numpy, self._session.run(None, feed)), strict=True))


def _freeze(forward: Forward) -> SplitTrace | str:
    if missing := [name for name in ("onnxruntime", "onnxscript") if not find_spec(name)]:
        return f"{missing[0]} is not installed"
    try:
        frozen = SplitTrace(without_writes(trace(forward)), Session)
        return frozen if _passes_check(frozen, forward) else "the frozen model did not match the model's own output"
    except Untraceable as obstacle:
        return str(obstacle)
    except Exception as error:  # ONNX Runtime's errors share no base. A fault of the model's recurs in the fallback.
        return f"it could not be converted ({first_line(error)})"


def _play(frozen: SplitTrace, forward: Forward) -> Iterator[Maps]:
    def noise_for(slot: Slot, draw: int) -> Tensor:
        return forward.in_turn(frozen.noises[slot]).sample(range(draw, draw + 1))[0]

    if forward.samples <= _MOST_DRAWS or not frozen.shares_features:
        return frozen.draws(forward, noise_for)
    with torch.inference_mode():
        tape = optimised(frozen.rest(forward))
    return replayed(tape, forward, range(forward.samples))


def _passes_check(frozen: SplitTrace, forward: Forward) -> bool:
    """On another image and draw than were traced, which shows any value that was frozen by mistake."""
    images = forward.images + torch.randn(forward.images.shape, generator=torch.Generator().manual_seed(0)) / 8
    ours, theirs = FeatureCapture(forward.hooks), FeatureCapture(forward.hooks)
    forward = replace(forward, images=images, samples=1, turn=Turn(1, forward.cycle))
    found = next(_play(frozen, replace(forward, captures=[ours]))).whole()[0]
    expected = replace(forward, captures=[theirs])(0)
    return (
        agrees(found, expected)
        and ours.features.keys() == theirs.features.keys()
        and all(agrees(ours.features[hook], values) for hook, values in theirs.features.items())
    )
