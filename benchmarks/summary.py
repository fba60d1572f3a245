"""What each faster form of the class summary gains over the plain one.

Run it with ``python -m benchmarks.summary``.
"""

import statistics
import time

import torch

from dubito.core.maps import Maps
from dubito.core.summary import ClassSummary
from dubito.engines import fused
from dubito.engines.tiled_maps import TiledMaps

FORMS = {"Plain": (Maps, False), "Enlarged tile by tile": (TiledMaps, False), "Compiled": (TiledMaps, True)}
# The draws, the classes, the size of the logits and the size of the image.
CASES = [(15, 11, (88, 120), (352, 480)), (15, 19, (16, 20), (128, 160)), (5, 19, (128, 256), (512, 1024))]


@torch.inference_mode()
def seconds(draws: Maps, compiled: bool) -> float:
    summary, start = ClassSummary(draws.shape[1:], draws.like()), time.perf_counter()
    with fused.switched(compiled):
        summary.add(draws)
    return time.perf_counter() - start


def main() -> None:
    print("| Milliseconds |", " | ".join(FORMS), "|\n" + "|---" * (len(FORMS) + 1) + "|")
    for count, classes, own_size, size in CASES:
        logits = 3 * torch.randn(count, 1, *own_size, classes).movedim(-1, 2)
        rounds = [
            [seconds(kind(logits).resized(size), compiled) for kind, compiled in FORMS.values()] for _ in range(7)
        ]
        cells = (f"{statistics.median(times) * 1e3:.1f}" for times in zip(*rounds, strict=True))
        print(f"| {count} draws of {classes}x{size[0]}x{size[1]} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
