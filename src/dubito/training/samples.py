"""Training batches. Each depends on the seed and the step alone, so a run can stop, go on or be split."""

import math
from collections import deque
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from dubito.core.background import workers
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.seeds import generator, seeded
from dubito.data.layouts import Example, Split
from dubito.data.loader import as_objects, spaced_indices
from dubito.data.preprocess import Preprocess
from dubito.engines.margins import Margins
from dubito.tasks.objectives.base import Objective
from dubito.training.augment import augment
from dubito.training.items import Items, as_pair
from dubito.training.recipe import Recipe
from dubito.training.targets import Targets, named, resized_targets, target_of

TrainingBatch = tuple[Tensor, dict[str, Tensor]]

_CACHED_BYTES = 2**31
_STEPS_AHEAD, _MOST_THREADS = 3, 8


@dataclass(frozen=True)
class Sample:
    """The model's input, and a target for each head."""

    image: Tensor
    targets: dict[str, Tensor]
    clip: Hashable
    time: float | None


@dataclass
class Samples:
    """``heads`` names the targets to make: a multi-task model's outputs, or else ``objective.head``."""

    items: Items
    preprocess: Preprocess
    recipe: Recipe
    heads: list[str]
    objective: Objective
    margins: Margins | None = None

    def __post_init__(self) -> None:
        self.may_be_random = not isinstance(self.items, (list, tuple, TensorDataset, Split))
        self._kind = "depth" if self.recipe.depth and self.objective.target == "values" else self.objective.target
        self._cache: dict[int, Example] = {}
        self._cached_bytes = 0

    def steps_an_epoch(self, processes: int) -> int:
        return math.ceil(len(self.items) / (self.recipe.batch_size * processes))

    def batches(self, steps: range, rank: int, processes: int) -> Iterator[TrainingBatch]:
        """This process's part of each step."""
        waiting: deque[list[Future[Sample]]] = deque()
        size, settled = self.recipe.batch_size, self.recipe.settled()
        with readers() as pool:
            for step in steps:
                epoch, within = divmod(step, self.steps_an_epoch(processes))
                if not within or step == steps.start:
                    order = generator(self.recipe.seed, epoch).permutation(len(self.items))
                recipe = settled if step >= (1 - self.recipe.settle) * steps.stop else self.recipe
                places = range((within * processes + rank) * size, (within * processes + rank + 1) * size)
                keys = ((int(order[place % len(order)]), (self.recipe.seed, epoch, place)) for place in places)
                waiting.append([pool.submit(self._sample, index, recipe, key) for index, key in keys])
                if len(waiting) > _STEPS_AHEAD:
                    yield _stacked([each.result() for each in waiting.popleft()])
            yield from (_stacked([each.result() for each in batch]) for batch in waiting)

    def plain_sample(self, index: int) -> Sample:
        """One example without augmentation."""
        return self._sample(index, None, (index,))

    def _sample(self, index: int, recipe: Recipe | None, key: tuple[int, ...]) -> Sample:
        rng = generator(*key)
        if (example := self._cache.get(index)) is None:
            # A data set's own random changes then follow from the step too, and leave the global generator alone.
            with seeded(*key) if self.may_be_random else nullcontext():
                item = self.items[index]
            if not (isinstance(item, Example) or callable(item)):
                return self._from_tensors(*as_pair(item, index, self.objective.label_kind))
            example = self._at_working_size(item(rng) if callable(item) else item)
            if isinstance(item, Example) and self._cached_bytes < _CACHED_BYTES:
                self._cache[index] = example
                self._cached_bytes += example.image.nbytes + sum(each.nbytes for each in example.target.values())
        pixels, targets = example.image, example.target
        pixels = pixels.astype(np.float32) / 255 if pixels.dtype == np.uint8 else pixels
        if recipe and recipe.augment:
            pixels, targets = augment(pixels, targets, recipe, rng)
        image = self.preprocess.normalise(torch.from_numpy(pixels).permute(2, 0, 1)[None])[0]
        return Sample(image, self._for_heads(image, targets), example.clip, example.time)

    def _from_tensors(self, image: Tensor, target: object, clip: Hashable) -> Sample:
        image = image.detach().as_subclass(Tensor).float()
        targets = self._for_heads(image, named(target, self.heads, self._kind))
        if self.margins:
            targets = {head: _over_input(each, image, self.margins) for head, each in targets.items()}
        return Sample(image, targets, clip, None)

    def _at_working_size(self, example: Example) -> Example:
        image = self.preprocess.scaled(example.image)[0].permute(1, 2, 0).contiguous().numpy()
        targets = resized_targets(
            named(example.target, self.heads, self._kind), example.image.shape[:2], image.shape[:2]
        )
        image = (image * 255).round().astype(np.uint8) if example.image.dtype == np.uint8 else image
        return replace(example, image=image, target=targets)

    def _for_heads(self, image: Tensor, targets: Targets) -> dict[str, Tensor]:
        if self._kind == "images":
            return {"images": image}
        tensors = {head: torch.from_numpy(np.array(target_of(head, targets))) for head in self.heads}
        return {head: each if each.is_floating_point() else each.long() for head, each in tensors.items()}


def _over_input(target: Tensor, image: Tensor, margins: Margins) -> Tensor:
    """A target that was cropped to fit an unpadded model's smaller map gets an unlabelled border."""
    inner = tuple(length - 2 * width for length, width in zip(image.shape[1:], margins.widths, strict=True))
    if target.shape[-len(inner) :] != inner:
        return target
    rim = [width for width in reversed(margins.widths) for _ in range(2)]
    return F.pad(target, rim, value=math.nan if target.is_floating_point() else IGNORE)


def readers() -> AbstractContextManager[ThreadPoolExecutor]:
    """Threads work ahead, since decoding and warping release the interpreter."""
    return workers(min(_MOST_THREADS, torch.get_num_threads()), 1)


@dataclass(frozen=True)
class PlainBatches:
    """Some items as they are, with the targets of one head. They can be read any number of times.

    Attributes:
        clips: For every item of the data.
        defines_classes: See ``Batch``.
    """

    samples: Samples
    head: str
    indices: Sequence[int]
    clips: Sequence[Hashable]
    defines_classes: bool = True

    def at_most(self, most: int) -> "PlainBatches":
        return replace(self, indices=[self.indices[place] for place in spaced_indices(len(self.indices), most)])

    def __iter__(self) -> Iterator[Batch]:
        size = self.samples.recipe.batch_size if self.samples.plain_sample(0).image.numel() < 100_000 else 1
        for start in range(0, len(self.indices), size):
            indices = self.indices[start : start + size]
            images, targets = _stacked([self.samples.plain_sample(index) for index in indices])
            sources, clips = [f"Example {index}" for index in indices], [self.clips[index] for index in indices]
            batch = Batch(images.contiguous(), targets[self.head], sources, clips, defines_classes=self.defines_classes)
            if self.head in ("boxes", "instances"):
                items = (self.samples.items[index] for index in indices)
                objects = [as_objects(item.target) for item in items if isinstance(item, Example)]
                batch = replace(batch, objects=objects or None)
            yield batch


def _stacked(samples: list[Sample]) -> TrainingBatch:
    if len({each.image.shape for each in samples}) > 1:
        raise DubitoError("The training images differ in size; give a working size.")
    batch = torch.stack([each.image.movedim(0, -1) for each in samples]).movedim(-1, 1)  # channels-last
    joined = {"boxes": partial(pad_sequence, batch_first=True, padding_value=math.nan)}
    return batch, {
        head: joined.get(head, torch.stack)([each.targets[head] for each in samples]) for head in samples[0].targets
    }
