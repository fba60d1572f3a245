"""Data whose true probabilities are known, and models that know them."""

import torch
import torch.nn.functional as F
from torch import nn


def oracle(classes=4, scale=1.0, dense=False):
    """Its input is the true logits, which it multiplies by ``scale``."""
    layer = nn.Conv2d(classes, classes, 1, bias=False) if dense else nn.Linear(classes, classes, bias=False)
    layer.weight.data = scale * torch.eye(classes).view_as(layer.weight)
    return nn.Sequential(layer)


def labelled(count, size=(), classes=4, seed=0, batch=50):
    """Batches of true logits and of labels drawn from them."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2 * torch.randn(count, classes, *size, generator=generator)
    if size:
        logits = logits * torch.rand(count, 1, 1, 1, generator=generator).add(0.5)  # images differ in difficulty
    gumbel = -torch.empty_like(logits).exponential_(generator=generator).log()
    return list(zip(logits.split(batch), (logits + gumbel).argmax(1).split(batch), strict=True))


def noisy_line(count, std, seed=0):
    """Inputs (x, log variance) and targets x + noise; ``std`` is a function of the input's standard deviation."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 2, generator=generator)
    return [(inputs, inputs[:, 0] + std((inputs[:, 1] / 2).exp()) * torch.randn(count, generator=generator))]


def blobs(count, seed=0, size=32):
    """Smooth grey images."""
    coarse = torch.randn(count, 1, 4, 4, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(coarse, size, mode="bilinear").expand(-1, 3, -1, -1).clone()
