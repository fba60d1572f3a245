"""Bayes by Backprop on MNIST in a plain training loop: two hidden layers of 400, under a scale mixture.

The weight of the KL term was chosen from 1 and 0.1 on the last 10,000 training digits.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

import dubito
from dubito.nn import BayesLinear, ScaleMixturePrior, penalty
from experiments.common import Table, digits

EPOCHS, BATCH, KL_WEIGHT = 24, 250, 0.1


def rows(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    images, labels = digits(name)
    return images.flatten(1) * (255 / 126), labels


def layer(inputs: int, outputs: int) -> nn.Module:
    return BayesLinear(inputs, outputs, prior=ScaleMixturePrior(0.5, math.exp(-1), math.exp(-6)), spread=0.5)


if __name__ == "__main__":
    torch.manual_seed(0)
    images, labels = rows("train")
    model = nn.Sequential(layer(784, 400), nn.ReLU(), layer(400, 400), nn.ReLU(), layer(400, 10))
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, EPOCHS * len(images) // BATCH, pct_start=0.1)
    for _ in range(EPOCHS):
        for picked in torch.randperm(len(images)).split(BATCH):
            optimizer.zero_grad()
            (
                F.cross_entropy(model(images[picked]), labels[picked]) + KL_WEIGHT * penalty(model) / len(images)
            ).backward()
            optimizer.step()
            schedule.step()
    table = Table("MNIST test", ["error", "nll", "ece"])
    for name, method in (("Mean weights", "none"), ("30 draws", "bbb")):
        result = dubito.evaluate(dubito.wrap(model, "classification", method), [rows("test")])
        table.add(name, result | {"error": 1 - result["accuracy"]})
