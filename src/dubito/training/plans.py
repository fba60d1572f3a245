"""The model that ``dubito train`` builds for a data set, and what the data decides about it."""

import inspect
import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from torch import nn

from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import seeded
from dubito.data.layouts import Example, Split
from dubito.data.preprocess import Preprocess
from dubito.data.render import render_drive
from dubito.data.volumes import is_volume
from dubito.models import ARCHITECTURES
from dubito.predictor.predictor import Predictor
from dubito.tasks.objectives.base import Objective
from dubito.training.items import Item, Items

# Drives below this seed are never trained on, so demos and tests can use them.
FIRST_TRAINING_DRIVE = 10_000
DEFAULT_ENCODER = "mobilenetv3_large_100.ra_in1k"


@dataclass
class Plan:
    """``settings`` are for the architecture, and ``options`` for ``dubito.train``."""

    data: Items
    size: tuple[int, int]
    settings: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


def labelled_plan(
    objective: Objective,
    data: Split,
    val: Split | None,
    size: tuple[int, int] | None,
    aleatoric: bool | None,
    rendered: int,
) -> Plan:
    """It reads every file, so that a bad one is named before any long work."""
    record = data.records[0]
    if record.pixels is None and is_volume(record.source):
        raise DubitoError(
            f"{record.source} is a volume, and dubito's own architectures take images; train a model of your own, "
            "then run dubito fit."
        )
    classes = max(split.check() for split in filter(None, (data, val)))
    classes = len(data.class_names) if data.class_names else classes  # val's are matched to these by name
    height, width = data[0].image.shape[:2]
    size = size or scaled_down(height, width, math.sqrt(objective.most_pixels / (height * width)))
    settings, options = objective.model_for(data, classes, size, aleatoric)
    if rendered and (classes != 11 or objective.label_kind != "segmentation"):
        raise DubitoError(
            f"Rendered frames are masks of CamVid's 11 classes, and this data has {classes}; leave them out."
        )
    options |= {"val": val, "class_names": data.class_names, "palette": data.palette}
    return Plan(WithRendered(data, rendered, size) if rendered else data, size, settings, options)


def scaled_down(height: int, width: int, scale: float) -> tuple[int, int]:
    return max(1, round(height * min(scale, 1))), max(1, round(width * min(scale, 1)))


def chosen_architecture(objective: Objective, size: tuple[int, int], asked: str | None, has_encoder: bool) -> str:
    name = asked or objective.usual_architecture(size, has_encoder)
    if name not in objective.architectures:
        raise DubitoError(
            f"The architecture {name!r} does not suit {objective.name}; use {', '.join(objective.architectures)}."
        )
    return name


def create(architecture: str, pretrained: bool, seed: int, **settings: Any) -> nn.Module:
    """``settings`` that are None keep the architecture's own default."""
    if architecture.endswith("_vae"):
        architecture, settings["convolutional"] = "vae", architecture == "conv_vae"
    taken = inspect.signature(ARCHITECTURES[architecture]).parameters
    settings = {name: value for name, value in settings.items() if value is not None}
    if unknown := settings.keys() - taken.keys():
        raise DubitoError(f"The architecture {architecture} has no {min(unknown)}; leave that option out.")
    defaults = {"encoder": DEFAULT_ENCODER, "pretrained": pretrained}
    try:
        with seeded(seed):
            return ARCHITECTURES[architecture](**{k: v for k, v in defaults.items() if k in taken} | settings)
    except DubitoError:
        raise
    except Exception as error:
        raise DubitoError(
            f"Cannot create {architecture} ({first_line(error)}); check the connection, train without pretrained "
            "weights, or try the encoder resnet18."
        ) from error


def start_from(model: nn.Module, source: nn.Module) -> None:
    """Copy every tensor of the same name and shape."""
    own = model.state_dict()
    shared = {name: each for name, each in source.state_dict().items() if name in own and each.shape == own[name].shape}
    if not shared:
        raise DubitoError("--start-from shares no layer with this architecture; choose the same encoder.")
    model.load_state_dict(shared, strict=False)


def sees_alike(source: Predictor, size: tuple[int, int], pixel_range: Sequence[float] | None) -> bool:
    """Whether an image becomes the same input for ``source`` as for a model that is made here."""
    own = Preprocess(size, pixel_range=pixel_range)
    return json.dumps(asdict(source.preprocess)) == json.dumps(asdict(own))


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
