"""What a data set decides about the model that ``dubito train`` builds for it."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from dubito.core.boxes import box_sides, frame_of
from dubito.core.errors import DubitoError
from dubito.data.joined import JoinedSplit
from dubito.data.layouts import Example, Split
from dubito.data.loader import evenly_spaced
from dubito.data.render import render_drive
from dubito.data.volumes import is_volume
from dubito.models.yolo import fitted_anchors
from dubito.posteriors.parts.trainer import PIXELS_PER_OBSERVATION
from dubito.training.items import Item, Items
from dubito.training.targets import OBJECT_HEADS, SOURCES, as_objects

# Drives below this seed are never trained on, so demos and tests can use them.
FIRST_TRAINING_DRIVE = 10_000
_MOST_PIXELS, _MOST_CLASSIFIED_PIXELS, _SMALL_OBJECT = 512 * 512, 224 * 224, 32


@dataclass
class Plan:
    """``outputs`` and ``settings`` are for the architecture, and ``options`` for ``dubito.train``."""

    task: str
    data: Items
    size: tuple[int, int]
    outputs: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def labelled_plan(
    task: str,
    data: Split | JoinedSplit,
    val: Split | JoinedSplit | None,
    size: tuple[int, int] | None,
    aleatoric: bool | None,
    rendered: int,
) -> Plan:
    """It reads every file, so that a bad one is named before any long work."""
    record = (data.first if isinstance(data, JoinedSplit) else data).records[0]
    if record.pixels is None and is_volume(record.source):
        raise DubitoError(
            f"{record.source} is a volume, and dubito's own architectures take images; train a model of your own, "
            "then run dubito fit."
        )
    parts = (part for split in filter(None, (data, val)) for part in getattr(split, "parts", {"": split}).values())
    classes, first = max(part.check() for part in parts), data.first if isinstance(data, JoinedSplit) else data
    classes = len(first.class_names) if first.class_names else classes  # val's are matched to these by name
    plan = Plan(task, data, size or working_size(data), 1 if task == "regression" else classes)
    plan.options = {"val": val, "class_names": first.class_names, "palette": first.palette}
    if aleatoric and task in ("multitask", "instances"):
        raise DubitoError(f"A model for {task} has no head for its noise; leave --aleatoric out.")
    if task == "instances" and classes > 1:
        raise DubitoError(f"The instance model knows one class, and this data has {classes}; use --task detection.")
    if rendered and (classes != 11 or task != "segmentation"):
        raise DubitoError(
            f"Rendered frames are masks of CamVid's 11 classes, and this data has {classes}; leave them out."
        )
    if isinstance(data, JoinedSplit):
        plan.settings = {"heads": [head for head, source in SOURCES.items() if source in data.parts]}
    elif task in OBJECT_HEADS:
        plan.settings = object_settings(data, task, plan.size) | (
            {"gaussian": aleatoric} if task == "detection" else {}
        )
        plan.options["category_ids"] = data.category_ids
    elif aleatoric or (aleatoric is None and task == "regression"):
        plan.outputs *= 2
        plan.options["outputs"] = "mean_log_var" if task == "regression" else "logits_log_var"
    plan.options["noise"] = "laplace" if task == "regression" else None
    plan.data = WithRendered(first, rendered, plan.size) if rendered else data
    return plan


def working_size(split: Split | JoinedSplit) -> tuple[int, int]:
    """The first image's, scaled down to a quarter of a megapixel, or for a classifier to that of 224x224."""
    size = split[0].image.shape[:2]
    scale = min(
        1.0, math.sqrt((_MOST_CLASSIFIED_PIXELS if split.task == "classification" else _MOST_PIXELS) / math.prod(size))
    )
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def object_settings(split: Split, task: str, size: tuple[int, int]) -> dict[str, Any]:
    """What the size of the objects decides."""
    truths = (as_objects(example.target) for example in evenly_spaced(split, 200))
    sides = torch.cat(
        [(box_sides(each.boxes) * frame_of(size) / frame_of(each.size))[~each.crowd, :2] for each in truths]
    )
    if not len(sides):
        raise DubitoError("The training images hold no objects; check the annotations.")
    if task == "instances":
        observations = len(split) * math.prod(size) / PIXELS_PER_OBSERVATION
        return {"unit": max(2.0, float(sides.median()) / 4), "observations": observations}
    return {"anchors": fitted_anchors(sides), "fine": bool(sides.median() < _SMALL_OBJECT)}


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
