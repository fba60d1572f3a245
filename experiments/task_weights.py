"""Learned task weights against equal, fixed and single-task ones.

NYUv2 trains a decoder on a frozen DINOv2 for 600 steps; rendered streets a whole MobileNetV3 net at 96x128 for 300.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch

import dubito
from dubito.data.preprocess import Preprocess
from dubito.data.render import render_drive
from dubito.models import MultiTaskFPN
from dubito.models.votes import centroid_offsets
from experiments.common import Table
from experiments.frozen_dino import Decoder, batches, examples

TRUTHS = {
    "logits": lambda targets: targets["labels"],
    "offsets": lambda targets: torch.from_numpy(centroid_offsets(targets["instances"].numpy())),
    "inverse_depth": lambda targets: 1 / targets["depth"],
}


def compare(
    name: str, create: Callable, train: list, test: list, steps: int, sweep: Sequence[dict[str, float]]
) -> None:
    heads = list(sweep[0])
    table = Table(name, [f"{head}, {'mIoU' if head == 'logits' else 'mean error'}" for head in heads])
    runs = {f"Only {head}": {head: 1.0} for head in heads} | {"Equal": dict.fromkeys(heads, 1.0)}
    runs |= {f"Fixed {', '.join(map(str, each.values()))}": each for each in sweep} | {"Learned": None}
    for title, weights in runs.items():
        own, row = list(weights or heads), {}
        model = dubito.train(create(own), train, "multitask", steps=steps, task_weights=weights, calibrate=False).model
        for head, column in zip(heads, table.columns, strict=True):
            if head in own:
                p = dubito.wrap(model, "segmentation" if head == "logits" else "regression", "none", output_key=head)
                result = dubito.evaluate(p, batches([(image, TRUTHS[head](targets)) for image, targets in test]))
                row[column] = result["miou" if head == "logits" else "mae"]
        table.add(title, row)


def streets(seeds: range) -> list:
    items = []
    for frame in (frame for seed in seeds for frame in render_drive(seed, frames=3, size=(96, 128), fps=0.5)):
        depth = np.where(frame.depth > 0, frame.depth, np.inf)  # the sky has an inverse depth of 0
        targets = {"labels": frame.labels.astype(np.int64), "instances": frame.instances, "depth": depth}
        items.append((Preprocess()(frame.image)[0], {name: torch.from_numpy(each) for name, each in targets.items()}))
    return items


def whole_net(heads: list[str]) -> MultiTaskFPN:
    torch.manual_seed(0)
    return MultiTaskFPN("mobilenetv3_large_100.ra_in1k", 11, heads, rate=0.1, pretrained=True)


if __name__ == "__main__":
    kinds = ["labels", "depth"]
    compare(
        "NYUv2 test",
        lambda heads: Decoder(MultiTaskFPN, 39, heads=heads, rate=0.1),
        examples("nyuv2", "train", kinds, (34, 46), mirror=True),
        examples("nyuv2", "test", kinds, (60, 80)),
        600,
        [{"logits": 1, "inverse_depth": weight} for weight in (5, 50)],
    )
    sweep = [{"logits": 1, "offsets": 0.1, "inverse_depth": 10}, {"logits": 1, "offsets": 0.01, "inverse_depth": 1}]
    compare("Rendered streets", whole_net, streets(range(10_000, 10_150)), streets(range(30)), 300, sweep)
