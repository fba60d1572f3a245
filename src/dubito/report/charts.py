"""The plots that several reports share."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dubito.metrics import ClassMetrics, CoverageCurve, RegressionMetrics
from dubito.report.page import data_uri

if TYPE_CHECKING:
    from matplotlib.axes import Axes

PLAIN: dict[str, Any] = {"color": "#77777f", "linestyle": "--", "label": "plain model"}
IDEAL: dict[str, Any] = {"color": "black", "linestyle": ":", "linewidth": 1, "label": "ideal"}


@dataclass(frozen=True)
class Chart:
    title: str
    caption: str
    png: bytes

    @property
    def picture(self) -> str:
        return data_uri(self.png, "image/png")


@contextmanager
def chart(charts: list[Chart], title: str, caption: str, x: str, y: str) -> Iterator["Axes"]:
    """Axes to draw on. The finished chart is appended to ``charts``."""
    from matplotlib.figure import Figure  # slow to import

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


def plot_reliability(charts: list[Chart], caption: str, x: str, y: str, ours: Any, plain: Any) -> None:
    """``ours`` and ``plain`` are each the confidence of some bins, and the share that is right in them."""
    with chart(charts, "Reliability", f"Below the diagonal, {caption}.", x, y) as axes:
        axes.plot(*ours, "o-", label="dubito")
        axes.plot(*plain, marker=".", **PLAIN)
        axes.plot([0, 1], [0, 1], **IDEAL)


def plot_coverage(charts: list[Chart], title: str, subject: str, curve: CoverageCurve) -> None:
    caption = f"Below the diagonal, {subject} are too narrow."
    with chart(charts, title, caption, "interval level", "share inside") as axes:
        axes.plot(curve.level, curve.coverage, label="dubito")
        axes.plot([0, 1], [0, 1], **IDEAL)


def plot_sparsification(
    charts: list[Chart], ours: ClassMetrics | RegressionMetrics, plain: ClassMetrics | RegressionMetrics
) -> None:
    caption = "The error that is left as the least sure are removed. Lower is better."
    with chart(charts, "Sparsification", caption, "share removed", "relative error") as axes:
        for name in ours.score_names:
            curve = ours.sparsification(name)
            axes.plot(curve.removed, curve.error, label=name)
        axes.plot(curve.removed, plain.sparsification(plain.score_names[0]).error, **PLAIN)
        axes.plot(curve.removed, curve.oracle, **IDEAL)


def plot_against_draws(
    charts: list[Chart], name: str, by_draws: Mapping[int, float], plain: float, images: int
) -> None:
    caption = f"On a random {images} of the images. Where the line flattens, more draws buy nothing."
    with chart(charts, f"{name} against the number of draws", caption, "draws", name) as axes:
        axes.semilogx(list(by_draws), list(by_draws.values()), "o-", label="dubito")
        axes.axhline(plain, **PLAIN)
        axes.minorticks_off()
        axes.set_xticks(list(by_draws), map(str, by_draws))
