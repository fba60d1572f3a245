"""A labelled split as batches for a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.objects import Objects
from dubito.data.class_matching import ModelClasses
from dubito.data.layouts import Example, Split
from dubito.data.relabelling import relabelled

_BATCH_VALUES = 600_000


@dataclass(frozen=True)
class SplitLoader:
    """Reads in order, any number of times. Small images are batched; targets stay at their own size.

    Attributes:
        prepare: Turns an image into the model's input, a batch of one.
        on_progress: Told how many examples have been read, and of how many.
    """

    split: Split
    prepare: Callable[[np.ndarray], Tensor]
    on_progress: Callable[[float, float], None] = lambda done, total: None

    def __iter__(self) -> Iterator[Batch]:
        done = 0
        for batch, examples in batched(self.split, self.prepare):
            yield replace(batch, label_names=getattr(self.split, "label_names", None))
            done += len(examples)
            self.on_progress(done, len(self.split))


def batched(
    examples: Iterable[Example], prepare: Callable[[np.ndarray], Tensor]
) -> Iterator[tuple[Batch, Sequence[Example]]]:
    """Runs of examples of one shape, each as a batch."""
    held: list[tuple[Tensor, Example]] = []
    for example in examples:
        images = prepare(example.image)
        is_full = (len(held) + 1) * images.numel() > _BATCH_VALUES
        if held and (is_full or _shapes(*held[0]) != _shapes(images, example)):
            yield _stacked(held)
            held = []
        held.append((images, example))
    yield _stacked(held)


def checked_for(split: Split, num_classes: int | None, class_names: Sequence[str] | None, **more: Any) -> Split:
    """``split`` with every file checked, and with its classes numbered as the model numbers them.

    ``more`` are the other fields of ``ModelClasses``.
    """
    if num_classes:
        count = max(num_classes, split.kind.fewest_classes)
        split = relabelled(split, ModelClasses(count, class_names, **more))
    split.check(num_classes)
    return split


def evenly_spaced(split: Split, most: int) -> Split:
    return split.subset(spaced_indices(len(split), most))


def spaced_indices(count: int, most: int) -> list[int]:
    return np.linspace(0, count - 1, min(most, count)).round().astype(int).tolist()


def as_objects(target: Objects | np.ndarray) -> Objects:
    """A map of instance ids stands for objects of one class."""
    return target if isinstance(target, Objects) else Objects.from_ids(torch.as_tensor(target))


def _shapes(images: Tensor, example: Example) -> tuple[object, object]:
    return images.shape, None if isinstance(example.target, Objects) else np.shape(example.target)


def _stacked(held: Sequence[tuple[Tensor, Example]]) -> tuple[Batch, Sequence[Example]]:
    images, examples = zip(*held, strict=True)
    truths = [example.target for example in examples]
    targets, objects = (None, truths) if isinstance(truths[0], Objects) else (torch.from_numpy(np.stack(truths)), None)
    sources, clips = [each.source for each in examples], [each.clip for each in examples]
    return Batch(torch.cat(images), targets, sources, clips, [each.time for each in examples], objects), examples
