"""A predictor's whole call on one tape, from images to named outputs."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dubito.core.maps import Maps, Region, result_size
from dubito.core.prediction import Prediction
from dubito.core.torch_internals import Intercepted
from dubito.engines.forward import Forward
from dubito.engines.layout import call_plainly
from dubito.engines.parts import Part, SplitTrace, Values, without_writes
from dubito.engines.recorder import written_by
from dubito.engines.rewrite import masks_folded
from dubito.engines.tape import Slot, Tape
from dubito.engines.trace import CallKind, Trace, Tracer, Untraceable, trace
from dubito.predictor.predictor import Predictor

# Draws are summed in groups of about this many values, so that the graph's memory does not grow with their number.
_GROUP_VALUES = 10_000_000


def named_outputs(prediction: Prediction) -> dict[str, Tensor]:
    """What this kind of prediction adds, its labels if it has any, and then what all predictions have."""
    names = [each.name for each in fields(prediction) if each.repr]
    common = [each.name for each in fields(Prediction) if each.repr]
    ordered = [*(name for name in names if name not in common), "labels", "total", *common]
    return {name: value for name in ordered if isinstance(value := getattr(prediction, name, None), Tensor)}


def recorded(predictor: Predictor, prepare: Callable[[Tensor], Tensor], seed: int, images: Tensor) -> Part:
    """From ``images`` to the ``named_outputs``. ``prepare`` turns them into the model's input."""
    traced = predictor.variant(engine=(engine := ExportEngine()))
    with torch.inference_mode():
        traced(prepare(images), seed=seed)  # after which the model's own code need not run
        tracer = engine.tracer = _CallTracer()
        tracer.saw_input(images := images.clone())
        with tracer.watching(predictor.model), Intercepted(tracer.run):
            outputs = list(named_outputs(traced(prepare(images), seed=seed)).values())
        return tracer.part(outputs)


class _CallTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.written: list[Tensor] = []
        self._stored: dict[Slot, Tensor] = {}

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.written = [*self.written, *written_by(op, args, kwargs)][-3:]
        return super().run(op, args, kwargs)

    def store(self, constant: Tensor) -> None:
        """The graph holds ``constant`` itself, and not all that is computed from it."""
        self._stored[self._new_slot(constant)] = constant

    def part(self, outputs: list[Tensor]) -> Part:
        self._kept = list(map(self._slot, outputs))
        # The model has no branches by now. What is left are the predictor's checks for bad values.
        self._steps = [step for step in self._steps if not any(isinstance(each, bool) for each in step.results)]
        self.saw_output(outputs[0], used_generator=False)
        for slot, constant in self._stored.items():
            slot.constant = constant
        return Part([self.images], self.checked_tape().steps, self._kept)


class _Untiled(Maps):
    """Each tile would add its own nodes to the graph."""

    def tiles(self) -> Iterator[tuple[Region, Tensor]]:
        yield (), self.whole().clone()


class ExportEngine:
    """Traces the model once for each kind of call, and from then on only does arithmetic that a graph can hold."""

    def __init__(self) -> None:
        self.tracer = _CallTracer()
        self._traces: list[tuple[CallKind, SplitTrace]] = []

    def explain(self, forward: Forward) -> str:
        return "Every draw is written out as plain operations."

    def draws(self, forward: Forward) -> Iterator[Maps]:
        held: list[Maps] = []
        sums: list[Tensor] = []
        for draw, maps in enumerate(self._each_draw(forward), 1):
            dense = forward.task.is_dense(maps.shape[1:], forward.images.shape)
            held.append(maps.resized(result_size(maps.shape[3:], forward.images.shape[2:])) if dense else maps)
            if draw == forward.samples or (len(held) + 1) * torch.Size(held[0].shape).numel() > _GROUP_VALUES:
                values = torch.cat([each.values for each in held])
                # ONNX Runtime would begin every group and hold them all in memory, unless each needs the last's sums.
                if sums:
                    values = values + 0 * torch.stack([each.flatten()[0] > 0 for each in sums]).sum().to(values)
                yield _Untiled(values, held[0].resizes)
                held, sums = [], self.tracer.written

    def _each_draw(self, forward: Forward) -> Iterator[Maps]:
        kind = CallKind.of(forward)
        if (split := next((each for known, each in self._traces if known == kind), None)) is None:
            self._traces.append((kind, split := _split(trace(forward))))

        def noise_for(slot: Slot, draw: int) -> Tensor:
            """A mask is stored in a byte for each unit, beside its scale."""
            noise = forward.in_turn(split.noises[slot]).sample(range(draw, draw + 1))[0]
            scale = float(noise.max())
            is_mask = noise.equal((noise != 0) * scale)
            self.tracer.store(stored := (noise != 0 if is_mask else noise).clone(memory_format=torch.contiguous_format))
            return stored.float() * scale if is_mask else stored

        if not split.shares_features:
            return split.draws(forward, noise_for)
        tape = masks_folded(split.rest(forward))
        outputs = (tape.play(partial(noise_for, draw=draw), call_plainly)[0] for draw in range(forward.samples))
        return (Maps(output[None], tape.resizes) for output in outputs)


def _split(traced: Trace) -> SplitTrace:
    try:
        return SplitTrace(without_writes(traced), lambda part: partial(_play, part))
    except Untraceable:
        # The exporter can follow writes through views. It also merges the steps that all draws repeat alike.
        return SplitTrace(traced, lambda part: partial(_play, part), share=False)


def _play(part: Part, values: Values) -> Values:
    """On copies, since its steps may write to them."""
    tape = Tape({}, part.steps, part.outputs[0], kept=part.outputs[1:])
    return dict(zip(part.outputs, tape.play(lambda slot: values[slot].clone(), call_plainly), strict=True))
