"""The model that ``dubito train`` builds for a data set."""

import inspect
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from dubito.core.boxes import box_sides, frame_of
from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import borrowed_generators
from dubito.data.joined import JoinedSplit
from dubito.data.layouts import Example, Split
from dubito.data.loader import evenly_spaced
from dubito.data.render import render_drive
from dubito.models import ARCHITECTURES
from dubito.models.yolo import fitted_anchors
from dubito.posteriors.parts.course import PIXELS_PER_OBSERVATION
from dubito.predictor.loading import load
from dubito.training.samples import Item
from dubito.training.targets import as_objects

DEFAULT_ENCODER = "mobilenetv3_large_100.ra_in1k"
# Drives below this seed are never trained on, so demos and tests can use them.
FIRST_TRAINING_DRIVE = 10_000
_SUITED = {
    "classification": ("classifier", "small_cnn"),
    "segmentation": ("light_fpn", "segnet", "segnet_basic", "unet"),
    "regression": ("light_fpn", "segnet", "segnet_basic", "unet"),
    "multitask": ("multitask_fpn",),
    "detection": ("gaussian_yolo",),
    "instances": ("embedding_fpn",),
}
_MOST_PIXELS, _MOST_CLASSIFIED_PIXELS, _TINY_SIDE = 512 * 512, 224 * 224, 40
_SMALL_OBJECT = 32


def working_size(split: Split | JoinedSplit) -> tuple[int, int]:
    """The first image's, scaled down to a quarter of a megapixel, or for a classifier to that of 224x224."""
    size = split[0].image.shape[:2]
    scale = min(
        1.0, math.sqrt((_MOST_CLASSIFIED_PIXELS if split.task == "classification" else _MOST_PIXELS) / math.prod(size))
    )
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def usual_architecture(task: str, size: tuple[int, int], asked: str | None, has_encoder: bool) -> str:
    is_tiny = task == "classification" and max(size) <= _TINY_SIDE and not has_encoder
    name = asked or ("small_cnn" if is_tiny else _SUITED[task][0])
    if name not in _SUITED[task]:
        raise DubitoError(f"The architecture {name!r} does not suit {task}; use {', '.join(_SUITED[task])}.")
    return name


def create(architecture: str, outputs: int, pretrained: bool, seed: int, **settings: Any) -> nn.Module:
    """``settings`` that are None keep the architecture's own default."""
    taken = inspect.signature(ARCHITECTURES[architecture]).parameters
    settings = {name: value for name, value in settings.items() if value is not None}
    if unknown := settings.keys() - taken.keys():
        raise DubitoError(f"The architecture {architecture} has no {min(unknown)}; leave that option out.")
    defaults = {"encoder": DEFAULT_ENCODER, "pretrained": pretrained, "num_classes": outputs}
    try:
        with borrowed_generators(torch.device("cpu"), seed):
            return ARCHITECTURES[architecture](**{k: v for k, v in defaults.items() if k in taken} | settings)
    except DubitoError:
        raise
    except Exception as error:
        raise DubitoError(
            f"Cannot create {architecture} ({first_line(error)}); check the connection, train without pretrained "
            "weights, or try the encoder resnet18."
        ) from error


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


@torch.no_grad()
def start_at_typical_depth(model: nn.Module, split: Split) -> None:
    """So that training need not first find the unit."""
    depths = np.concatenate(
        [np.ravel(split[index].target) for index in range(0, len(split), math.ceil(len(split) / 16))]
    )
    bias = model.get_parameter("classifier.bias")
    if np.isfinite(depths).any():
        bias.copy_(torch.tensor([np.nanmean(depths), np.log(np.nanvar(depths) + 1e-6)][: len(bias)]))


def start_from(model: nn.Module, source: str | Path) -> int:
    """Copy every tensor of the same name and shape from a saved predictor, and count them."""
    own = model.state_dict()
    shared = {
        name: each
        for name, each in load(source).model.state_dict().items()
        if name in own and each.shape == own[name].shape
    }
    if not shared:
        raise DubitoError(f"{source} shares no layer with this architecture; choose the same encoder.")
    model.load_state_dict(shared, strict=False)
    return len(shared)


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
