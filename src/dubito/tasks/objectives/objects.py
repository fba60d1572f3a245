"""Training for boxes and for instance masks."""

import math
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

from dubito.core.boxes import box_sides, frame_of
from dubito.core.errors import DubitoError
from dubito.posteriors.parts.trainer import PIXELS_PER_OBSERVATION
from dubito.tasks.objectives.base import Objective, Options

if TYPE_CHECKING:
    from dubito.data.layouts import Split

_SMALL_OBJECT = 32  # pixels


class ObjectObjective(Objective):
    target = head = "boxes"
    recipe: ClassVar = {"crop": (384, 384), "zoom": (0.7, 1.4)}
    architectures = ("gaussian_yolo",)
    metrics = ("map",)
    uses_models_loss = True

    def model_for(
        self, split: "Split", classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        from dubito.models.yolo import fitted_anchors

        sides = object_sides(split, size)
        settings = {"anchors": fitted_anchors(sides), "fine": bool(sides.median() < _SMALL_OBJECT)}
        return settings | {"num_classes": classes, "gaussian": aleatoric}, {"category_ids": split.category_ids}


class InstanceObjective(ObjectObjective):
    target = head = "instances"
    recipe: ClassVar = {"crop": (192, 192), "zoom": (0.7, 1.4)}
    architectures = ("embedding_fpn",)

    def model_for(
        self, split: "Split", classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        if aleatoric:
            raise DubitoError("A model for instances has no head for its noise; leave --aleatoric out.")
        if classes > 1:
            raise DubitoError(f"The instance model knows one class, and this data has {classes}; use --task detection.")
        unit = max(2.0, float(object_sides(split, size).median()) / 4)
        observations = len(split) * math.prod(size) / PIXELS_PER_OBSERVATION
        return {"unit": unit, "observations": observations}, {"category_ids": split.category_ids}


def object_sides(split: "Split", size: tuple[int, int]) -> Tensor:
    """(N, 2) widths and heights of the objects in a sample of the images, at the working ``size``."""
    from dubito.data.loader import as_objects, evenly_spaced

    truths = (as_objects(example.target) for example in evenly_spaced(split, 200))
    sides = torch.cat(
        [(box_sides(each.boxes) * frame_of(size) / frame_of(each.size))[~each.crowd, :2] for each in truths]
    )
    if not len(sides):
        raise DubitoError("The training images hold no objects; check the annotations.")
    return sides
