"""Batches, made ready for a posterior to learn from."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.maps import on_grid, result_size, sparse_grid
from dubito.core.modules import dtype_of
from dubito.core.prediction import Prediction
from dubito.core.protocols import Noise, Posterior
from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.engines.cached_forward import CachedForward
from dubito.engines.forward import Forward
from dubito.predictor.pipeline import Pipeline
from dubito.tasks.label_check import LabelCheck

MEMORY = 2**31  # bytes, for all the cached batches of one run
_GRID_POINTS = 8192


@dataclass(frozen=True)
class GridBatch:
    cached_forward: CachedForward
    padded_size: Sequence[int]
    grid: tuple[slice, ...]
    targets: Tensor
    teacher: Any
    pixels: int | None

    def outputs(self, value_of: Callable[[Noise], Tensor]) -> Tensor:
        maps = self.cached_forward.play(value_of)
        return (maps.resized(result_size(maps.shape[3:], self.padded_size)) if self.grid else maps).at(self.grid)[0]


class GridBatchMaker:
    """``plain`` is the predictor with no noise."""

    def __init__(self, plain: Pipeline) -> None:
        self._plain, self._rng, self.label_check = plain, generator(0), LabelCheck()
        self._shapes: dict[torch.Size, Prediction] = {}

    def outline(self, images: Tensor) -> Prediction:
        """A prediction for such images that has the right shapes, and holds no values."""
        if images.shape[1:] not in self._shapes:
            self._shapes[images.shape[1:]] = self._plain(images[:1]).map(lambda values: values.to("meta"))
        return self._shapes[images.shape[1:]].map(
            lambda values: torch.zeros((), device=self._plain.device).expand(len(images), *values.shape[1:])
        )

    def forward(self, images: Tensor, posterior: Posterior, model: nn.Module | None = None) -> Forward:
        forward = self._plain.forward_for(images)
        forward = replace(forward, posterior=posterior, bfloat16=False, one_by_one=False)
        if model is None:
            return forward
        is_widened = forward.images.is_floating_point() and dtype_of(model) != self._plain.dtype
        return replace(forward, model=model, images=forward.images.float() if is_widened else forward.images)

    def cached_batch(
        self, batch: Batch, posterior: Posterior, model: nn.Module | None, teacher: Pipeline | None, record: bool
    ) -> GridBatch:
        task = self._plain.task
        outline, forward = self.outline(batch.images), self.forward(batch.images, posterior, model)
        is_dense = task.is_dense(outline.shape, batch.images.shape)
        grid = sparse_grid(outline.map_size if is_dense else (), _GRID_POINTS, self._rng)
        taught = None
        if teacher:
            taught = _taught(teacher, batch.images, outline).map(lambda values: on_grid(values, grid).clone())
        else:
            self.label_check.see(batch, outline)
        targets = taught.epistemic if taught else on_grid(task.lined_up(batch, outline).labels(), grid)
        pixels = int(np.prod([each.step for each in grid])) if is_dense else None
        return GridBatch(
            CachedForward(forward, record), forward.images.shape[2:], grid, targets.clone(), taught, pixels
        )


def _taught(teacher: Pipeline, images: Tensor, outline: Prediction) -> Prediction:
    prediction = teacher(images).map(lambda values: values.to(outline.total.device))
    if type(prediction) is not type(outline) or prediction.shape != outline.shape:
        raise DubitoError(
            f"The teacher gives a {type(prediction).__name__} of shape {tuple(prediction.shape)} and the model a "
            f"{type(outline).__name__} of {tuple(outline.shape)}; give a teacher for the same task and classes."
        )
    return replace(prediction, risk=None, novelty=None)


def within_memory(cached_batches: Iterable[GridBatch]) -> tuple[list[GridBatch], int]:
    """An even sample that fits in ``MEMORY``, and how many there were."""
    kept, count = Reservoir(MEMORY, generator(1), slack=0), 0
    for cached_batch in cached_batches:
        kept.add([cached_batch], sizes=cached_batch.cached_forward.size)
        count += 1
    return kept.columns()[0] if count else [], count
