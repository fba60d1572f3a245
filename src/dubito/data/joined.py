"""Several kinds of target for the same images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dubito.core.errors import DubitoError
from dubito.data.layouts import Example, Split, open_split, tasks_in

TARGET_NAMES = {"segmentation": "labels", "instances": "instances", "regression": "depth"}


@dataclass(frozen=True)
class JoinedSplit:
    """Its examples' targets are dicts, with some of ``labels``, ``instances`` and ``depth``."""

    parts: Mapping[str, Split]

    task = "multitask"

    def __post_init__(self) -> None:
        if len({tuple(record.source for record in part.records) for part in self.parts.values()}) > 1:
            raise DubitoError(
                f"The {' and '.join(self.parts)} belong to different images; give each image all of them."
            )

    @property
    def first(self) -> Split:
        return next(iter(self.parts.values()))

    def __len__(self) -> int:
        return len(self.first)

    def __getitem__(self, index: int) -> Example:
        example = self.first[index]
        targets = {name: part.target_of(part.records[index]) for name, part in self.parts.items()}
        return replace(example, target=targets)

    def subset(self, indices: Sequence[int]) -> "JoinedSplit":
        return JoinedSplit({name: part.subset(indices) for name, part in self.parts.items()})


def open_joined(root: Path, split: str | None, **options: Any) -> JoinedSplit:
    """The options are those of ``open_split``."""
    tasks = [task for task in TARGET_NAMES if task in tasks_in(root)]
    if len(tasks) < 2:
        raise DubitoError(
            f"{root} has no more than one kind of target; give at least two of masks/, depth/ and instances/."
        )
    return JoinedSplit({TARGET_NAMES[task]: open_split(root, split, task=task, **options) for task in tasks})
