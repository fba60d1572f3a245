"""What the experiments share. Each runs as ``python -m experiments.NAME DATA``, and prints Markdown tables."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch

import dubito
from dubito.calibration.objects import AS_MEASURED
from dubito.data.layouts import Split, open_split
from dubito.data.loader import evenly_spaced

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
