"""Draws in the plain operations that an exporter can follow."""

from collections.abc import Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from dubito.core.maps import Maps, Region, result_size
from dubito.engines.fast import FastEngine
from dubito.engines.forward import Forward
from dubito.engines.layout import call_plainly
from dubito.engines.parts import Part, SplitTrace, without_writes
from dubito.engines.rewrite import masks_folded
from dubito.engines.tape import Slot, Tape
from dubito.engines.trace import Trace, Untraceable, trace

# Draws are summed in groups of about this many values, so that the graph's memory does not grow with their number.
_GROUP_VALUES = 10_000_000


class _Untiled(Maps):
    """Tiles suit the cache, but each would add its own nodes to the graph."""

    is_for_any_input = True

    def copied_values(self) -> Tensor:
        return self.values.clone()

    def tiles(self) -> Iterator[tuple[Region, Tensor]]:
        yield (), self.whole().clone()


class ExportEngine(FastEngine):
    """Traces the model in its first call, and from then on only does arithmetic. All calls must be alike."""

    def __init__(self) -> None:
        self._split: SplitTrace | None = None
        self._noises: dict[Slot, list[tuple[Tensor, float]]] = {}

    def draws(self, forward: Forward) -> Iterator[Maps]:
        if self._split is None:
            self._split = _split(trace(forward))
            for slot, noise in self._split.noises.items():
                self._noises[slot] = [_packed(noise.sample(range(n, n + 1))[0]) for n in range(forward.samples)]
        held: list[Maps] = []
        for draw, maps in enumerate(self._each_draw(self._split, forward), 1):
            dense = forward.task.is_dense(maps.shape[1:], forward.images.shape)
            held.append(maps.resized(result_size(maps.shape[3:], forward.images.shape[2:])) if dense else maps)
            if draw == forward.samples or (len(held) + 1) * torch.Size(held[0].shape).numel() > _GROUP_VALUES:
                yield _Untiled(torch.cat([each.values for each in held]), held[0].resizes)
                held = []

    def _each_draw(self, split: SplitTrace, forward: Forward) -> Iterator[Maps]:
        if not split.shares_taps:
            return split.draws(forward, self._noise)
        tape = masks_folded(split.rest(forward))
        outputs = (tape.play_all(partial(self._noise, draw=draw), call_plainly)[0] for draw in range(forward.samples))
        return (Maps(output[None], tape.resizes) for output in outputs)

    def _noise(self, slot: Slot, draw: int) -> Tensor:
        values, scale = self._noises[slot][draw]
        return values.float() * scale if values.dtype == torch.bool else values


def _split(traced: Trace) -> SplitTrace:
    for slot in {slot for step in traced.tape.steps for slot in step.reads()}:
        if slot.constant is not None:
            slot.constant = slot.constant.detach().clone(memory_format=torch.contiguous_format)
    try:
        return SplitTrace(without_writes(traced), lambda part: partial(_play, part))
    except Untraceable:
        # The exporter can follow writes through views. It also merges the steps that all draws repeat alike.
        return SplitTrace(traced, lambda part: partial(_play_on_copies, part), share=False)


def _play(part: Part, values: Mapping[Slot, Tensor]) -> Mapping[Slot, Tensor]:
    tape = Tape({}, part.steps, part.outputs[0], kept=part.outputs[1:])
    return dict(zip(part.outputs, tape.play_all(values.__getitem__, call_plainly), strict=True))


def _play_on_copies(part: Part, values: Mapping[Slot, Tensor]) -> Mapping[Slot, Tensor]:
    return _play(part, {slot: values[slot].clone() for slot in part.inputs})


def _packed(noise: Tensor) -> tuple[Tensor, float]:
    """A mask is stored in a byte for each unit, beside its scale."""
    noise, scale = noise.contiguous(), float(noise.max())
    return (noise != 0 if noise.equal((noise != 0) * scale) else noise), scale
