"""What every comparison with the plain model has: two sets of metrics, a verdict and a report."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

from dubito.evaluation.findings import Findings, Metrics
from dubito.predictor.predictor import Predictor
from dubito.report.charts import Chart
from dubito.report.overlay import Painter
from dubito.report.page import write_page
from dubito.report.verdict import kind_of, table_rows, verdict
from dubito.video.smoothing import Smoothing


@dataclass
class BesidePlain(Generic[Metrics]):
    predictor: Predictor
    seed: int
    painter: Painter
    found: Findings[Metrics]

    def add_all(self, loader: Iterable[Any], first_number: int, smooth: str | Smoothing, fps: float | None) -> None:
        """Batches that do not depend on any that were added before."""
        raise NotImplementedError

    def figures(self) -> list[Chart]:
        raise NotImplementedError

    def result(self) -> dict[str, Any]:
        """Our metrics, with the plain model's under ``"plain"``."""
        return self._results[0] | {"plain": self._results[1]}

    def verdict(self) -> list[str]:
        return verdict(*self._results)

    def write(self, path: Path, description: str) -> None:
        write_page(
            path,
            "evaluation.html",
            description=description,
            images=self._results[0]["images"],
            verdict=self.verdict(),
            rows=table_rows(*self._results),
            figures=self.figures(),
            kind=kind_of(self._results[0]),
            worst=self.found.worst.worst_first(),
            confidently_wrong=self.found.confidently_wrong.worst_first(),
        )

    @cached_property
    def _plain(self) -> Predictor:
        return self.predictor.plain()

    @cached_property
    def _results(self) -> tuple[dict[str, float], dict[str, float]]:
        return self.found.ours.result(), self.found.plain.result()
