"""A labelled split as batches for a model."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.objects import Objects
from dubito.data.layouts import Example, Split
from dubito.data.layouts.split import Record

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
            yield batch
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


def checked_for(split: Split, num_classes: int | None, class_names: Sequence[str] | None) -> Split:
    """``split`` with every file checked, and with its class folders numbered as the model numbers them."""
    if split.task == "classification" and split.class_names and num_classes:
        ids = _class_ids(split.class_names, num_classes, class_names)
        records = [replace(record, target=ids[record.target]) for record in split.records]  # type: ignore[index]
        in_order = ids == list(range(num_classes))
        split = replace(split, records=records, class_names=split.class_names if in_order else None)
    if split.task == "detection" and num_classes:
        split = _with_model_labels(split, num_classes, class_names)
    split.check(num_classes)
    return split


def evenly_spaced(split: Split, most: int) -> Split:
    picks = np.linspace(0, len(split) - 1, min(most, len(split))).round().astype(int)
    return split.subset(picks.tolist())


def _with_model_labels(split: Split, num_classes: int, class_names: Sequence[str] | None) -> Split:
    """By name if the model has names, else by category id, else in order, after any class for the background."""
    names, ids = split.class_names, split.category_ids
    known = {_plain(name): index for index, name in reversed(list(enumerate(class_names or ())))}
    if names and known:
        labels = [known.get(_plain(name), -1) for name in names]
    elif ids and max(ids) < num_classes:
        labels = list(ids)
    elif names and num_classes - len(names) not in (0, 1):
        raise DubitoError(
            f"The data has {len(names)} classes and the model {num_classes}; give the model's class names."
        )
    else:
        labels = list(range(num_classes - len(names or range(num_classes)), num_classes))
    records = [replace(each, target=partial(_relabelled, each, labels, names)) for each in split.records]
    return replace(split, records=records, class_names=None)


def _relabelled(record: Record, labels: Sequence[int], names: Sequence[str] | None, size: tuple[int, int]) -> Objects:
    assert callable(record.target)
    objects = record.target(size)
    if strays := [label for label in objects.labels.tolist() if label >= len(labels) or labels[label] < 0]:
        raise DubitoError(
            f"{record.source} has an object of class {names[strays[0]] if names else strays[0]!r}, which the model "
            "lacks; check that model and labels belong together, or give the model's class names."
        )
    return replace(objects, labels=torch.tensor(labels)[objects.labels])


def _class_ids(folders: Sequence[str], num_classes: int, class_names: Sequence[str] | None) -> list[int]:
    known = {_plain(name): index for index, name in enumerate(class_names or ())}
    if all(_plain(folder) in known for folder in folders):
        return [known[_plain(folder)] for folder in folders]
    if all(folder.isdecimal() for folder in folders):
        numbers = [int(folder) for folder in folders]
        if len(folders) == num_classes and numbers != sorted(numbers):
            raise DubitoError(
                "Class folder 10 comes after 9 by number, but before 2 for a model trained with ImageFolder; "
                "give the folders in the model's order as its class names."
            )
        return list(range(num_classes)) if len(folders) == num_classes else numbers
    if len(folders) == num_classes:
        return list(range(num_classes))
    if num_classes == 1000:
        from timm.data import ImageNetInfo

        synsets = ImageNetInfo().label_names()
        if set(folders) <= set(synsets):
            return [synsets.index(folder) for folder in folders]
    unknown = next(folder for folder in folders if _plain(folder) not in known)
    raise DubitoError(
        f"There are {len(folders)} class folders for the model's {num_classes} classes, and it has no class called "
        f"{unknown!r}; name the folders by class name or number, or give the model's class names."
    )


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ")


def _shapes(images: Tensor, example: Example) -> tuple[object, object]:
    return images.shape, None if isinstance(example.target, Objects) else np.shape(example.target)


def _stacked(held: Sequence[tuple[Tensor, Example]]) -> tuple[Batch, Sequence[Example]]:
    images, examples = zip(*held, strict=True)
    truths = [example.target for example in examples]
    targets, objects = (None, truths) if isinstance(truths[0], Objects) else (torch.from_numpy(np.stack(truths)), None)
    sources, clips = [each.source for each in examples], [each.clip for each in examples]
    return Batch(torch.cat(images), targets, sources, clips, [each.time for each in examples], objects), examples
