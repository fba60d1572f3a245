"""Exact rewrites that make a tape cheaper to play. They read the weights afresh on every call."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch

from dubito.core.maps import Resize
from dubito.engines.layout import CONVOLUTIONS, aten
from dubito.engines.tape import Slot, Step, Tape

RESIZE_MODES = {
    aten.upsample_bilinear2d.vec: "bilinear",
    aten.upsample_bicubic2d.vec: "bicubic",
    aten.upsample_nearest2d.vec: "nearest",
}


def shortened(tape: Tape) -> Tape:
    """With the rewrites that suit any engine."""
    tape = resizes_deferred(tape)
    return tape if tape.writes_through_views else _fuse_pairs(tape, _fold_batch_norm)


def optimised(tape: Tape) -> Tape:
    """For playing in torch."""
    tape = shortened(tape)
    if tape.writes_through_views:
        return tape
    # Weights are laid out before they are masked, which spares each draw a copy, and the features that they read after.
    return _with_channels_last(masks_folded(_with_channels_last(tape)))


def masks_folded(tape: Tape) -> Tape:
    return _fuse_pairs(tape, _fold_channel_mask)


def resizes_deferred(tape: Tape) -> Tape:
    """Leave a closing resize to the summary, which then never holds a draw at full size."""
    while tape.steps and tape.steps[-1].results == [tape.output]:
        last = tape.steps[-1]
        resizes = tape.resizes
        if last.op in RESIZE_MODES:
            named = last.named()
            scale = named["scale_factors"] and tuple(named["scale_factors"])
            resize = Resize(tuple(tape.output.shape[2:]), RESIZE_MODES[last.op], named.get("align_corners"), scale)
            resizes = (resize, *resizes)
        elif last.op is not aten.contiguous.default:
            break
        tape = replace(tape, steps=tape.steps[:-1], output=last.args[0], resizes=resizes)
    return tape


def _fuse_pairs(tape: Tape, fuse: Callable[[Step, Step], list[Step] | None]) -> Tape:
    """Put ``fuse(first, second)`` in place of each pair where only ``second`` reads what ``first`` makes."""
    replacements: dict[Step, list[Step]] = {}
    for first, second in _private_pairs(tape):
        if first not in replacements and (fused := fuse(first, second)):
            replacements[first], replacements[second] = fused, []
    return replace(tape, steps=[new for step in tape.steps for new in replacements.get(step, [step])])


def _private_pairs(tape: Tape) -> Iterator[tuple[Step, Step]]:
    readers = Counter([tape.output, *(slot for step in tape.steps for slot in step.reads())])
    makers = {slot: step for step in reversed(tape.steps) for slot in step.makes()}
    for step in tape.steps:
        if step.args and isinstance(source := step.args[0], Slot) and readers[source] == 1 and source in makers:
            yield makers[source], step


def _fold_batch_norm(convolution: Step, norm: Step) -> list[Step] | None:
    if convolution.op not in CONVOLUTIONS or norm.op is not aten.batch_norm.default:
        return None
    layer, stats = _constants(convolution), _constants(norm)
    if layer is None or stats is None or stats["training"] or layer["weight"].dtype != torch.float32:
        return None
    scale = (stats["running_var"] + stats["eps"]).rsqrt() * _or(stats["weight"], 1)
    bias = (_or(layer["bias"], 0) - stats["running_mean"]) * scale + _or(stats["bias"], 0)
    weight = layer["weight"] * scale[:, None, None, None]
    args = [convolution.args[0], _constant(weight), _constant(bias), *convolution.args[3:]]
    return [replace(convolution, args=args, results=norm.results)]


def _fold_channel_mask(product: Step, layer: Step) -> list[Step] | None:
    """Mask the weights in place of the shared features: a batch of draws is then one wide layer."""
    if product.op is not aten.mul.Tensor or layer.op not in (*CONVOLUTIONS, aten.linear.default):
        return None
    features, mask, weight = *product.args, layer.args[1]
    if not isinstance(mask, Slot) or features.constant is None or weight.constant is None:
        return None
    axis = -1 if layer.op is aten.linear.default else 1
    one_per_channel = len(mask.shape) == len(features.shape) and mask.shape.numel() == mask.shape[axis]
    ungrouped = weight.shape[1] == mask.shape[axis] == features.shape[axis] if one_per_channel else False
    if not ungrouped or weight.shape.numel() >= features.shape.numel():
        return None
    flat_mask, masked = (
        Slot(torch.Size([1, weight.shape[1], *[1] * (len(weight.shape) - 2)])),
        Slot(weight.shape),
    )
    return [
        Step(aten.reshape.default, [mask, flat_mask.shape], {}, [flat_mask]),
        Step(aten.mul.Tensor, [weight, flat_mask], {}, [masked]),
        replace(layer, args=[features, masked, *layer.args[2:]]),
    ]


def _with_channels_last(tape: Tape) -> Tape:
    return replace(tape, steps=[_with_channels_last_constants(step) for step in tape.steps])


def _with_channels_last_constants(step: Step) -> Step:
    if step.op not in CONVOLUTIONS:
        return step
    maps_and_weight = (
        slot
        if slot.constant is None or len(slot.shape) != 4
        else _constant(slot.constant.contiguous(memory_format=torch.channels_last))
        for slot in step.args[:2]
    )
    return replace(step, args=[*maps_and_weight, *step.args[2:]])


def _constants(step: Step) -> dict[str, Any] | None:
    """The arguments after the first, by name, if no noise reaches any of them."""
    if any(slot.constant is None for slot in step.reads()[1:]):
        return None
    return {name: value.constant if isinstance(value, Slot) else value for name, value in step.named().items()}


def _constant(tensor: torch.Tensor) -> Slot:
    return Slot(tensor.shape, constant=tensor)


def _or(tensor: torch.Tensor | None, default: float) -> torch.Tensor | float:
    return default if tensor is None else tensor
