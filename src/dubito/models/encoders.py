"""Encoders that give a list of (B, C, H, W) feature maps, from fine to coarse."""

from collections.abc import Mapping
from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError, needs
from dubito.core.modules import any_size_options

Source = str | Mapping[str, Any]  # a timm name, ``hf:REPO`` for DINOv2, or the settings of a DINOv2 model

_DINO_SETTINGS = ["hidden_size", "num_hidden_layers", "num_attention_heads", "mlp_ratio", "image_size", "patch_size"]
_DINO_SETTINGS += ["use_swiglu_ffn", "layer_norm_eps", "qkv_bias"]


class Dinov2Features(nn.Module):
    """Four evenly spaced layers of a DINOv2 model from transformers, each at a fourteenth of the input's size."""

    def __init__(self, source: Source, pretrained: bool) -> None:
        super().__init__()
        with needs("transformers", "This encoder"):
            from transformers import AutoConfig, Dinov2Config, Dinov2Model
        given = AutoConfig.from_pretrained(source).to_dict() if isinstance(source, str) else source
        if given.get("model_type", "dinov2") != "dinov2":
            raise DubitoError(f"{source} is no DINOv2 model; for any other encoder, give its timm name.")
        self.settings = {name: given[name] for name in _DINO_SETTINGS}
        self.dino = Dinov2Model.from_pretrained(source) if pretrained else Dinov2Model(Dinov2Config(**self.settings))

    def forward(self, images: Tensor) -> list[Tensor]:
        patch = self.settings["patch_size"]
        grid = [max(1, round(length / patch)) for length in images.shape[2:]]
        images = F.interpolate(images, [patch * cells for cells in grid], mode="bilinear")
        layers = self.dino(images, output_hidden_states=True).hidden_states
        picked = (layers[(len(layers) - 1) * quarter // 4] for quarter in (1, 2, 3, 4))
        return [self.dino.layernorm(tokens[:, 1:]).unflatten(1, grid).permute(0, 3, 1, 2) for tokens in picked]


def create_encoder(source: Source, levels: int, pretrained: bool) -> tuple[nn.Module, list[int], Source]:
    """Return the encoder, the channels of its maps, and a source that rebuilds it without a download."""
    if not isinstance(source, str) or source.startswith("hf:"):
        dino = Dinov2Features(source.removeprefix("hf:") if isinstance(source, str) else source, pretrained)
        return dino, [dino.settings["hidden_size"]] * 4, dino.settings
    name = known_timm_name(source)
    encoder = timm.create_model(
        name, pretrained=pretrained, features_only=True, out_indices=tuple(range(-levels, 0)), **any_size_options(name)
    )
    return encoder, encoder.feature_info.channels(), name


def known_timm_name(name: str) -> str:
    """Return ``name`` if timm itself defines it. A name with a prefix such as ``hf-hub:`` would be downloaded."""
    if ":" in name or not timm.is_model(name):
        raise DubitoError(f"timm has no model called {name!r}; see timm.list_models(), or try 'resnet18'.")
    return name


def channels_first(encoder: nn.Module, maps: list[Tensor]) -> list[Tensor]:
    return [each.permute(0, 3, 1, 2) for each in maps] if getattr(encoder, "output_fmt", "") == "NHWC" else maps
