"""A split whose targets are a model's own labels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.objects import Objects
from dubito.data.class_matching import ModelClasses, model_labels, names_to_match
from dubito.data.class_names import GIVE_NAMES, names_option
from dubito.data.label_kinds import LACKING
from dubito.data.layouts import Split
from dubito.data.layouts.split import Record


@dataclass(frozen=True)
class _Labels:
    """The model's label for each of the data's. A class that it lacks is refused only where it occurs."""

    labels: Sequence[int]
    names: Sequence[str] | None
    model: ModelClasses

    @cached_property
    def _table(self) -> np.ndarray:
        return np.array([*self.labels, LACKING, IGNORE])  # IGNORE indexes the last entry

    def of(self, ours: np.ndarray | int, found_in: str, otherwise: str = "") -> np.ndarray:
        theirs = self._table[np.minimum(ours, len(self.labels))]
        if (theirs == LACKING).any():
            raise DubitoError(f"{found_in} {self.lacking(int(np.asarray(ours)[theirs == LACKING].min()))}{otherwise}.")
        return theirs

    def lacking(self, label: int) -> str:
        name, theirs, taken = self.names[label] if self.names else label, self.model.all_names, set(self.labels)
        free = [each for place, each in enumerate(theirs) if place not in taken and each]
        advice = f"check that model and labels belong together, or {GIVE_NAMES}"
        if len(free) == 1 and self.names:
            renamed = [str(name) if each in free else each for each in theirs]
            advice = f"if it is the model's {free[0]!r}, {names_option(renamed)}"
        return f"class {name!r}, which the model lacks; {advice}"


def relabelled(split: Split, model: ModelClasses) -> Split:
    if not split.kind.has_classes:
        return split
    if split.kind.is_multilabel:
        return _with_channels(split, model)
    labels, names = model_labels(split, model), names_to_match(split, model)
    lookup = _Labels(labels, names, model)
    if names or labels != list(range(model.count)) or split.kind.has_objects:
        split = _with_labels(split, lookup)
    is_reduced = not names and labels[0] < 0
    ours = names or [str(number) for number in range(len(labels))]
    theirs = {label: name or str(label) for label, name in enumerate(model.all_names or [""] * model.count)}
    theirs[IGNORE] = "left out"
    called = {label: str(index - 1) if is_reduced else ours[index] for index, label in enumerate(labels)}
    label_names = tuple(called.get(label, "") for label in range(model.count))
    keeps_names = names and all(label_names)
    return replace(
        split,
        class_names=label_names if keeps_names else None,
        palette=split.palette if labels == list(range(len(split.palette or ()))) else None,
        label_names=label_names,
        class_mapping=tuple((name, theirs[label]) for name, label in zip(ours, labels, strict=True) if label in theirs),
    )


def _with_channels(split: Split, model: ModelClasses) -> Split:
    """A class that only the model has is unlabelled, and one that only the data has is left out.

    Where each has a class that the other lacks, the two may be one class under two names, so that is refused.
    """
    assert split.channels
    classes, names = split.channels.classes, names_to_match(split, model)
    if not names:
        first = _first_id(len(classes), split.kind.is_per_pixel, model)
        classes, names = range(first, first + model.count), [str(first + label) for label in range(model.count)]
        labels = list(range(model.count))
    else:
        labels = model_labels(split, model)
    ours = [labels.index(label) if label in labels else None for label in range(model.count)]
    strays = {index for index, label in enumerate(labels) if label < 0} - split.kind.optional(split, names, model)
    if None in ours and strays:
        raise DubitoError(f"The data has {_Labels(labels, names, model).lacking(min(strays))}.")
    label_names = tuple("" if index is None else names[index] for index in ours)
    theirs = dict(enumerate(model.all_names or map(str, range(model.count))))
    return replace(
        split,
        channels=replace(split.channels, classes=[None if index is None else classes[index] for index in ours]),
        class_names=label_names if split.class_names and all(label_names) else None,
        palette=None,
        label_names=label_names,
        class_mapping=tuple((name, theirs.get(label, "left out")) for name, label in zip(names, labels, strict=True)),
    )


def _first_id(count: int, is_per_pixel: bool, model: ModelClasses) -> int:
    """Of ``count`` ids without names, that of the model's first class. Masks with one id too many start with none."""
    first = int(model.numbering == "reduced" or (is_per_pixel and count == model.count + 1))
    if count > first + model.count or (is_per_pixel and not first and count < model.count):
        raise DubitoError(
            f"The labels are numbered from 0 to {count - 1}, and the model has {model.count} classes; name the ids in "
            "a class table, or if 0 stands for no class, give --label-numbering reduced (label_numbering= in Python)."
        )
    return first


def _with_labels(split: Split, lookup: _Labels) -> Split:
    if split.read_target is not None:
        has_table = split.class_names and not split.names_are_assumed
        way = "call it void in the class table" if has_table else "give its id as the ignore index"
        return replace(split, read_target=partial(_mask, split.read_target, lookup, f"; to leave it out, {way}"))
    if split.kind.has_objects:
        records = [replace(record, target=partial(_objects, record, lookup)) for record in split.records]
        return replace(split, records=records)
    examples = {record.target: record.source for record in reversed(split.records)}
    labels = {label: int(lookup.of(label, f"{source} is in")) for label, source in examples.items()}  # type: ignore[arg-type]
    return replace(split, records=[replace(record, target=labels[record.target]) for record in split.records])


def _mask(read: Callable[[Path], np.ndarray], lookup: _Labels, otherwise: str, path: Path) -> np.ndarray:
    return lookup.of(read(path), f"{path} holds", otherwise)


def _objects(record: Record, lookup: _Labels, size: tuple[int, int]) -> Objects:
    assert callable(record.target)
    objects = record.target(size)
    labels = lookup.of(objects.labels.numpy(), f"{record.source} has an object of")
    return replace(objects, labels=torch.from_numpy(labels))
