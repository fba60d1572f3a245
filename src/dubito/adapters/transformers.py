"""transformers classifiers, semantic segmenters, depth models and detectors."""

import json
import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import transformers
from PIL import Image
from torch import nn

from dubito.adapters.base import WIDEST, Hints, short_names
from dubito.adapters.timm import preprocess_of
from dubito.core.errors import DubitoError
from dubito.data.preprocess import Preprocess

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
# Settings that make transformers fetch weights or code or open files, and one that gives settings other names.
_FETCHING = {
    "auto_map",
    "attn_implementation",
    "experts_implementation",
    "use_pretrained_backbone",
    "use_timm_backbone",
    "backbone",
    "backbone_kwargs",
    "model_args",
    "name_or_path",
    "attribute_map",
}
_LABELS = ("id2label", "label2id")
_SHARP = (Image.Resampling.BICUBIC, Image.Resampling.LANCZOS)
# These two stand in the code of LeViT's and ConvNeXt's processors, not in their settings.
_LEVIT_SHARE, _UNCROPPED_FROM = 224 / 256, 384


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
    is_named = task != "regression" and config.id2label and config.id2label.get(0) != "LABEL_0"
    names = short_names(config.id2label, config.num_labels) if is_named else None
    processor = _processor(config)
    preprocess = _preprocess(processor, config, task)
    if task == "detection":
        outputs = "logits" if config.model_type in _SOFTMAX_DETECTORS else "sigmoid_logits"
        layers = [name for name, _ in model.named_modules() if re.fullmatch(r"(.*\.)?decoder\.layers\.\d+", name)]
        has_dropout = bool(getattr(config, "dropout", 0))
        sites = {"within": layers[-_NOISY_LAYERS:]} if layers and has_dropout else {"detection": _heads(model)}
        # Queries are trained not to repeat one another.
        return Hints(task, preprocess, names, outputs, options={"nms_iou": 1.0}, sites=sites)
    ignore_index = getattr(config, "semantic_loss_ignore_index", None)
    # Older repositories spell it without the "do".
    is_reduced = any(getattr(processor, name, False) is True for name in ("do_reduce_labels", "reduce_labels"))
    numbering = "reduced" if is_reduced and task == "segmentation" else None
    return Hints(task, preprocess, names, ignore_index=ignore_index, label_numbering=numbering)


def configs(model: Any) -> Iterable[dict[str, Any]]:
    if head := _head(type(model).__name__):
        options = json.loads(model.config.to_json_string(use_diff=False))
        # Some kinds of model have several classes for one head.
        yield {"head": head, "options": _offline(options | {"architectures": [type(model).__name__]})}


def build(config: dict[str, Any]) -> nn.Module:
    options = _offline(config["options"])
    settings = transformers.CONFIG_MAPPING[options.pop("model_type")].from_dict(options)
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
    """Without whatever could name a repository, a file or code."""

    def is_safe(name: str, value: object) -> bool:
        if name.startswith("_") or (isinstance(value, str) and re.search(r"[:/\\]", value)):
            return False
        # A bare name is built by timm itself.
        return name not in _FETCHING or (name, options.get("model_type")) == ("backbone", "timm_backbone")

    return {
        name: _offline(value) if isinstance(value, dict) and name not in _LABELS else value
        for name, value in options.items()
        if is_safe(name, value)
    }


def _processor(config: Any) -> Any:
    """The image processor that was saved beside the model, if there is one."""
    if not config.name_or_path:
        return None
    try:
        return transformers.AutoImageProcessor.from_pretrained(config.name_or_path, trust_remote_code=False)
    except (OSError, ValueError):
        return None


def _preprocess(processor: Any, config: Any, task: str) -> Preprocess | None:
    channels = getattr(config, "num_channels", 3)
    if processor is None:
        return None
    try:
        # Processors scale, shift and normalise in many ways, all of them linear.
        black, white, red = (_level(processor, colour, channels) for colour in ("black", "white", "red"))
    except ValueError:  # It is for other channels than the model's.
        return None
    settings = processor.to_dict()
    if "data_config" in settings:
        return preprocess_of(settings["data_config"], channels)
    mean, std = (tuple((each / (white - black)).round(6).tolist()) for each in (0 - black, 1))
    interpolation = "bicubic" if settings.get("resample") in _SHARP else "bilinear"
    bgr = bool((red - black).argmax() == 2)
    return Preprocess(mean=mean, std=std, interpolation=interpolation, bgr=bgr, **_geometry(settings, task))


def _level(processor: Any, colour: str, channels: int) -> np.ndarray:
    """The model's input in each channel, for an image of one colour."""
    image = Image.new("L" if channels == 1 else "RGB", (64, 64), colour)
    pixels = processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()
    return pixels[:, pixels.shape[1] // 2, pixels.shape[2] // 2]


def _geometry(settings: dict[str, Any], task: str) -> dict[str, Any]:
    """The options of ``Preprocess`` that resize and crop. Only classifiers are cropped: a map covers the image."""
    given = settings.get("size") or {}
    size = _size(given)
    if not size or not settings.get("do_resize", True):
        return {}
    if task != "classification":
        if settings.get("keep_aspect_ratio"):
            multiple = int(settings.get("ensure_multiple_of") or 1)
            return {"size": (min(size), WIDEST * min(size)), "keep_aspect": True, "multiple": multiple}
        if "shortest_edge" not in given:
            return {"size": size}
        return {"size": (size[0], given.get("longest_edge") or WIDEST * size[0]), "keep_aspect": True}
    share = _LEVIT_SHARE if settings["image_processor_type"].startswith("Levit") else settings.get("crop_pct") or 1.0
    if settings.get("do_center_crop") and (kept := _size(settings.get("crop_size") or {})):
        mode = "floor" if "shortest_edge" in given else "squash"
        return {"size": kept, "crop": share * kept[0] / size[0], "crop_mode": mode}
    is_cropped = "shortest_edge" in given and size[0] < _UNCROPPED_FROM
    return {"size": size, "crop": share if is_cropped else None, "crop_mode": "floor"}


def _size(size: dict[str, int]) -> tuple[int, int] | None:
    if size.get("height"):
        return size["height"], size["width"]
    return (size["shortest_edge"],) * 2 if size.get("shortest_edge") else None
