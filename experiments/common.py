"""What the experiments share. Each runs as ``python -m experiments.NAME DATA``, and prints Markdown tables."""

import sys
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

import numpy as np
import torch

import dubito
from dubito.calibration.objects import AS_MEASURED
from dubito.data.layouts import Split, open_split
from dubito.data.loader import evenly_spaced
from dubito.metrics import curves
from dubito.metrics.scores import log_bins, num_log_bins

OBJECT_COLUMNS = [
    "map",
    "map_50",
    "pdq",
    "true_positives",
    "false_positives",
    "ece",
    "auroc_confidence",
    "auroc_hybrid",
]
OBJECT_COLUMNS += ["box_coverage_90", "box_error_by_spread", "box_error_by_size"]


def data_folder(name: str) -> Path:
    return Path(sys.argv[1]) / name


def split_of(dataset: str, name: str | None, most: int | None = None, **options: object) -> Split:
    split = open_split(data_folder(dataset), name, **options)
    return evenly_spaced(split, most) if most else split


def digits(name: str) -> tuple[torch.Tensor, torch.Tensor]:
    """MNIST as (N, 1, 28, 28) images in 0..1, and labels."""
    images, labels = zip(*((each.pixels, each.target) for each in split_of("mnist", name).records), strict=True)
    return torch.from_numpy(np.stack(images))[:, None] / 255, torch.tensor(labels)


class Table:
    """Prints each row as it comes."""

    def __init__(self, heading: str, columns: Sequence[str]) -> None:
        self.columns = columns
        print(f"\n| {heading} | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")

    def add(self, name: object, figures: Mapping[str, object]) -> None:
        values = (figures.get(column, "") for column in self.columns)
        cells = (f"{value:#.4g}" if isinstance(value, float) else str(value) for value in values)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


def as_measured(detector: dubito.Predictor) -> dubito.Predictor:
    """Without the default spread of boxes, to show what the draws alone give."""
    return detector.variant(calibration=AS_MEASURED)


def compare_forms(
    title: str, predictor: dubito.Predictor, *loaders: Iterable[dubito.Batch], merged: Sequence[int] = ()
) -> None:
    """How well each form of a predictor finds wrong classes, beside the softmax. Several loaders count together too."""
    forms = {"Softmax": predictor.plain(), "One pass": predictor.with_observer(False), "Observer": predictor}
    table, seconds = Table(title, ["errors", "mean doubt", "auroc", "aupr", "aurc", "unfamiliar", "passes"]), Counter()

    def judged(name: str, batch: dubito.Batch) -> tuple:
        start, out = time.process_time(), forms[name](batch.images)
        seconds[name] += time.process_time() - start
        out, labels = predictor.task.judge().aligned(batch, out)
        return doubts_and_errors(out, labels, merged)

    for name in forms:
        parts = [[judged(name, batch) for batch in loader] for loader in loaders]
        table.add(name, error_figures(chain(*parts)) | {"passes": seconds[name] / seconds["Softmax"]})
        for number, part in enumerate(parts if len(parts) > 1 else (), 1):
            table.add(f"{name}, part {number}", error_figures(part))
    print(predictor.describe(), *predictor.notes, sep="\n")


def doubts_and_errors(out: dubito.ClassPrediction, labels: torch.Tensor, merged: Sequence[int] = ()) -> tuple:
    """For each labelled target, and then whether each image is unfamiliar. ``merged`` maps classes to the labels'."""
    doubts = out.variation_ratio if out.risk is None else out.risk
    answers = out.labels
    if merged:
        answers = torch.zeros_like(out.probs).index_add_(1, torch.tensor(merged), out.probs).argmax(1)
    flags = torch.zeros(len(labels)) if out.image_novelty is None else out.unfamiliar.float()
    return doubts[labels >= 0], (answers != labels)[labels >= 0], flags


def error_figures(rows: Iterable[tuple]) -> dict[str, float]:
    doubts, wrong, flags = map(torch.cat, zip(*rows, strict=True))
    counts = np.stack([log_bins(doubts[kind]).bincount(minlength=num_log_bins()).double() for kind in (~wrong, wrong)])
    figures = {
        "errors": wrong.float().mean().item(),
        "mean doubt": doubts.mean().item(),
        "unfamiliar": flags.mean().item(),
    }
    figures |= {"auroc": curves.auroc(*counts), "aupr": curves.average_precision(curves.precision_recall(*counts))}
    return figures | {"aurc": curves.aurc(counts.sum(0), counts[1])}
