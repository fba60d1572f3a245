"""Error and every measure of doubt as the input gets worse."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from dubito.core.files import replacing
from dubito.core.float64 import near_float64
from dubito.core.labels import known
from dubito.core.seeds import generator
from dubito.data.corruptions import CORRUPTIONS
from dubito.data.images import to_float, to_uint8
from dubito.data.layouts import Example, Split
from dubito.data.layouts.listing import SHIFT_TABLE
from dubito.data.loader import batched
from dubito.evaluation.predictions import predicted
from dubito.predictor.predictor import Predictor
from dubito.report.animation import Thumbnail, animation, contact_sheet, shrunk
from dubito.report.charts import Chart, chart
from dubito.report.page import data_uri, write_page
from dubito.report.table import write_csv
from dubito.tasks.views.base import view_of

REPORT, TABLE = "report.html", SHIFT_TABLE
_ANIMATED = 4
# A map is never wholly right. It counts as wrong once it has this many times the error of the unchanged image.
_WRONG_FACTOR = 2.0


@dataclass(frozen=True)
class Point:
    """One predictor at one strength: its error and mean measures over labelled pixels, and a few images."""

    model: str
    kind: str
    strength: float
    measures: dict[str, float]
    thumbnails: list[Thumbnail]


def measure_shift(
    predictors: Mapping[str, tuple[Predictor, Split]], strengths: Mapping[str, Sequence[float]], seed: int = 0
) -> Iterator[Point]:
    """A point for each kind of corruption, predictor and strength, in that order. Strengths begin at 0."""
    for kind in strengths:
        for name, (predictor, split) in predictors.items():
            clean: list[Thumbnail] = []
            for strength in strengths[kind]:
                examples = (_corrupted(example, kind, strength, generator(seed, n)) for n, example in enumerate(split))
                measures, thumbnails = _measure(predictor, examples, len(split), seed, clean)
                clean = clean or thumbnails
                yield Point(name, kind, strength, measures, thumbnails)


def write_shift(out: Path, points: Sequence[Point], descriptions: Sequence[str], images: int) -> None:
    measures = list(dict.fromkeys(name for point in points for name in point.measures))
    rows = ({"model": each.model, "kind": each.kind, "strength": each.strength, **each.measures} for each in points)
    write_csv(out / TABLE, ["model", "kind", "strength", *measures], rows)
    sections = []
    for kind, of_kind in _grouped(points, lambda point: point.kind).items():
        sheets = [
            contact_sheet(f"{kind} {strength:.3g}", {point.model: point.thumbnails for point in at_strength})
            for strength, at_strength in _grouped(of_kind, lambda point: point.strength).items()
        ]
        gif, figures = animation(sheets), _charts(of_kind, measures)
        files = {f"{kind}.gif": gif} | {f"{kind}/{figure.title}.png": figure.png for figure in figures}
        for name, content in files.items():
            with replacing(out / name) as partial:
                partial.write_bytes(content)
        sections.append((kind, figures, data_uri(gif, "image/gif")))
    write_page(out / REPORT, "shift.html", sections=sections, descriptions=descriptions, images=images)


def _corrupted(example: Example, kind: str, strength: float, rng: np.random.Generator) -> Example:
    corruption, target = CORRUPTIONS[kind], example.target
    if isinstance(target, np.ndarray) and target.ndim > 1:
        is_stack = target.ndim == 3 and target.dtype.kind != "f"  # of a mask for each class
        moved = [corruption.move(each, strength) for each in (target if is_stack else [target])]
        target = np.stack(moved) if is_stack else moved[0]
    return replace(example, image=corruption.change(to_float(example.image), strength, rng), target=target)


def _measure(
    predictor: Predictor, examples: Iterator[Example], count: int, seed: int, clean: Sequence[Thumbnail]
) -> tuple[dict[str, float], list[Thumbnail]]:
    sums: dict[str, float] = defaultdict(float)
    thumbnails: list[Thumbnail] = []
    judge, view, labelled, seen = predictor.task.judge(), view_of(predictor), 0, 0
    animated = set(np.linspace(0, count - 1, _ANIMATED).round().astype(int).tolist())
    for batch, members in batched(examples, predictor.prepare):
        step = predicted(predictor, batch, seed, variance=True)
        prediction, targets = step.prediction, step.targets
        mask = known(targets)
        errors = judge.errors(prediction, targets)
        for name, values in {"error": errors, **judge.uncertainties(prediction)}.items():
            sums[name] += float(near_float64(values[mask]).sum(dtype=torch.float64))
        labelled += int(mask.sum())
        for index in (index for index in range(len(members)) if seen + index in animated):
            error = float(errors[index][mask[index]].mean())
            small = view.thumbnail(shrunk(to_uint8(members[index].image)), judge.example(prediction, index), error)
            allowed = _WRONG_FACTOR * (clean[len(thumbnails)].error if clean else error) if prediction.map_size else 0
            thumbnails.append(Thumbnail(*small, error, not error > allowed))
        seen += len(members)
    return {name: total / labelled if labelled else np.nan for name, total in sums.items()}, thumbnails


def _charts(points: Sequence[Point], measures: Sequence[str]) -> list[Chart]:
    charts: list[Chart] = []
    for measure in measures:
        with chart(charts, measure, "", CORRUPTIONS[points[0].kind].unit, measure.replace("_", " ")) as axes:
            for model, line in _grouped(points, lambda point: point.model).items():
                values = [point.measures.get(measure, np.nan) for point in line]
                axes.plot([point.strength for point in line], values, "o-", label=" " + str(model)[-40:])
            axes.set_ylim(bottom=0)
    return charts


def _grouped(points: Sequence[Point], key: Callable[[Point], object]) -> dict:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return groups
