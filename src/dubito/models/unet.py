"""The Bayesian U-Net of Park et al. (2021): added skips, and dropout around the bottom."""

from itertools import pairwise

import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.maps import cropped

_DEPTHS = (2, 2, 3, 3, 3)


def _stage(before: int, after: int, depth: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for channels in (before, *[after] * (depth - 1)):
        layers += [nn.Conv2d(channels, after, 3, padding=1), nn.ReLU(inplace=True), nn.BatchNorm2d(after)]
    return nn.Sequential(*layers)


class BayesianUNet(nn.Module):
    """Dropout follows the last three encoder stages, after their skips, and the first three decoder stages."""

    def __init__(self, num_classes: int, width: int = 64, rate: float = 0.5) -> None:
        super().__init__()
        self.config = {"num_classes": num_classes, "width": width, "rate": rate}
        widths = [width * 2**level for level in range(len(_DEPTHS))]
        self.encoders = nn.ModuleList(map(_stage, [3, *widths], widths, _DEPTHS))
        self.enlargers = nn.ModuleList(nn.ConvTranspose2d(deep, shallow, 2, 2) for shallow, deep in pairwise(widths))
        self.decoders = nn.ModuleList(map(_stage, widths[:-1], widths[:-1], _DEPTHS))
        self.dropout = nn.Dropout(rate)
        self.classifier = nn.Conv2d(width, num_classes, 1)

    def forward(self, features: Tensor) -> Tensor:
        skips = []
        for level, stage in enumerate(self.encoders):
            skips.append(stage(F.max_pool2d(features, 2, ceil_mode=True) if level else features))
            features = self.dropout(skips[-1]) if level >= 2 else skips[-1]
        for level in reversed(range(len(self.decoders))):
            enlarged = cropped(self.enlargers[level](features), skips[level].shape[2:])
            features = self.decoders[level](enlarged + skips[level])
            features = self.dropout(features) if level >= 1 else features
        return self.classifier(features)
