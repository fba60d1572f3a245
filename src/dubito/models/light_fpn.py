"""A light decoder on any timm encoder: the architecture of ``street``."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from dubito.models.encoders import channels_first, create_encoder


class LightFPN(nn.Module):
    """Maps (B, 3, H, W) images of any size to (B, ``num_classes``, H, W), predicted at a quarter of that size.

    Its only dropout drops whole channels before a 1x1 classifier, so all draws are one matrix product.

    Args:
        encoder: A timm model with at least four feature levels, or ``hf:REPO`` for a DINOv2 model.
        detail: The width of one more stage, at half the input's size, which helps with thin objects. 0 for none.
    """

    def __init__(
        self,
        encoder: str | Mapping[str, Any],
        num_classes: int,
        width: int = 64,
        rate: float = 0.25,
        pretrained: bool = False,
        detail: int = 0,
    ) -> None:
        super().__init__()
        self.encoder, channels, encoder = create_encoder(encoder, 5 if detail else 4, pretrained)
        self.config: dict[str, Any] = {"encoder": encoder, "num_classes": num_classes, "width": width}
        self.config |= {"rate": rate, "detail": detail}
        self.laterals = nn.ModuleList(conv_block(each, width, 1) for each in channels[-4:])
        self.blends = nn.ModuleList([_separable(width), conv_block(width, width, 3), conv_block(width, width, 3)])
        self.detail = _Detail(width, channels[0], detail) if detail else None
        self.dropout = nn.Dropout2d(rate)
        self.classifier = nn.Conv2d(detail or width, num_classes, 1)

    def encode(self, images: Tensor) -> list[Tensor]:
        return channels_first(self.encoder, self.encoder(images))

    def blend(self, encoded: Sequence[Tensor]) -> Tensor:
        levels = [lateral(maps) for lateral, maps in zip(self.laterals, encoded[-4:], strict=True)]
        features = levels.pop()
        for blend in reversed(self.blends):
            finer = levels.pop()
            features = blend(finer + resized_like(features, finer))
        return self.detail(features, encoded[0]) if self.detail else features

    def decode(self, encoded: Sequence[Tensor], like: Tensor) -> Any:
        """Turn the encoder's maps into outputs of the size of ``like``."""
        return resized_like(self.classifier(self.dropout(self.blend(encoded))), like)

    def forward(self, images: Tensor) -> Any:
        return self.decode(self.encode(images), images)


class _Detail(nn.Module):
    def __init__(self, coarse: int, fine: int, width: int) -> None:
        super().__init__()
        self.refine = _separable(coarse)
        self.narrow = nn.Sequential(nn.Conv2d(coarse, width, 1, bias=False), nn.BatchNorm2d(width))
        self.lateral = nn.Conv2d(fine, width, 1)
        self.blend = conv_block(width, width, 3, groups=width)

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        coarse = self.narrow(coarse + self.refine(coarse))
        return self.blend(F.relu(self.lateral(fine) + resized_like(coarse, fine), inplace=True))


def conv_block(channels_in: int, channels_out: int, kernel: int, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel, padding=kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(inplace=True),
    )


def resized_like(maps: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=False)


def _separable(width: int) -> nn.Sequential:
    """The finest levels have most of the pixels, where a full 3x3 convolution would cost too much."""
    return nn.Sequential(conv_block(width, width, 3, groups=width), conv_block(width, width, 1))
