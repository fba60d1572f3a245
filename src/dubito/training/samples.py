"""Training batches. Each depends on the seed and the step alone, so a run can stop, go on or be split."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dubito.core.background import workers
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.seeds import generator
from dubito.data.layouts import Example
from dubito.data.preprocess import Preprocess
from dubito.training.augment import augment
from dubito.training.recipe import Recipe
from dubito.training.targets import OBJECT_HEADS, Targets, as_objects, named, resized_targets, target_of

TrainingBatch = tuple[Tensor, dict[str, Tensor]]
Item = Example | Callable[[np.random.Generator], Example] | tuple[Tensor, Any]
"""An example, a function that makes a fresh one each epoch, or the model's own input with its target."""

_CACHED_BYTES = 2**31
_STEPS_AHEAD, _MOST_THREADS = 3, 8


class Items(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


class Samples:
    """``heads`` names the targets to make: a multi-task model's outputs, one of ``OBJECT_HEADS``, or else ``""``."""

    def __init__(self, items: Items, preprocess: Preprocess, recipe: Recipe, heads: Iterable[str]) -> None:
        self.items, self.preprocess, self.recipe, self.heads = items, preprocess, recipe, list(heads)
        self._cache: dict[int, tuple[np.ndarray, Targets]] = {}
        self._cached_bytes = 0

    def steps_an_epoch(self, processes: int) -> int:
        return math.ceil(len(self.items) / (self.recipe.batch_size * processes))

    def batches(self, steps: range, rank: int, processes: int) -> Iterator[TrainingBatch]:
        """This process's part of each step. Threads work ahead, since decoding and warping release the interpreter."""
        waiting: deque[list[Future[TrainingBatch]]] = deque()
        size, settled = self.recipe.batch_size, self.recipe.settled()
        with workers(min(_MOST_THREADS, torch.get_num_threads()), 1) as pool:
            for step in steps:
                epoch, within = divmod(step, self.steps_an_epoch(processes))
                if not within or step == steps.start:
                    order = generator(self.recipe.seed, epoch).permutation(len(self.items))
                recipe = settled if step >= (1 - self.recipe.settle) * steps.stop else self.recipe
                places = range((within * processes + rank) * size, (within * processes + rank + 1) * size)
                keys = ((int(order[place % len(order)]), (self.recipe.seed, epoch, place)) for place in places)
                waiting.append([pool.submit(self._sample, index, recipe, generator(*key)) for index, key in keys])
                if len(waiting) > _STEPS_AHEAD:
                    yield _stacked([each.result() for each in waiting.popleft()])
            yield from (_stacked([each.result() for each in batch]) for batch in waiting)

    def plain(self, head: str, most: int) -> "PlainBatches":
        """Evenly spaced items as they are, with the targets of one head."""
        return PlainBatches(
            self, head, np.linspace(0, len(self.items) - 1, min(most, len(self.items))).round().astype(int)
        )

    def plain_sample(self, index: int) -> TrainingBatch:
        return self._sample(index, None, generator(index))

    def _sample(self, index: int, recipe: Recipe | None, rng: np.random.Generator) -> TrainingBatch:
        item = None if index in self._cache else self.items[index]
        if isinstance(item, (tuple, list)):
            return self._for_heads(item[0].float(), named(item[1], self.heads))
        pixels, targets = (
            self._cache[index] if item is None else self._at_working_size(item(rng) if callable(item) else item)
        )
        if isinstance(item, Example) and self._cached_bytes < _CACHED_BYTES:
            self._cache[index] = pixels, targets
            self._cached_bytes += pixels.nbytes + sum(each.nbytes for each in targets.values())
        image = pixels.astype(np.float32) / 255 if pixels.dtype == np.uint8 else pixels
        if recipe and recipe.augment:
            image, targets = augment(image, targets, recipe, rng)
        return self._for_heads(self.preprocess.normalise(torch.from_numpy(image).permute(2, 0, 1)[None])[0], targets)

    def _at_working_size(self, example: Example) -> tuple[np.ndarray, Targets]:
        image = self.preprocess.scaled(example.image)[0].permute(1, 2, 0).contiguous().numpy()
        targets = resized_targets(named(example.target, self.heads), example.image.shape[:2], image.shape[:2])
        return (image * 255).round().astype(np.uint8) if example.image.dtype == np.uint8 else image, targets

    def _for_heads(self, image: Tensor, targets: Targets) -> TrainingBatch:
        if self.heads == ["images"]:
            return image, {"images": image}
        tensors = {head: torch.from_numpy(np.array(target_of(head, targets))) for head in self.heads}
        return image, {head: each if each.is_floating_point() else each.long() for head, each in tensors.items()}


class PlainBatches:
    """Can be read any number of times."""

    def __init__(self, samples: Samples, head: str, indices: np.ndarray) -> None:
        self._samples, self._head, self._indices = samples, head, indices.tolist()

    def __iter__(self) -> Iterator[Batch]:
        records = getattr(self._samples.items, "records", None)
        size = self._samples.recipe.batch_size if self._samples.plain_sample(0)[0].numel() < 100_000 else 1
        for start in range(0, len(self._indices), size):
            indices = self._indices[start : start + size]
            images, targets = _stacked([self._samples.plain_sample(index) for index in indices])
            clips = records and [records[index].clip for index in indices]
            batch = Batch(images.contiguous(), targets[self._head], [f"Example {index}" for index in indices], clips)
            if self._head in OBJECT_HEADS.values():
                items = (self._samples.items[index] for index in indices)
                batch = replace(batch, objects=[as_objects(item.target) for item in items if isinstance(item, Example)])
            yield batch


def _stacked(samples: list[TrainingBatch]) -> TrainingBatch:
    images, targets = zip(*samples, strict=True)
    if len({image.shape for image in images}) > 1:
        raise DubitoError("The training images differ in size; give a working size.")
    batch = torch.stack([image.movedim(0, -1) for image in images]).movedim(-1, 1)  # channels-last
    joined = {"boxes": partial(pad_sequence, batch_first=True, padding_value=math.nan)}
    return batch, {head: joined.get(head, torch.stack)([each[head] for each in targets]) for head in targets[0]}
