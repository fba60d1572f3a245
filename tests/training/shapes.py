"""Easy data to train on. As a script, it trains a small net on it and saves the weights."""

import sys

import numpy as np
import torch
from torch import nn

import dubito
from dubito.data.layouts import Example


def square(seed, side=32):
    """A red square on blue, and its mask."""
    top, left = np.random.default_rng(seed).integers(side // 16, side * 7 // 16, 2)
    mask = np.zeros((side, side), np.uint8)
    mask[top : top + side // 2, left : left + side // 2] = 1
    return np.array([[30, 30, 200], [200, 30, 30]], np.uint8)[mask], mask


def squares(count, first=0):
    """Each is marked in a corner, so that no two are the same image."""
    examples = [Example(*square(seed), str(seed)) for seed in range(first, first + count)]
    for seed, each in enumerate(examples, first):
        each.image[0, 0, 1] = seed
    return examples


def net(noisy=True):
    torch.manual_seed(0)
    middle = [nn.BatchNorm2d(6), nn.Dropout2d(0.1)] if noisy else []
    return nn.Sequential(nn.Conv2d(3, 6, 3, padding=1), *middle, nn.ReLU(), nn.Conv2d(6, 2, 1))


def without_noise(batch_size, **options):
    options |= {"epochs": 3, "batch_size": batch_size, "balance": True, "calibrate": False, "precision": "float32"}
    return dubito.train(net(noisy=False), squares(14), "segmentation", **options)


if __name__ == "__main__":
    without_noise(2, out=sys.argv[1])
