"""The architectures that ``dubito train`` makes."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from dubito.adapters.base import Hints
from dubito.models.light_fpn import LightFPN


def hints(model: nn.Module) -> Hints:
    return Hints(task="segmentation")


def configs(model: nn.Module) -> Iterable[dict[str, Any]]:
    if isinstance(model, LightFPN):
        yield {"name": "light_fpn", **model.config}


def build(config: dict[str, Any]) -> nn.Module:
    architecture = {"light_fpn": LightFPN}[config["name"]]
    return architecture(
        config["encoder"], config["num_classes"], config["width"], config["rate"], detail=config.get("detail", 0)
    )
