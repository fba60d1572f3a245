"""A light segmenter on any timm encoder: the architecture of ``street``."""

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.models.timm_names import known_timm_name


def _conv_block(channels_in: int, channels_out: int, kernel: int, groups: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, kernel, padding=kernel // 2, groups=groups, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(inplace=True),
    )


def _resize(maps: Tensor, like: Tensor) -> Tensor:
    return F.interpolate(maps, like.shape[-2:], mode="bilinear", align_corners=False)


class LightFPN(nn.Module):
    """Maps (B, 3, H, W) images of any size to (B, C, H, W) logits, predicted at a quarter of that size.

    Its only dropout drops whole channels before a 1x1 classifier, so all draws are one matrix product.
    """

    def __init__(
        self, encoder: str, num_classes: int, width: int = 64, rate: float = 0.25, pretrained: bool = False
    ) -> None:
        super().__init__()
        self.config = {"encoder": encoder, "num_classes": num_classes, "width": width, "rate": rate}
        self.encoder = timm.create_model(
            known_timm_name(encoder), pretrained=pretrained, features_only=True, out_indices=(-4, -3, -2, -1)
        )
        self.laterals = nn.ModuleList(
            _conv_block(channels, width, 1) for channels in self.encoder.feature_info.channels()
        )
        # The finest level has most of the pixels, so it gets a separable convolution.
        finest = nn.Sequential(_conv_block(width, width, 3, groups=width), _conv_block(width, width, 1))
        self.blends = nn.ModuleList([finest, _conv_block(width, width, 3), _conv_block(width, width, 3)])
        self.dropout = nn.Dropout2d(rate)
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [lateral(maps) for lateral, maps in zip(self.laterals, self.encoder(images), strict=True)]
        features = levels.pop()
        for blend in reversed(self.blends):
            finer = levels.pop()
            features = blend(finer + _resize(features, finer))
        return _resize(self.classifier(self.dropout(features)), images)
