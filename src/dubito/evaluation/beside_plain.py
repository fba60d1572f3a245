"""What every comparison with the plain model has: two sets of metrics, a verdict and a report."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from dubito.evaluation.gallery import Gallery
from dubito.predictor.predictor import Predictor
from dubito.report.charts import Chart
from dubito.report.page import write_page
from dubito.report.verdict import kind_of, table_rows, verdict


class _Tally(Protocol):
    def result(self) -> dict[str, float]: ...


Tally = TypeVar("Tally", bound=_Tally)


@dataclass
class BesidePlain(Generic[Tally]):
    predictor: Predictor
    seed: int
    ours: Tally
    plain: Tally
    worst: Gallery = field(default_factory=Gallery)
    confidently_wrong: Gallery = field(default_factory=Gallery)

    def result(self) -> dict[str, Any]:
        """Our metrics, with the plain model's under ``"plain"``."""
        return self._results[0] | {"plain": self._results[1]}

    def verdict(self) -> list[str]:
        return verdict(*self._results)

    def figures(self) -> list[Chart]:
        raise NotImplementedError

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
            worst=self.worst.worst_first(),
            confidently_wrong=self.confidently_wrong.worst_first(),
        )

    @cached_property
    def _results(self) -> tuple[dict[str, float], dict[str, float]]:
        return self.ours.result(), self.plain.result()
