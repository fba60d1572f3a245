"""Time ECE plus mIoU beside torchmetrics, and the whole of `ClassMetrics`, on the same frames.

Usage: python benchmarks/metrics.py [--frames 50] [--classes 11] [--size 360 480]
"""

import argparse
import math
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate
from torchmetrics.classification import MulticlassCalibrationError, MulticlassJaccardIndex

from dubito.core.labels import IGNORE
from dubito.core.top_class import top_class
from dubito.metrics import CalibrationHistogram, ClassMetrics, ConfusionMatrix

Frame = tuple[Tensor, Tensor, Tensor]  # probs, targets, entropy
DISTINCT_FRAMES = 5


def make_frame(num_classes: int, size: list[int]) -> Frame:
    """Smooth regions, as a segmenter gives: runs of equal values change what a histogram costs."""
    coarse = 8 * torch.randn(1, num_classes, 9, 12)
    logits = interpolate(coarse, size, mode="bicubic")
    noise = interpolate(2 * torch.randn(1, num_classes, 36, 48), size, mode="bilinear")
    targets = (logits + noise).argmax(dim=1)
    targets[noise[:, 0] > 2.4] = IGNORE
    probs = logits.softmax(dim=1)
    return probs, targets, torch.special.entr(probs).sum(dim=1)


def with_torchmetrics(frames: list[Frame], num_classes: int, *, validate: bool) -> dict[str, float]:
    ece = MulticlassCalibrationError(num_classes, n_bins=10, ignore_index=IGNORE, validate_args=validate)
    miou = MulticlassJaccardIndex(num_classes, ignore_index=IGNORE, validate_args=validate)
    for probs, targets, _ in frames:
        ece.update(probs, targets)
        miou.update(probs, targets)
    return {"ece": float(ece.compute()), "miou": float(miou.compute())}


def with_dubito(frames: list[Frame], num_classes: int) -> dict[str, float]:
    calibration, confusion = CalibrationHistogram(), ConfusionMatrix(num_classes)
    for probs, targets, _ in frames:
        confidence, labels = top_class(probs)
        calibration.update(probs, targets, labels, confidence)
        confusion.update(labels, targets)
    return calibration.result() | confusion.result()


def with_class_metrics(frames: list[Frame], num_classes: int, *, num_scores: int) -> dict[str, float]:
    metrics = ClassMetrics(num_classes)
    for probs, targets, entropy in frames:
        metrics.update(probs, targets, {f"score{index}": entropy for index in range(num_scores)})
    return metrics.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--frames", type=int, default=50)
    parser.add_argument("--classes", type=int, default=11)
    parser.add_argument("--size", type=int, nargs=2, default=[360, 480], metavar=("H", "W"))
    parser.add_argument("--repeats", type=int, default=3, help="the fastest is reported")
    args = parser.parse_args()

    torch.manual_seed(0)
    distinct = [make_frame(args.classes, args.size) for _ in range(DISTINCT_FRAMES)]
    frames = [distinct[index % DISTINCT_FRAMES] for index in range(args.frames)]
    runs: dict[str, Callable[[list[Frame], int], dict[str, float]]] = {
        "dubito, ECE + mIoU": with_dubito,
        "torchmetrics, ECE + mIoU": partial(with_torchmetrics, validate=True),
        "torchmetrics, input checks off": partial(with_torchmetrics, validate=False),
        "ClassMetrics, 1 score": partial(with_class_metrics, num_scores=1),
        "ClassMetrics, 5 scores": partial(with_class_metrics, num_scores=5),
    }
    print(f"{args.frames} frames of {tuple(frames[0][0].shape[1:])}, {torch.get_num_threads()} thread(s)")
    print(f"{'a frame, final result included':32}{'ms':>8}{'CPU ms':>8}{'x first':>9}{'ECE':>10}{'mIoU':>10}")
    first = None
    for name, run in runs.items():
        wall = cpu = math.inf
        for _ in range(args.repeats):
            wall_start, cpu_start = time.perf_counter(), time.process_time()
            result = run(frames, args.classes)
            wall, cpu = min(wall, time.perf_counter() - wall_start), min(cpu, time.process_time() - cpu_start)
        first = first or wall
        times = f"{1e3 * wall / args.frames:8.2f}{1e3 * cpu / args.frames:8.2f}{wall / first:9.1f}"
        print(f"{name:32}{times}{result['ece']:10.6f}{result['miou']:10.6f}")


if __name__ == "__main__":
    main()
