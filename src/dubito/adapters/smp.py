"""segmentation-models-pytorch."""

import inspect
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import segmentation_models_pytorch as smp
from torch import nn

from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError


def create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
    architecture, _, encoder = name.lower().partition("/")
    if architecture not in smp.MODEL_ARCHITECTURES_MAPPING or not encoder or pretrained or not num_classes:
        raise DubitoError(
            "An smp model needs its architecture and encoder, as in smp:unet/resnet34, your weights and their number "
            f"of classes; the architectures are {', '.join(smp.MODEL_ARCHITECTURES_MAPPING)}."
        )
    model = build({"name": architecture, "options": {"encoder_name": encoder, "classes": num_classes}})
    return model, hints(model)


def create_like(folder: Path) -> nn.Module:
    options = json.loads((folder / "config.json").read_bytes())
    return build({"name": options["_model_class"], "options": options})


def hints(model: nn.Module) -> Hints:
    head = list(getattr(model, "segmentation_head", model).modules())
    has_sigmoid, has_softmax = (any(isinstance(each, kind) for each in head) for kind in (nn.Sigmoid, nn.Softmax))
    classes = [each.out_channels for each in head if isinstance(each, nn.Conv2d)]
    is_multilabel = has_sigmoid and hasattr(model, "segmentation_head") and bool(classes) and classes[-1] > 1
    options = {"multilabel": True} if is_multilabel else {}
    return Hints("segmentation", outputs="probs" if has_sigmoid or has_softmax else None, options=options)


def configs(model: Any) -> Iterable[dict[str, Any]]:
    if hasattr(model, "config"):
        yield {"name": type(model).__name__, "options": json.loads(json.dumps(model.config, default=repr))}


def build(config: dict[str, Any]) -> nn.Module:
    architecture = smp.MODEL_ARCHITECTURES_MAPPING[config["name"].lower()]
    # Options that the class does not name would be handed on to timm, where some of them open files.
    options = {
        name: value for name, value in config["options"].items() if name in inspect.signature(architecture).parameters
    }
    if ":" in options["encoder_name"]:
        raise DubitoError(f"the encoder {options['encoder_name']!r} would be fetched from elsewhere")
    options.pop("kwargs", None)
    return architecture(**options | {"encoder_weights": None})
