"""The small models and data that the cases share. None depends on the global generator."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn

import dubito

TARGET_SHAPES = {"classification": (4,), "segmentation": (4, 32, 32), "vector": (4, 3), "regression": (4, 3, 32, 32)}
TARGET_SHAPES["multilabel_segmentation"] = (4, 3, 32, 32)
METHODS = {
    "none": {},
    "dropout": {},
    "laplace": {},
    "laplace-draws": {"closed_form": False},
    "laplace-all": {"where": "all"},
    "concrete": {"steps": 3},
    "bbb": {"steps": 3},
    "ensemble": {"steps": 3, "members": 2},
    "bootstrap": {"steps": 3, "members": 2},
    "sgld": {"steps": 8, "members": 2},
    "swag": {"steps": 8},
    "distill": {"steps": 3},
    "tta": {},
    "hmc": {"steps": 4, "members": 2, "chains": 2, "leapfrogs": 2},
    "auto": {"methods": ["laplace", "dropout"]},
}


def always(cases, *chosen):
    """``cases`` as pytest's parameters, of which all but the ``chosen`` are exhaustive."""
    marked = [(each, () if each in chosen else pytest.mark.exhaustive) for each in cases]
    return [pytest.param(*each if isinstance(each, tuple) else [each], marks=marks) for each, marks in marked]


@contextmanager
def same_weights():
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


@same_weights()
def net(task, outputs=3):
    body = [nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 12, 3, 2, 1), nn.ReLU()]
    body += [nn.Conv2d(12, 12, 3, 2, 1), nn.ReLU()]
    if task in ("classification", "vector"):
        return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, outputs)).eval()
    return nn.Sequential(*body, nn.Upsample(scale_factor=2.0), nn.Conv2d(12, outputs, 1)).eval()


def batches(task, seed=0, device="cpu"):
    source, shape = torch.Generator().manual_seed(seed), TARGET_SHAPES[task]
    images, targets = torch.randn(3, 4, 3, 32, 32, generator=source), torch.rand(3, *shape, generator=source)
    targets = targets if task in ("vector", "regression") else ((2 if "multi" in task else 3) * targets).long()
    return [(each.to(device), target.to(device)) for each, target in zip(images, targets, strict=True)]


def wrapped(task, method, device, **options):
    name = "regression" if task == "vector" else task
    return dubito.wrap(net(task), name, method.partition("-")[0], samples=6, device=device, **METHODS[method] | options)


IMAGES = batches("classification", 5)[0][0]
PHOTO = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8).repeat(4, 0).repeat(4, 1)
