"""transformers classifiers, semantic segmenters, depth models and detectors."""

import json
import re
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
    "ForObjectDetection": "detection",
}
# Detectors whose last class is "no object". The others score each class with a sigmoid.
_SOFTMAX_DETECTORS = ("detr", "table-transformer", "yolos")
_DETECTOR_HEADS = ("class_labels_classifier", "bbox_predictor", "class_embed", "bbox_embed")
_NOISY_LAYERS = 2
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
            "choose a model for image classification, semantic segmentation, depth estimation or object detection."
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
    if task == "detection":
        names = [config.id2label.get(index, "N/A") for index in range(config.num_labels)]
        names = [] if names[0] == "LABEL_0" else names
        outputs = "logits" if config.model_type in _SOFTMAX_DETECTORS else "sigmoid_logits"
        layers = [name for name, _ in model.named_modules() if re.fullmatch(r"(.*\.)?decoder\.layers\.\d+", name)]
        has_dropout = bool(getattr(config, "dropout", 0))
        sites = {"within": layers[-_NOISY_LAYERS:]} if layers and has_dropout else {"detection": _heads(model)}
        # Queries are trained not to repeat one another.
        return Hints(
            task, _preprocess(config.name_or_path, task), names or None, outputs, options={"nms_iou": 1.0}, sites=sites
        )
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


def _heads(model: nn.Module) -> list[str] | str:
    """The last of the layers that give classes and boxes."""
    modules = {name: module for name, module in model.named_modules() if name.rpartition(".")[2] in _DETECTOR_HEADS}
    return [
        f"{name}.{len(each) - 1}" if isinstance(each, nn.ModuleList) else name for name, each in modules.items()
    ] or "auto"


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
    if task == "detection" and size and processor["size"].get("shortest_edge"):
        return Preprocess((size[0], processor["size"].get("longest_edge") or 2 * size[0]), mean, std, keep_aspect=True)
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
