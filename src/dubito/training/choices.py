"""The model that ``dubito train`` builds for a data set."""

import inspect
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import nn

from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import seeded
from dubito.data.preprocess import Preprocess
from dubito.models import ARCHITECTURES
from dubito.predictor.predictor import Predictor
from dubito.tasks.objectives.base import Objective

DEFAULT_ENCODER = "mobilenetv3_large_100.ra_in1k"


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
