"""Bayesian SegNet (Kendall, Badrinarayanan and Cipolla, 2015): a decoder that unpools with the encoder's indices."""

from collections.abc import Sequence
from itertools import pairwise

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError

PLACEMENTS = ("none", "encoder", "decoder", "encoder_decoder", "centre", "central", "classifier")
Units = Sequence[nn.Module]


def _unit(channels: Sequence[int], kernel: int, relu: bool = True) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in pairwise(channels):
        layers += [nn.Conv2d(before, after, kernel, padding=kernel // 2), nn.BatchNorm2d(after)]
        layers += [nn.ReLU(inplace=True)] if relu else []
    return nn.Sequential(*layers)


class _Unpooling(nn.Module):
    """Both halves list their units from shallow to deep. Dropout follows an encoder's pooling or a decoder unit."""

    def __init__(self, encoders: Units, decoders: Units, classifier: nn.Module, dropout: str, rate: float) -> None:
        super().__init__()
        if dropout not in PLACEMENTS:
            raise DubitoError(f"dropout is {dropout!r}; use one of {', '.join(PLACEMENTS)}.")
        every = range(len(encoders))
        down = {"encoder": every, "encoder_decoder": every, "centre": every[-1:], "central": every[2:]}
        up = {"decoder": every, "encoder_decoder": every, "classifier": every[:1], "central": every[2:]}
        self.encoders, self.decoders = nn.ModuleList(encoders), nn.ModuleList(decoders)
        self.encoder_dropout, self.decoder_dropout = (
            nn.ModuleList(nn.Dropout(rate) if unit in half.get(dropout, ()) else nn.Identity() for unit in every)
            for half in (down, up)
        )
        self.classifier = classifier
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")

    def forward(self, features: Tensor) -> Tensor:
        pools = []
        for unit, dropout in zip(self.encoders, self.encoder_dropout, strict=True):
            size = features.shape[2:]
            features, indices = F.max_pool2d(unit(features), 2, ceil_mode=True, return_indices=True)
            features = dropout(features)
            pools.append((indices, size))
        for unit, dropout in zip(reversed(self.decoders), reversed(self.decoder_dropout), strict=True):
            indices, size = pools.pop()
            features = dropout(unit(F.max_unpool2d(features, indices, [2, 2], output_size=list(size))))
        return self.classifier(features)


class SegNet(_Unpooling):
    """VGG16 and its mirror image.

    Args:
        dropout: After every unit of the ``"encoder"``, the ``"decoder"`` or both (``"encoder_decoder"``); after the
            deepest encoder unit (``"centre"``); after all but the two shallowest of each half (``"central"``); before
            the ``"classifier"``; or ``"none"``.
        pretrained: Start the encoder from VGG16's ImageNet weights, which needs the full ``width``.
    """

    def __init__(
        self, num_classes: int, dropout: str = "central", width: int = 64, rate: float = 0.5, pretrained: bool = False
    ) -> None:
        widths, depths = [3, *(width * factor for factor in (1, 2, 4, 8, 8))], (2, 2, 3, 3, 3)
        stages = list(zip(pairwise(widths), depths, strict=True))
        encoders = [_unit([before, *[after] * depth], 3) for (before, after), depth in stages]
        decoders = [_unit([width, width], 3)]
        decoders += [_unit([*[after] * depth, before], 3) for (before, after), depth in stages[1:]]
        super().__init__(encoders, decoders, nn.Conv2d(width, num_classes, 3, padding=1), dropout, rate)
        self.config = {"num_classes": num_classes, "dropout": dropout, "width": width, "rate": rate}
        if pretrained:
            if width != 64:
                raise DubitoError(f"VGG16 has width 64, not {width}; train without pretrained weights.")
            vgg = timm.create_model("vgg16_bn.tv_in1k", pretrained=True).features.state_dict()
            self.encoders.load_state_dict(dict(zip(self.encoders.state_dict(), vgg.values(), strict=True)))


class SegNetBasic(_Unpooling):
    """Four units of one 7x7 convolution in each half. The arguments are SegNet's."""

    def __init__(self, num_classes: int, dropout: str = "central", width: int = 64, rate: float = 0.5) -> None:
        encoders = [_unit([before, width], 7) for before in (3, width, width, width)]
        decoders = [_unit([width, width], 7, relu=False) for _ in encoders]
        super().__init__(encoders, decoders, nn.Conv2d(width, num_classes, 1), dropout, rate)
        self.config = {"num_classes": num_classes, "dropout": dropout, "width": width, "rate": rate}

    def forward(self, features: Tensor) -> Tensor:
        return super().forward(F.local_response_norm(features, 5))
