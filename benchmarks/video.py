"""Smoothing on CamVid's ``val`` clip, and the speed and memory of a stream.

Run it with ``python -m benchmarks.video CAMVID [quality] [speed] [memory]``.
"""

import resource
import statistics
import sys
import time
from dataclasses import replace
from itertools import cycle, islice
from pathlib import Path

import torch

import dubito
from benchmarks.cases import CASES
from dubito.data.layouts import Split, open_split
from dubito.data.loader import SplitLoader
from dubito.evaluation.predictions import iter_predictions
from dubito.evaluation.scorecard import Scorecard

FPS = 15
COLUMNS = {"nll": ".3f", "kendall_tau": ".2f", "ranking_iou_30": ".2f"}
COLUMNS |= dict.fromkeys(("accuracy", "miou", "ece", "acc_90", "iou_90", "unc_90", "freq_90", "flicker"), ".2%")


def seconds_a_frame(predictor: dubito.Predictor, frames: list[object], **options: object) -> float:
    """Through ``stream``, reading the labels, after the two frames in which it starts up."""
    outs = predictor.stream(frames, fps=FPS, **options)
    next(outs), next(outs)
    start = time.perf_counter()
    for out in outs:
        out.labels  # noqa: B018
    return (time.perf_counter() - start) / len(frames[2:])


def quality(clip: Split) -> None:
    """Without risk and novelty, which the published methods do not have; all but the DNN rows keep the temperature."""
    street = dubito.load("street", samples=30)
    bayesian = street.unfitted().variant(calibration=replace(street.calibration, risk=None))
    methods = {
        "DNN": (street.plain(), "none"),
        "BNN, 30 draws": (bayesian, "none"),
        "VQ-DNN": (street.plain(), "ema"),
        "VQ-BNN": (bayesian, "ema"),
        "TA": (bayesian, "ta"),
        "RTA": (bayesian, "rta"),
        "flow": (bayesian, "flow"),
    }
    print("| Method | Frames | fps |", " | ".join(COLUMNS), "|\n" + "|---" * (len(COLUMNS) + 3) + "|")
    for name, (predictor, smooth) in methods.items():
        whole, second_half = Scorecard(), Scorecard()
        for number, step in enumerate(
            iter_predictions(predictor, SplitLoader(clip, predictor.prepare), 0, smooth, None)
        ):
            for scorecard in (whole, second_half) if number >= len(clip) // 2 else (whole,):
                scorecard.add(step)
        rate = 1 / seconds_a_frame(predictor, [example.image for example in islice(clip, 30)], smooth=smooth)
        for part, scorecard in (("all", whole), ("second half", second_half)):
            cells = (format(scorecard.result()[key], style) for key, style in COLUMNS.items())
            print(f"| {name} | {part} | {rate:.0f} |", " | ".join(cells), "|", flush=True)


@torch.inference_mode()
def speed(clip: Split) -> None:
    street, deeplab, frames = dubito.load("street"), CASES["deeplab"].model(), [example.image for example in clip]
    stream, images = street.start_stream(fps=FPS), street.prepare(frames[0])
    start = time.perf_counter()
    for frame in frames[:2]:
        stream.push(frame)
    print(f"The first two frames: {time.perf_counter() - start:.2f} s")
    upcoming = iter(frames[2:])
    rivals = {
        "A frame through push": lambda: stream.push(next(upcoming)).labels,
        "A plain pass of street": lambda: street.model(images),
        "A plain pass of DeepLabV3 MobileNet": lambda: deeplab(images),
        f"street on one image, {street.samples} draws": lambda: street(images).labels,
    }
    times: dict[str, list[float]] = {name: [] for name in rivals}
    times["A frame through stream"] = []
    for _ in range(6):
        times["A frame through stream"].append(seconds_a_frame(street, frames[:50]))
        for name, work in rivals.items():
            for _ in range(15):
                start = time.perf_counter()
                work()
                times[name].append(time.perf_counter() - start)
    for name, values in times.items():
        print(f"{name}: {statistics.median(values) * 1e3:.1f} ms")


def memory(clip: Split) -> None:
    frames = [example.image for example in clip]
    for number, _ in enumerate(dubito.load("street").stream(islice(cycle(frames), 5000), fps=FPS), 1):
        if number in (500, 5000):
            print(
                f"Peak after {number} frames: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6:.0f} MB"
            )


if __name__ == "__main__":
    parts = {"memory": memory, "speed": speed, "quality": quality}
    for part in sys.argv[2:] or parts:
        parts[part](open_split(Path(sys.argv[1]), "val"))
