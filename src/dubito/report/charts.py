"""The plots of the reports."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from dubito.metrics import ClassMetrics, RegressionMetrics
from dubito.metrics.objects import ObjectMetrics
from dubito.report.overlay import Painter
from dubito.report.page import data_uri

_PLAIN: dict[str, Any] = {"color": "#77777f", "linestyle": "--", "label": "plain model"}
_IDEAL: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1, "label": "ideal"}
_NAMED_CLASSES = 25


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    png: bytes

    @property
    def picture(self) -> str:
        return data_uri(self.png, "image/png")


@contextmanager
def chart(charts: list[Chart], title: str, caption: str, x: str, y: str) -> Iterator[Axes]:
    """Axes to draw on. The finished chart is appended to ``charts``."""
    figure = Figure((4.6, 3.5), dpi=120, layout="constrained")
    axes = figure.add_subplot(xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    yield axes
    if axes.get_legend_handles_labels()[0]:
        for text in axes.legend(fontsize="small", frameon=False).get_texts():
            text.set_parse_math(False)
    figure.savefig(file := io.BytesIO(), format="png")
    charts.append(Chart(title, caption, file.getvalue()))


def for_metrics(
    ours: ClassMetrics | RegressionMetrics, plain: ClassMetrics | RegressionMetrics, painter: Painter
) -> list[Chart]:
    charts: list[Chart] = []
    if isinstance(ours, ClassMetrics) and isinstance(plain, ClassMetrics):
        _class_charts(charts, ours, plain)
        _per_class_charts(charts, ours, painter)
    elif isinstance(ours, RegressionMetrics):
        with chart(
            charts, "Reliability", "Below the diagonal, the intervals are too narrow.", "interval level", "share inside"
        ) as axes:
            axes.plot(ours.calibration().level, ours.calibration().coverage, label="dubito")
            axes.plot([0, 1], [0, 1], **_IDEAL)
    caption = "The error that is left as the least sure are removed. Lower is better."
    with chart(charts, "Sparsification", caption, "share removed", "relative error") as axes:
        for name in ours.score_names:
            curve = ours.sparsification(name)
            axes.plot(curve.removed, curve.error, label=name)
        axes.plot(curve.removed, plain.sparsification(plain.score_names[0]).error, **_PLAIN)
        axes.plot(curve.removed, curve.oracle, **_IDEAL)
    return charts


def for_objects(ours: ObjectMetrics, plain: ObjectMetrics) -> list[Chart]:
    charts: list[Chart] = []
    with chart(
        charts, "Reliability", "Below the diagonal, the scores are too high.", "score", "share that is right"
    ) as axes:
        axes.plot(*ours.reliability()[1:], "o-", label="dubito")
        axes.plot(*plain.reliability()[1:], marker=".", **_PLAIN)
        axes.plot([0, 1], [0, 1], **_IDEAL)
    if not ours.column("spread").any():
        return charts
    caption = "Below the diagonal, the intervals of the boxes are too narrow."
    with chart(charts, "Box intervals", caption, "interval level", "share inside") as axes:
        axes.plot(ours.boxes.calibration().level, ours.boxes.calibration().coverage, label="dubito")
        axes.plot([0, 1], [0, 1], **_IDEAL)
    with chart(
        charts, "Box spread", "Tenths of the coordinates, by their spread.", "std, pixels", "RMS error, pixels"
    ) as axes:
        spread, error = ours.column("spread"), ours.column("error")
        tenths = np.array_split(spread.argsort(), min(10, len(spread)))
        axes.plot(
            [spread[each].mean() for each in tenths], [np.square(error[each]).mean() ** 0.5 for each in tenths], "o-"
        )
        axes.axline((0, 0), slope=1, **_IDEAL)
    return charts


def against_draws(by_draws: Mapping[int, Mapping[str, float]], plain: Mapping[str, float]) -> list[Chart]:
    charts: list[Chart] = []
    caption = f"On a random {plain['images']:.0f} of the images. Where the line flattens, more draws buy nothing."
    for key, name in [("rmse", "RMSE")] if "rmse" in plain else [("nll", "NLL"), ("accuracy", "Accuracy")]:
        with chart(charts, f"{name} against the number of draws", caption, "draws", name) as axes:
            axes.semilogx(list(by_draws), [metrics[key] for metrics in by_draws.values()], "o-", label="dubito")
            axes.axhline(plain[key], **_PLAIN)
            axes.minorticks_off()
            axes.set_xticks(list(by_draws), map(str, by_draws))
    return charts


def _class_charts(charts: list[Chart], ours: ClassMetrics, plain: ClassMetrics) -> None:
    with chart(charts, "Reliability", "Below the diagonal, the model is too sure.", "confidence", "accuracy") as axes:
        axes.plot(ours.reliability().confidence, ours.reliability().accuracy, "o-", label="dubito")
        axes.plot(plain.reliability().confidence, plain.reliability().accuracy, marker=".", **_PLAIN)
        axes.plot([0, 1], [0, 1], **_IDEAL)
    caption = "Flag the least sure first: how many errors are caught, and how many flags are right."
    with chart(charts, "Precision and recall of errors", caption, "recall", "precision") as axes:
        lines: list[tuple[ClassMetrics, str, dict[str, Any]]] = [
            (ours, name, {"label": name}) for name in ours.score_names
        ]
        for metrics, name, style in [*lines, (plain, "softmax", _PLAIN)]:
            curve = metrics.precision_recall(name)
            axes.plot(curve.recall, curve.precision, **style)
    caption = "Keep only the surest, and the rest improves this much."
    with chart(charts, "Quality against the share kept", caption, "share kept", "") as axes:
        quality, baseline = ours.quality(), plain.quality()
        axes.plot(quality.kept, quality.accuracy, label="accuracy")
        axes.plot(quality.kept, quality.miou, label="mIoU")
        axes.plot(baseline.kept, baseline.accuracy, **_PLAIN)
        axes.plot(baseline.kept, baseline.miou, color=_PLAIN["color"], linestyle="--")
        axes.set_xlim(0.5, 1)


def _per_class_charts(charts: list[Chart], ours: ClassMetrics, painter: Painter) -> None:
    table = ours.class_table()
    present = np.flatnonzero(table.frequency > 0).tolist()
    columns: Sequence[tuple[str, np.ndarray, str]] = (
        ("accuracy", table.accuracy, "The classes that it gets wrong should be those that it doubts."),
        ("frequency", table.frequency, "Rare classes that it doubts are the ones to label more of."),
    )
    for name, values, caption in columns:
        with chart(
            charts, f"Each class: uncertainty against {name}", caption, name, f"mean {ours.score_names[0]}"
        ) as axes:
            axes.scatter(
                values[present],
                table.uncertainty[present],
                c=np.array([painter.colour(label) for label in present]) / 255,
            )
            axes.set_xscale("log" if name == "frequency" else "linear")
            axes.margins(0.12)
            for number, label in enumerate(present) if len(present) <= _NAMED_CLASSES else ():
                place = (values[label], table.uncertainty[label])
                axes.annotate(
                    painter.name(label)[:20],
                    place,
                    (4, (4, -9)[number % 2]),
                    textcoords="offset points",
                    fontsize=8,
                    parse_math=False,
                )
