"""torchvision classifiers and segmenters."""

import inspect
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn
from torchvision import models

from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError
from dubito.data.preprocess import Preprocess

# These models do not remember how they were made.
_CONFIGS: "WeakKeyDictionary[nn.Module, dict[str, Any]]" = WeakKeyDictionary()


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    if name not in models.list_models(models) + models.list_models(models.segmentation):
        raise DubitoError(f"torchvision has no classifier or segmenter called {name!r}; try 'resnet18'.")
    weights = models.get_model_weights(name).DEFAULT
    names = weights.meta["categories"]
    config = {"name": name, "num_classes": num_classes or len(names)}
    model = build(config)
    if pretrained:
        _CONFIGS[model := models.get_model(name, weights=weights)] = config
        if getattr(model, "aux_classifier", None) is not None:
            model.aux_classifier = None
    transform, task = weights.transforms(), hints(model).task
    size, crop = None, None
    if task == "classification":
        size, crop = transform.crop_size * 2, transform.crop_size[0] / transform.resize_size[0]
    preprocess = Preprocess(size, transform.mean, transform.std, crop, transform.interpolation.value)
    return model, Hints(task, preprocess, names if config["num_classes"] == len(names) else None)


def hints(model: nn.Module) -> Hints:
    return Hints("segmentation" if ".segmentation." in type(model).__module__ else "classification")


def configs(model: nn.Module) -> Iterable[dict[str, Any]]:
    return [_CONFIGS[model]] if model in _CONFIGS else []


def build(config: dict[str, Any]) -> nn.Module:
    builder = models.get_model_builder(config["name"])
    offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    model = builder(num_classes=config["num_classes"], **offline)
    _CONFIGS[model] = config
    return model
