"""Classifiers with dropout before the last layer."""

import timm
from torch import Tensor, nn

from dubito.models.encoders import known_timm_name


class Classifier(nn.Module):
    """A linear classifier on any timm encoder."""

    def __init__(self, encoder: str, num_classes: int, rate: float = 0.25, pretrained: bool = False) -> None:
        super().__init__()
        self.config = {"encoder": encoder, "num_classes": num_classes, "rate": rate}
        self.encoder = timm.create_model(known_timm_name(encoder), pretrained=pretrained, num_classes=0)
        self.dropout = nn.Dropout(rate)
        self.classifier = nn.Linear(self.encoder.head_hidden_size, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.encoder(images)))


class SmallConvNet(nn.Module):
    """Two convolutions and a hidden layer, for images as small as digits."""

    def __init__(self, num_classes: int, width: int = 16, rate: float = 0.5) -> None:
        super().__init__()
        self.config = {"num_classes": num_classes, "width": width, "rate": rate}
        self.features = nn.Sequential(
            nn.Conv2d(3, width, 5, 2, 2),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, 2, 1),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(7),
            nn.Flatten(),
            nn.Linear(2 * width * 49, 8 * width),
            nn.ReLU(),
        )
        self.dropout = nn.Dropout(rate)
        self.classifier = nn.Linear(8 * width, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.classifier(self.dropout(self.features(images)))
