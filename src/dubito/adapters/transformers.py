"""transformers classifiers, semantic segmenters and depth models."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers
from torch import nn

from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError
from dubito.data.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess

_HEADS = {
    "ForImageClassification": "classification",
    "ForSemanticSegmentation": "segmentation",
    "ForDepthEstimation": "regression",
}
# Settings that make transformers fetch weights or code while it builds a model.
_FETCHING = {
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
    "backbone",
}
_BICUBIC = 3


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    head = _head(" ".join(config.architectures or []))
    if head is None:
        raise DubitoError(
            f"{name} is a {', '.join(config.architectures or [config.model_type])}; "
            "choose a model for image classification, semantic segmentation or depth estimation."
        )
    if num_classes not in (None, config.num_labels):
        config.num_labels = num_classes
    auto = getattr(transformers, f"AutoModel{head}")
    model = auto.from_pretrained(name, trust_remote_code=False) if pretrained else auto.from_config(config)
    return model.float(), hints(model)


def hints(model: Any) -> Hints:
    head = _head(type(model).__name__)
    if head is None:
        return Hints()
    task, config = _HEADS[head], model.config
    names = [config.id2label[index].partition(",")[0] for index in sorted(config.id2label)]
    return Hints(
        task,
        _preprocess(config.name_or_path, task),
        None if task == "regression" or names[0] == "LABEL_0" else names,
        ignore_index=getattr(config, "semantic_loss_ignore_index", None),
    )


def configs(model: Any) -> Iterable[dict[str, Any]]:
    if head := _head(type(model).__name__):
        yield {"head": head, "options": _offline(json.loads(model.config.to_json_string(use_diff=False)))}


def build(config: dict[str, Any]) -> nn.Module:
    settings = transformers.AutoConfig.for_model(**_offline(config["options"]))
    return getattr(transformers, f"AutoModel{_head(config['head'])}").from_config(settings, trust_remote_code=False)


def _head(class_name: str) -> str | None:
    return next((head for head in _HEADS if head in class_name), None)


def _offline(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _offline(value) if isinstance(value, dict) else value
        for name, value in options.items()
        if name not in _FETCHING and not name.startswith("_")
    }


def _preprocess(source: str, task: str) -> Preprocess | None:
    if not source or (Path(source).is_dir() and not (Path(source) / "preprocessor_config.json").exists()):
        return None
    try:
        processor = transformers.AutoImageProcessor.from_pretrained(source, trust_remote_code=False).to_dict()
    except OSError:
        return None
    mean, std = (0.0,) * 3, (1.0,) * 3
    if processor.get("do_normalize"):
        mean, std = processor.get("image_mean", IMAGENET_MEAN), processor.get("image_std", IMAGENET_STD)
    size, crop = _size(processor.get("size")), None
    if task == "classification" and size:
        if processor.get("do_center_crop") and (kept := _size(processor.get("crop_size"))):
            size, crop = kept, min(1.0, kept[0] / size[0])
        elif processor["size"].get("shortest_edge") and size[0] < 384:
            crop = processor.get("crop_pct") or 1.0
    return Preprocess(size, mean, std, crop, "bicubic" if processor.get("resample") == _BICUBIC else "bilinear")


def _size(size: dict[str, int] | None) -> tuple[int, int] | None:
    if size and size.get("height"):
        return size["height"], size["width"]
    return (size["shortest_edge"],) * 2 if size and size.get("shortest_edge") else None
