"""Several kinds of target for the same images."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dubito.core.errors import DubitoError
from dubito.data.layouts import Example, Split, open_split, tasks_in

MULTITASK = "multitask"
TARGET_NAMES = {"segmentation": "labels", "instances": "instances", "regression": "depth"}


@dataclass(frozen=True, kw_only=True)
class JoinedSplit(Split):
    """Its examples' targets are dicts, with some of ``labels``, ``instances`` and ``depth``."""

    parts: Mapping[str, Split]

    def __getitem__(self, index: int) -> Example:
        targets = {name: part.target_of(part.records[index]) for name, part in self.parts.items()}
        return replace(next(iter(self.parts.values()))[index], target=targets)

    def subset(self, indices: Iterable[int]) -> Split:
        picked = list(indices)
        return joined({name: part.subset(picked) for name, part in self.parts.items()})

    def check(self, num_classes: int | None = None) -> int:
        return max(part.check(num_classes) for part in self.parts.values())


def joined(parts: Mapping[str, Split]) -> JoinedSplit:
    """Its images and its classes are those of the first part."""
    if len({tuple(record.source for record in part.records) for part in parts.values()}) > 1:
        raise DubitoError(f"The {' and '.join(parts)} belong to different images; give each image all of them.")
    first = next(iter(parts.values()))
    return JoinedSplit(first.layout, MULTITASK, first.records, None, first.class_names, first.palette, parts=parts)


def open_joined(root: Path, split: str | None, **options: Any) -> JoinedSplit:
    """The options are those of ``open_split``."""
    tasks = [task for task in TARGET_NAMES if task in tasks_in(root)]
    if len(tasks) < 2:
        raise DubitoError(
            f"{root} has no more than one kind of target; give at least two of masks/, depth/ and instances/."
        )
    return joined({TARGET_NAMES[task]: open_split(root, split, task=task, **options) for task in tasks})
