"""The models and inputs of the speed benchmark. The tests check the fast engine on the same ones."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import Tensor, nn

from dubito.models import SegNet

CLASSES = 11


class UNet(nn.Module):
    """Element-wise dropout after every block, so that only the first block can be shared between draws."""

    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128), rate: float = 0.1) -> None:
        super().__init__()
        self.down = nn.ModuleList(_block(a, b, rate) for a, b in pairwise((3, *widths)))
        self.up = nn.ModuleList(_block(a + b, b, rate) for a, b in pairwise(widths[::-1]))
        self.classifier = nn.Conv2d(widths[0], CLASSES, 1)

    def forward(self, features: Tensor) -> Tensor:
        skips: list[Tensor] = []
        for block in self.down:
            skips.append(block(F.max_pool2d(skips[-1], 2) if skips else features))
        features = skips.pop()
        for block in self.up:
            skip = skips.pop()
            features = block(torch.cat([F.interpolate(features, skip.shape[2:], mode="bilinear"), skip], 1))
        return self.classifier(features)


def _block(channels_in: int, channels: int, rate: float) -> nn.Sequential:
    layers: list[nn.Module] = []
    for source in (channels_in, channels):
        layers += [
            nn.Conv2d(source, channels, 3, padding=1, bias=False),
            nn.BatchNorm2d(channels),
            nn.ReLU(True),
        ]
    return nn.Sequential(*layers, nn.Dropout(rate))


def _resnet50() -> nn.Module:
    # timm's own dropout is a function call, which the peers cannot see.
    model = timm.create_model("resnet50")
    model.fc = nn.Sequential(nn.Dropout(0.2), model.fc)
    return model


def _deeplab() -> nn.Module:
    return torchvision.models.segmentation.deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=CLASSES)


def _segformer() -> nn.Module:
    return transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=CLASSES))


@dataclass(frozen=True)
class Case:
    title: str
    create: Callable[[], nn.Module]
    shape: tuple[int, int, int, int]
    task: str = "segmentation"

    def model(self) -> nn.Module:
        torch.manual_seed(0)
        return warmed_up(self.create())


def warmed_up(model: nn.Module, images: Tensor | None = None) -> nn.Module:
    """Still untrained, but with batch norm statistics that keep the signal alive as in a trained model."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        if images is None:
            images = torch.randn(4, 3, 96, 96) * torch.rand(4, 3, 1, 1) * 2 + torch.randn(4, 3, 1, 1)
        model.train()(images)
    return model.eval()


CASES = {
    "fpn": Case(
        "smp FPN ResNet-18",
        lambda: smp.FPN("resnet18", encoder_weights=None, classes=CLASSES),
        (1, 3, 352, 480),
    ),
    "resnet": Case("timm ResNet-50, head dropout", _resnet50, (8, 3, 224, 224), "classification"),
    "deeplab": Case("DeepLabV3 MobileNet", _deeplab, (1, 3, 360, 480)),
    "segformer": Case("SegFormer-B0", _segformer, (1, 3, 360, 480)),
    "unet": Case("U-Net, dropout after every block", UNet, (1, 3, 180, 240)),
    "segnet": Case("Bayesian SegNet", lambda: SegNet(CLASSES), (1, 3, 180, 240)),
}
