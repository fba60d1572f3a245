"""What every comparison with the plain model has: two sets of metrics, a verdict and a report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.seen import count_known
from dubito.core.batches import Batch
from dubito.evaluation.state import EvalState, Metrics
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import settings_of
from dubito.report.charts import Chart
from dubito.report.overlay import Painter
from dubito.report.page import write_page
from dubito.report.verdict import Baseline, Conditions, kind_of, table_rows, verdict
from dubito.video.smoothing import Smoothing

ClassMapping = Sequence[tuple[str, str]]


@dataclass
class BesidePlain(Generic[Metrics]):
    predictor: Predictor
    seed: int
    painter: Painter
    found: EvalState[Metrics]

    def add_all(self, loader: Iterable[Any], first_number: int, smooth: str | Smoothing, fps: float | None) -> None:
        """Batches that do not depend on any that were added before."""
        raise NotImplementedError

    def figures(self) -> list[Chart]:
        raise NotImplementedError

    def result(self, class_mapping: ClassMapping = (), settings: Mapping[str, object] | None = None) -> dict[str, Any]:
        """Our metrics, with the plain model's under ``"plain"`` and, once calibrated, ``"plain_calibrated"``.

        Args:
            class_mapping: Each of the data's classes beside the model's.
            settings: What the figures depend on, beyond the predictor and the seed.
        """
        (ours, plain), baseline = self._results, self._baseline
        return ours | {
            "plain": plain,
            "plain_calibrated": {**baseline.figures, **baseline.fitted, "fitted_on": "the judged images"},
            "verdict": self.verdict(),
            "settings": self._settings() | _given(settings or {}),
            "class_mapping": [list(pair) for pair in class_mapping],
        }

    def verdict(self) -> list[str]:
        calibration = self.predictor.calibration
        trained, for_risk = (
            each / self._results[0]["images"] for each in (self.found.trained_on, self.found.risk_learned_on)
        )
        conditions = Conditions(calibration.coverage if calibration else None, trained > 0.5, for_risk > 0.25)
        return verdict(*self._results, self._baseline, conditions)

    def write(
        self,
        path: Path,
        description: str,
        class_mapping: ClassMapping = (),
        settings: Mapping[str, object] | None = None,
    ) -> None:
        write_page(
            path,
            "evaluation.html",
            description=description,
            images=self._results[0]["images"],
            verdict=self.verdict(),
            rows=table_rows(*self._results, self._baseline.figures),
            baseline=self._baseline,
            settings=self.result(settings=settings)["settings"],
            class_mapping=class_mapping,
            figures=self.figures(),
            kind=kind_of(self._results[0]),
            worst=self.found.worst.worst_first(),
            confidently_wrong=self.found.confidently_wrong.worst_first(),
        )

    def _count_known(self, batch: Batch) -> None:
        calibration = self.predictor.calibration
        of_risk = calibration.learned_on if isinstance(calibration, ClassCalibration) else None
        trained, for_risk = count_known(batch.images, self.predictor.trained_on, of_risk)
        self.found.trained_on += trained
        self.found.risk_learned_on += for_risk

    def _fit_baseline(self) -> Baseline:
        raise NotImplementedError

    def _settings(self) -> dict[str, object]:
        saved = settings_of(self.predictor)
        names = {part: saved[part]["name"] for part in ("task", "method")}
        options = saved["task"]["options"] | saved["method"]["options"]
        for unused in ("category_ids", *(() if options.get("outputs") == "embeddings" else ("bandwidth",))):
            options.pop(unused, None)
        run: dict[str, object] = {"samples": self.predictor.samples, "seed": self.seed}
        run |= {name: saved.get(name) for name in ("precision", "tile", "label_numbering")}
        return _given(names | options | run | saved["preprocess"])

    @cached_property
    def _baseline(self) -> Baseline:
        return self._fit_baseline()

    @cached_property
    def _plain(self) -> Predictor:
        return self.predictor.plain()

    @cached_property
    def _results(self) -> tuple[dict[str, float], dict[str, float]]:
        self.found.check.finish()
        return self.found.ours.result(), self.found.plain.result()


def _given(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if value is not None}
