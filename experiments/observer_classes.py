"""The observer for classifiers: someone else's ResNet-20 on CIFAR-10, and a classifier of photos that meets drawings.

Give ``cifar`` or ``pacs`` after ``DATA``. Each is fitted and calibrated on its training images alone.
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dubito
from dubito.data.layouts import Split
from dubito.data.loader import SplitLoader
from dubito.models import Classifier
from experiments.common import compare_forms, data_folder, split_of


class Block(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(before, after, 3, after // before, 1, bias=False), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = nn.Conv2d(after, after, 3, 1, 1, bias=False), nn.BatchNorm2d(after)

    def forward(self, maps: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(maps)).relu()))
        if added := change.shape[1] - maps.shape[1]:
            maps = F.pad(maps[:, :, ::2, ::2], (0, 0, 0, 0, added // 2, added // 2))
        return (maps + change).relu()


class ResNet20(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(Block(before, after), Block(after, after), Block(after, after))
            for before, after in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        return self.linear(self.layer3(self.layer2(self.layer1(self.bn1(self.conv1(images)).relu()))).mean((2, 3)))


def parts_of(split: Split, one_in: int) -> tuple[Split, Split]:
    """Most of it, and every so many images."""
    indices = range(len(split))
    return split.subset([each for each in indices if each % one_in]), split.subset(indices[::one_in])


def cifar() -> None:
    """The model trained on the clean originals of the images that calibrate it here."""
    predictor = dubito.load(ResNet20(), weights=data_folder("cifar10") / "resnet20.th", task="classification")
    train, val = (SplitLoader(each, predictor.prepare) for each in parts_of(split_of("cifar10", "train"), 4))
    predictor.fit(train, observer=True).calibrate(val)
    compare_forms("CIFAR-10 test", predictor, SplitLoader(split_of("cifar10", "test"), predictor.prepare))


def pacs() -> None:
    train, val = parts_of(split_of("pacs/photo", None), 4)
    if not (folder := Path("runs/pacs")).joinpath("dubito.json").exists():
        torch.manual_seed(0)
        model = Classifier("resnet18", 7, pretrained=True)
        dubito.train(model, train, "classification", epochs=3, flip=True, calibrate=False, out=folder, size=(160, 160))
    predictor = dubito.load(folder)
    train, val = (SplitLoader(each, predictor.prepare) for each in (train, val))
    predictor.fit(train, val, observer=True).calibrate(val)
    drawings = {
        name: SplitLoader(split_of(f"pacs/{name}", None), predictor.prepare) for name in ("art_painting", "sketch")
    }
    compare_forms("Paintings and sketches", predictor, *drawings.values())


if __name__ == "__main__":
    {"cifar": cifar, "pacs": pacs}[sys.argv[2]]()
