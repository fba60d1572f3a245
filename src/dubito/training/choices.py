"""The model that ``dubito train`` builds for a data set."""

import inspect
import json
import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import nn

from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import seeded
from dubito.data.layouts import Split
from dubito.data.preprocess import Preprocess
from dubito.models import ARCHITECTURES
from dubito.predictor.predictor import Predictor

DEFAULT_ENCODER = "mobilenetv3_large_100.ra_in1k"
_SUITED = {
    "classification": ("classifier", "small_cnn"),
    "segmentation": ("light_fpn", "segnet", "segnet_basic", "unet"),
    "regression": ("light_fpn", "segnet", "segnet_basic", "unet"),
    "multitask": ("multitask_fpn",),
    "detection": ("gaussian_yolo",),
    "instances": ("embedding_fpn",),
    "vae": ("conv_vae", "dense_vae"),
}
_TINY_SIDE = 40


def usual_architecture(task: str, size: tuple[int, int], asked: str | None, has_encoder: bool) -> str:
    is_tiny = task == "classification" and max(size) <= _TINY_SIDE and not has_encoder
    name = asked or ("small_cnn" if is_tiny else _SUITED[task][0])
    if name not in _SUITED[task]:
        raise DubitoError(f"The architecture {name!r} does not suit {task}; use {', '.join(_SUITED[task])}.")
    return name


def create(architecture: str, outputs: int, pretrained: bool, seed: int, **settings: Any) -> nn.Module:
    """``settings`` that are None keep the architecture's own default."""
    if architecture in _SUITED["vae"]:
        architecture, settings["convolutional"] = "vae", architecture == "conv_vae"
    taken = inspect.signature(ARCHITECTURES[architecture]).parameters
    settings = {name: value for name, value in settings.items() if value is not None}
    if unknown := settings.keys() - taken.keys():
        raise DubitoError(f"The architecture {architecture} has no {min(unknown)}; leave that option out.")
    defaults = {"encoder": DEFAULT_ENCODER, "pretrained": pretrained, "num_classes": outputs}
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


@torch.no_grad()
def start_at_typical_values(model: nn.Module, split: Split) -> None:
    """So that training need not first find the unit."""
    values = np.concatenate(
        [np.ravel(split[index].target) for index in range(0, len(split), math.ceil(len(split) / 16))]
    )
    bias = model.get_parameter("classifier.bias")
    if np.isfinite(values).any():
        bias.copy_(torch.tensor([np.nanmean(values), np.log(np.nanvar(values) + 1e-6)][: len(bias)]))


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
