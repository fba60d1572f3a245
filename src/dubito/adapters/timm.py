"""timm classifiers."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import timm
from timm.data import ImageNetInfo, infer_imagenet_subset, resolve_model_data_config
from torch import nn

from dubito.adapters.base import Hints, short_names
from dubito.core.modules import input_channels
from dubito.data.preprocess import Preprocess
from dubito.models.encoders import known_timm_name

_OPTIONS = ("num_classes", "in_chans", "drop_rate", "drop_path_rate", "img_size")


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    model = timm.create_model(name, pretrained=pretrained, num_classes=num_classes)
    return model, hints(model)


def create_like(folder: Path) -> nn.Module:
    return timm.create_model(f"local-dir:{folder}")


def take_config(model: Any, folder: Path) -> None:
    model.pretrained_cfg = create_like(folder).pretrained_cfg


def hints(model: Any) -> Hints:
    if not hasattr(model, "pretrained_cfg"):
        return Hints()
    data = resolve_model_data_config(model)
    preprocess = preprocess_of(data, input_channels(model), _fixed_size(model))
    return Hints("classification", preprocess, _class_names(model), label_numbering="natural")


def preprocess_of(data: Mapping[str, Any], channels: int | None, size: tuple[int, int] | None = None) -> Preprocess:
    """From timm's data config."""
    mean, std = data["mean"], data["std"]
    if channels == 1:
        mean, std = [sum(mean) / len(mean)], [sum(std) / len(std)]
    crop, mode = data["crop_pct"], None if data["crop_mode"] == "center" else data["crop_mode"]
    interpolation = "bicubic" if data["interpolation"] == "bicubic" else "bilinear"
    return Preprocess(size or data["input_size"][1:], mean, std, crop, interpolation, crop_mode=mode)


def configs(model: Any) -> Iterable[dict[str, Any]]:
    if hasattr(model, "pretrained_cfg") and hasattr(model, "num_classes"):
        dropouts = [module.p for module in model.modules() if isinstance(module, nn.Dropout)]
        config = {
            "name": model.pretrained_cfg["architecture"],
            "num_classes": model.num_classes,
            "in_chans": input_channels(model),
            "drop_rate": getattr(model, "drop_rate", dropouts[-1] if dropouts else 0.0),
        }
        if depth_rate := max(getattr(module, "drop_prob", 0.0) for module in model.modules()):
            config["drop_path_rate"] = round(depth_rate, 6)
        yield config
        if size := _fixed_size(model):
            yield config | {"img_size": list(size)}


def build(config: dict[str, Any]) -> nn.Module:
    return timm.create_model(
        known_timm_name(config["name"]), **{name: config[name] for name in _OPTIONS if name in config}
    )


def _class_names(model: Any) -> list[str] | None:
    names, count = model.pretrained_cfg.get("label_names"), getattr(model, "num_classes", 0)
    if names is None and (subset := infer_imagenet_subset(model)):
        names = ImageNetInfo(subset).label_descriptions()
    if not names:
        return None
    # A mapping may have gaps, and its keys are text if it came from JSON.
    labels = {int(index): name for index, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    return short_names(labels, count) if max(labels) + 1 == count else None


def _fixed_size(model: nn.Module) -> tuple[int, int] | None:
    return getattr(getattr(model, "patch_embed", None), "img_size", None)
