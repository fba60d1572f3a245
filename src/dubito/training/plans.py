"""What a data set decides about the model that ``dubito train`` builds for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.joined import JoinedSplit
from dubito.data.layouts import Example, Split
from dubito.data.render import render_drive
from dubito.data.volumes import is_volume
from dubito.tasks.objectives.base import Objective
from dubito.training.items import Item, Items

# Drives below this seed are never trained on, so demos and tests can use them.
FIRST_TRAINING_DRIVE = 10_000


@dataclass
class Plan:
    """``settings`` are for the architecture, and ``options`` for ``dubito.train``."""

    data: Items
    size: tuple[int, int]
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def labelled_plan(
    objective: Objective,
    data: Split | JoinedSplit,
    val: Split | JoinedSplit | None,
    size: tuple[int, int] | None,
    aleatoric: bool | None,
    rendered: int,
) -> Plan:
    """It reads every file, so that a bad one is named before any long work."""
    first = data.first if isinstance(data, JoinedSplit) else data
    record = first.records[0]
    if record.pixels is None and is_volume(record.source):
        raise DubitoError(
            f"{record.source} is a volume, and dubito's own architectures take images; train a model of your own, "
            "then run dubito fit."
        )
    parts = (part for split in filter(None, (data, val)) for part in getattr(split, "parts", {"": split}).values())
    classes = max(part.check() for part in parts)
    classes = len(first.class_names) if first.class_names else classes  # val's are matched to these by name
    size = size or scaled_down(data[0].image.shape[:2], objective.most_pixels)
    settings, options = objective.model_for(data, classes, size, aleatoric)  # type: ignore[arg-type]
    if rendered and (classes != 11 or objective.label_kind != "segmentation"):
        raise DubitoError(
            f"Rendered frames are masks of CamVid's 11 classes, and this data has {classes}; leave them out."
        )
    options |= {"val": val, "class_names": first.class_names, "palette": first.palette}
    return Plan(WithRendered(first, rendered, size) if rendered else data, size, settings, options)


def scaled_down(size: Sequence[int], most_pixels: int) -> tuple[int, int]:
    scale = min(1.0, math.sqrt(most_pixels / math.prod(size)))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


@dataclass(frozen=True)
class WithRendered:
    """A split with CamVid's classes, and so many fresh rendered street frames in each epoch."""

    split: Split
    count: int
    size: tuple[int, int]

    def __len__(self) -> int:
        return len(self.split) + self.count

    def __getitem__(self, index: int) -> Item:
        # They are spread evenly, since novelty judges each stretch of the data by the rest.
        before, after = (place * self.count // len(self) for place in (index, index + 1))
        return self._rendered if after > before else self.split[index - before]

    def _rendered(self, rng: np.random.Generator) -> Example:
        frame = next(render_drive(int(rng.integers(FIRST_TRAINING_DRIVE, 2**31)), frames=1, size=self.size))
        return Example(frame.image, frame.labels, "a rendered frame")
