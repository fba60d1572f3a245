"""torchvision classifiers, segmenters and detectors."""

import inspect
import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import nn
from torchvision import models
from torchvision.ops import FrozenBatchNorm2d

from dubito.adapters.base import WIDEST, Hints
from dubito.core.errors import DubitoError
from dubito.core.modules import is_torchvision_detector
from dubito.data.preprocess import Preprocess

# These models do not remember how they were made, so those that we make are told. A copy on a device then knows too.
_CONFIG = "_dubito_config"
_BOX_SITES = r"roi_heads\.box_predictor|head\.\w+\.(cls_logits|bbox_reg|module_list\.\d+)"
_MASK_SITES = r"roi_heads\.mask_predictor\.mask_fcn_logits"
# What a builder changes when it is given its default weights.
_AS_PUBLISHED: dict[str, dict[str, Any]] = {
    "googlenet": {"transform_input": True, "aux_logits": False, "init_weights": False},
    "inception_v3": {"transform_input": True, "init_weights": False},
    "vit_h_14": {"image_size": 518},
}


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    if not any(name in models.list_models(each) for each in (models, models.segmentation, models.detection)):
        raise DubitoError(f"torchvision has no classifier, segmenter or detector called {name!r}; try 'resnet18'.")
    weights = models.get_model_weights(name).DEFAULT
    names = weights.meta["categories"]
    config = {"name": name, "num_classes": num_classes or len(names), "as_published": True}
    if pretrained:
        model = models.get_model(name, weights=weights)
        if getattr(model, "aux_classifier", None) is not None:
            model.aux_classifier = None
        frozen = next((each for each in model.modules() if isinstance(each, FrozenBatchNorm2d)), None)
        vars(model)[_CONFIG] = config | ({"frozen_eps": frozen.eps} if frozen else {})
    else:
        model = build(config)
    own = replace(hints(model), class_names=names if config["num_classes"] == len(names) else None)
    if is_torchvision_detector(model):
        return model, own
    transform = weights.transforms()
    side = transform.resize_size[0]
    preprocess = Preprocess(None, transform.mean, transform.std, interpolation=transform.interpolation.value)
    if own.task == "classification":
        preprocess = replace(preprocess, size=transform.crop_size * 2, crop=transform.crop_size[0] / side)
    else:
        preprocess = replace(preprocess, size=(side, WIDEST * side), keep_aspect=True)
    return model, replace(own, preprocess=preprocess)


def hints(model: Any) -> Hints:
    if is_torchvision_detector(model):
        heads = getattr(model, "roi_heads", model)
        names = [name for name, _ in model.named_modules()]
        boxes, masks = ([name for name in names if re.fullmatch(sites, name)] for sites in (_BOX_SITES, _MASK_SITES))
        # It scales and normalises its input itself.
        return Hints(
            "instances" if masks else "detection",
            Preprocess(mean=(0.0,) * 3, std=(1.0,) * 3),
            options={"nms_iou": heads.nms_thresh, "max_objects": heads.detections_per_img},
            sites={"detection": boxes, "instances": boxes + masks},
        )
    return Hints("segmentation" if ".segmentation." in type(model).__module__ else "classification")


def configs(model: nn.Module) -> Iterable[dict[str, Any]]:
    return [vars(model)[_CONFIG]] if _CONFIG in vars(model) else []


def build(config: dict[str, Any]) -> nn.Module:
    builder = models.get_model_builder(config["name"])
    offline = {"weights_backbone": None} if "weights_backbone" in inspect.signature(builder).parameters else {}
    published = _AS_PUBLISHED.get(config["name"], {}) if config.get("as_published") else {}
    model = builder(num_classes=config["num_classes"], **offline, **published)
    if "frozen_eps" in config:  # Most detectors freeze their batch norm only when they download weights.
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.BatchNorm2d):
                model.set_submodule(name, FrozenBatchNorm2d(module.num_features, config["frozen_eps"]))
    vars(model)[_CONFIG] = config
    return model
