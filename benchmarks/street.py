"""Novelty, and the cost of metrics, for ``street``. Run it with ``python -m benchmarks.street DATA``.

``DATA`` holds ``camvid``, ``nyuv2`` and ``voc``. Half of the pasted objects served in designing the score, so only the
other half is used here.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch

import dubito
from benchmarks.pasting import cut_objects, paste
from dubito.core.labels import IGNORE
from dubito.data.files import find_inputs
from dubito.data.images import read_image
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader, evenly_spaced
from dubito.metrics import ScoreHistogram

WHITE_BORDER = 8


def metrics_overhead(data: Path) -> None:
    predictor = dubito.load("street")
    frames = SplitLoader(evenly_spaced(open_split(data / "camvid", "val"), 30), predictor.prepare)
    batches, seconds = [(batch.images, batch.targets) for batch in frames], np.zeros(2)
    predictor(batches[0][0])
    for _ in range(3):
        start = time.perf_counter()
        for images, _ in batches:
            predictor(images)
        middle = time.perf_counter()
        dubito.evaluate(predictor, batches)
        seconds += middle - start, time.perf_counter() - middle
    print(f"evaluate takes {seconds[1] / seconds[0] - 1:.0%} longer than predicting")


def novelty(data: Path) -> None:
    # Novelty is read ahead of the dropout, so one draw gives the same as thirty.
    predictor = dubito.load("street", samples=1)
    objects = cut_objects(data / "voc")[1::2]
    images, pixels, softmax = ScoreHistogram(), ScoreHistogram(), ScoreHistogram()
    alarms: dict[str, list[bool]] = {"CamVid test": [], "NYUv2 test": []}
    for number, example in enumerate(open_split(data / "camvid", "test")):
        out = predictor.predict(example.image)
        images.update(out.image_novelty, False)
        alarms["CamVid test"].append(bool(out.unfamiliar))
        pasted, where = paste(example.image, *objects[number % len(objects)], seed=number)
        truth = torch.from_numpy(np.where(where, 1, np.where(example.target == IGNORE, IGNORE, 0)))[None]
        pixels.update(predictor.predict(pasted).novelty, truth)
        softmax.update(predictor.plain().predict(pasted).variation_ratio, truth)
    for room in find_inputs([data / "nyuv2" / "test" / "images"]):
        out = predictor.predict(read_image(room.path)[WHITE_BORDER:-WHITE_BORDER, WHITE_BORDER:-WHITE_BORDER])
        images.update(out.image_novelty, True)
        alarms["NYUv2 test"].append(bool(out.unfamiliar))
    print(f"NYUv2 against CamVid: AUROC {images.result()['auroc']:.4f}")
    for name, flags in alarms.items():
        print(f"Flagged in {name}: {np.mean(flags):.1%} of {len(flags)}")
    for name, histogram in (("novelty", pixels), ("plain softmax", softmax)):
        print(
            f"{len(objects)} pasted objects, by {name}:",
            {key: round(value, 4) for key, value in histogram.result().items()},
        )


if __name__ == "__main__":
    metrics_overhead(Path(sys.argv[1]))
    novelty(Path(sys.argv[1]))
