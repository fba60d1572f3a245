"""One call's wishes, and the summing of its draws."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from dubito.core.errors import DubitoError
from dubito.core.maps import Maps, result_size, unpadded_size
from dubito.core.prediction import Prediction
from dubito.core.summary import Summary
from dubito.engines.forward import Forward, Turn
from dubito.engines.hooks import FeatureCapture


@dataclass(frozen=True)
class Request:
    """The options of ``Predictor.__call__``, and what fitting and video need beside them.

    Attributes:
        capture: Gets features from the first pass.
        on_draws: Gets each group of decoded draws, at the padded size, and their size without padding. A call that
            starts over repeats them.
        coarse: Give the maps at half the input's size, if the model's own are no larger.
        conclude: Takes the result from the summary.
    """

    seed: int = 0
    samples: int | None = None
    variance: bool = False
    draws: bool = False
    capture: FeatureCapture | None = None
    on_draws: Callable[[Maps, Sequence[int]], None] = lambda maps, size: None
    turn: Turn | None = None
    coarse: bool = False
    conclude: Callable[[Summary, Sequence[int]], Prediction] = lambda summary, padded_size: summary.result()


def summarise(
    groups: Iterable[Maps], forward: Forward, request: Request, adjust: Callable[[Maps], Maps], unpadded: Sequence[int]
) -> tuple[Prediction, Sequence[int] | None]:
    """The prediction from groups of draws, and the size of the model's own maps if it makes any."""
    task, images_shape, basis = forward.task, forward.images.shape, forward.posterior.basis
    if request.draws and basis is not None:
        raise DubitoError("A closed form has no draws to give; for Laplace, wrap the model with closed_form=False.")
    summary, map_size, kept, stride, size = None, None, [], 1, tuple(images_shape[2:])
    shape: tuple[int, ...] = ()
    for maps in groups:
        if task.is_dense(maps.shape[1:], images_shape):
            map_size = maps.shape[3:]
            is_small = len(map_size) == 2 and 4 * maps.values.shape[3:].numel() <= 1.1 * math.prod(images_shape[2:])
            size = result_size(map_size, images_shape[2:])
            stride = 2 if request.coarse and is_small and size == images_shape[2:] else 1
            maps = maps.resized([math.ceil(length / stride) for length in size])
        maps = adjust(task.decode(replace(maps, basis=basis)))
        if summary and maps.shape[1:3] != shape:
            raise DubitoError(
                f"The draws differ in shape, {shape} and {maps.shape[1:3]}; give models with the same outputs."
            )
        shape = maps.shape[1:3]
        summary = summary or task.summary(maps, request.variance)
        summary.add(maps)
        request.on_draws(maps, unpadded_size(size, images_shape[2:], unpadded) if map_size else ())
        if request.draws:
            kept.append(task.each_draw(maps))
        del maps  # so that one group is gone before the next is computed
    assert summary is not None
    prediction = request.conclude(summary, images_shape[2:])
    prediction = prediction if prediction.map_size else prediction.resized(images_shape[2:])  # boxes, to pixels
    draws = torch.cat(kept) if kept else None
    return replace(prediction, stride=stride, is_enlarged=size != images_shape[2:], draws=draws), map_size
