"""The cost of metrics, for ``street``. Run it with ``python -m benchmarks.street DATA``."""

import sys
import time
from pathlib import Path

import numpy as np

import dubito
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader, evenly_spaced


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


if __name__ == "__main__":
    metrics_overhead(Path(sys.argv[1]))
