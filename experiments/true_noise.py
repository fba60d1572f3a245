"""Does a variance head learn the true noise? Rendered log depth gets Gaussian noise whose size depends on the class."""

import numpy as np
import torch

import dubito
from dubito.data.preprocess import Preprocess
from dubito.data.render import render_drive
from dubito.models import LightFPN
from experiments.common import Table

STDS = {1: ("building", 0.4), 3: ("road", 0.2), 4: ("sidewalk", 0.6), 5: ("tree", 1.0), 8: ("car", 0.8)}


def streets(seeds: range) -> list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
    """Images, noisy targets and classes. Other classes have no target."""
    stds, items = torch.tensor([STDS.get(label, ("", np.nan))[1] for label in range(11)]), []
    for frame in (frame for seed in seeds for frame in render_drive(seed, frames=3, size=(96, 128), fps=0.5)):
        labels, depth = torch.from_numpy(frame.labels).long(), torch.from_numpy(frame.depth)
        items.append(
            (Preprocess()(frame.image)[0], (depth / 15).log() + stds[labels] * torch.randn_like(depth), labels)
        )
    return items


if __name__ == "__main__":
    torch.manual_seed(0)
    model = LightFPN("mobilenetv3_large_100.ra_in1k", 2, rate=0.05, pretrained=True)
    train = [item[:2] for item in streets(range(10_000, 10_150))]
    p = dubito.train(model, train, "regression", outputs="mean_log_var", steps=500, calibrate=False)
    images, _, labels = map(torch.stack, zip(*streets(range(15)), strict=True))
    learned, table = p(images).aleatoric[:, 0].sqrt(), Table("Standard deviation", ["true", "learned, median"])
    for label, (name, std) in STDS.items():
        table.add(name, {"true": std, "learned, median": float(learned[labels == label].median())})
