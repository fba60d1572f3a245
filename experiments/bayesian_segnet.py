"""Monte Carlo dropout against weight averaging, for narrow Bayesian SegNet-Basic and U-Net on CamVid at 90x120."""

import torch

import dubito
from dubito.data.loader import SplitLoader
from dubito.models import BayesianUNet, SegNetBasic
from experiments.common import Table, split_of

if __name__ == "__main__":
    torch.manual_seed(0)
    for name, model in (("SegNet-Basic", SegNetBasic(11, width=24)), ("U-Net", BayesianUNet(11, width=12))):
        steps = []
        options = {
            "size": (90, 120),
            "crop": (64, 96),
            "epochs": 24,
            "balance": True,
            "overlap": 0,
            "learning_rate": 0.01,
        }
        p = dubito.train(
            model, split_of("camvid", "train"), "segmentation", calibrate=False, on_step=steps.append, **options
        )
        test = [
            (batch.images, batch.targets[:, 2::4, 2::4])
            for batch in SplitLoader(split_of("camvid", "test", 117), p.prepare)
        ]
        table = Table(
            f"{name}, which waited for data {steps[-1].waited:.1%} of the time", ["miou", "accuracy", "nll", "ece"]
        )
        table.add("Weight averaging", dubito.evaluate(p.plain(), test))
        for draws in (1, 2, 6, 20):
            table.add(f"{draws} draws", dubito.evaluate(p.variant(samples=draws), test))
