"""A predictor beside the plain model, with a verdict and a report."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from dubito.calibration.seen import count_known
from dubito.core.batches import Batch
from dubito.core.labels import known
from dubito.core.seeds import generator
from dubito.data.images import to_uint8
from dubito.evaluation.predictions import iter_predictions, predicted
from dubito.evaluation.scorecard import Scorecard
from dubito.evaluation.state import EvalState
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import settings_of
from dubito.report.charts import Chart, plot_against_draws
from dubito.report.page import write_page
from dubito.report.verdict import NO_WEIGHT, Baseline, table_rows, verdict
from dubito.tasks.judges.base import Step
from dubito.tasks.views.base import view_of
from dubito.video.smoothing import Smoothing


class Comparison:
    """Add every batch, or merge them into ``state``, before asking for any result.

    Args:
        first: It sets the colour scale of values, and is not added.
        settings: What the figures depend on, beyond the predictor and the other arguments.
        class_mapping: Each of the data's classes beside the model's.
    """

    def __init__(
        self,
        predictor: Predictor,
        first: Batch,
        seed: int = 0,
        smooth: str | Smoothing = "none",
        fps: float | None = None,
        settings: Mapping[str, object] | None = None,
        class_mapping: Sequence[tuple[str, str]] = (),
    ) -> None:
        self.predictor, self.seed, self.smooth, self.fps, self.state = predictor, seed, smooth, fps, EvalState()
        self._plain, self._judge, self._class_mapping = predictor.plain(), predictor.task.judge(), class_mapping
        self._calibration = predictor.calibration_in_use or predictor.task.calibration()
        self._given = {"smooth": smooth if isinstance(smooth, str) else repr(smooth), "fps": fps, **(settings or {})}
        value_range = predictor.task.view().fit_value_range(map(partial(predictor, seed=seed), [first.images]))
        self._view = view_of(predictor, value_range)

    def add_all(self, loader: Iterable[Any], number: int = 0) -> None:
        """Batches that do not continue a clip that was added before. ``number`` is that of their first image."""
        for step in iter_predictions(self.predictor, loader, self.seed, self.smooth, self.fps, number):
            self._add(step)

    def result(self) -> dict[str, Any]:
        """Our metrics, with the plain model's under ``"plain"`` and, once calibrated, ``"plain_calibrated"``."""
        (ours, plain), baseline = self._results, self._baseline
        findings, seen = self._judge.findings(ours, plain, baseline), self.state.seen_before / ours["images"]
        lines = verdict(findings, ours, baseline, self._judge.wording, self._calibration.coverage, seen)
        return ours | {
            "plain": plain,
            "plain_calibrated": {**baseline.figures, **baseline.fitted, "fitted_on": "the judged images"},
            "verdict": [*lines, *self._about_observer()],
            "settings": self.settings(),
            "class_mapping": [list(pair) for pair in self._class_mapping],
        }

    def settings(self) -> dict[str, object]:
        saved = settings_of(self.predictor)
        settings = {part: saved[part]["name"] for part in ("task", "method")}
        settings |= self._judge.settings(saved["task"]["options"], self.predictor.model) | saved["method"]["options"]
        settings |= {"samples": self.predictor.samples, "seed": self.seed}
        if (observer := self.predictor.observer) and observer.is_on:
            settings["observer"] = observer.teacher.encoder.name
        settings |= {name: saved.get(name) for name in ("precision", "tile", "label_numbering")}
        return {name: each for name, each in (settings | saved["preprocess"] | self._given).items() if each is not None}

    def write(self, path: Path, description: str) -> None:
        write_page(
            path,
            "evaluation.html",
            result=self.result(),
            description=description,
            rows=table_rows(*self._results, self._baseline.figures, self._judge.wording),
            figures=self.figures(),
            wording=self._judge.wording,
            state=self.state,
        )

    def figures(self) -> list[Chart]:
        charts = self._judge.charts(self.state.ours.metrics, self.state.plain.metrics, self._view)
        counts = sorted({min(2**power, self.predictor.samples) for power in range(7)})
        sample = self.state.sample.columns(by_key=True)[0] if self.state.sample else []
        labelled = [batch for batch in sample if known(batch.labels()).any()]
        if len(counts) > 1 and labelled:
            bare = self.predictor.unfitted()  # these figures read neither the signals nor the risk
            bare.calibration = self.predictor.calibration and self.predictor.calibration.without_risk()
            results = {count: self._measured(bare.variant(samples=count), labelled) for count in counts}
            plain = self._measured(self._plain, labelled)
            for key, title in self._judge.against_draws.items():
                by_draws = {count: result[key] for count, result in results.items()}
                plot_against_draws(charts, title, by_draws, plain[key], int(plain["images"]))
        return charts

    def _about_observer(self) -> list[str]:
        if not (self.predictor.observer and self.predictor.observer.is_on and self._calibration.gives_risk):
            return []
        weight = self._calibration.observer_weight
        return [f"The observer has a weight of {weight:.0%} in the risk." if weight else NO_WEIGHT]

    def _add(self, step: Step) -> None:
        batch, state = step.batch, self.state
        scores = state.ours.add(step)
        plain = replace(predicted(self._plain, batch, self.seed), number=step.number, motion=step.motion)
        state.plain.add(plain)
        self._judge.sample(state.pixels, step, plain, lambda each: self._plain.variant(calibration=each)(batch.images))
        state.seen_before += count_known(batch.images, self.predictor.trained_on, self._calibration.learned_on)
        # One image is right or wrong as a whole, so how sure the model was breaks the ties.
        ties = np.nan_to_num(1e-3 / (1 + scores.uncertainty)) * (not step.prediction.map_size)
        for index in range(len(step.targets)):
            name = batch.sources[index] if batch.sources else f"Image {step.number + index}"
            draw = partial(self._picture, step, index)
            state.worst.offer(scores.error[index] * (1 - ties[index]), name, draw)
            state.confidently_wrong.offer(scores.confident_error[index] * (1 + ties[index]), name, draw)
        if self._judge.against_draws:
            copy, key = replace(batch, targets=step.targets).copy(), generator(step.number).random()
            state.sample.add([copy], keys=[key], sizes=batch.images.numel())

    def _picture(self, step: Step, index: int) -> np.ndarray | None:
        if step.batch.images.ndim != 4 or len(step.prediction.map_size) not in (0, 2):
            return None
        image = to_uint8(self.predictor.preprocess.picture(step.batch.images[index]))
        return self._view.overlay(image, self._judge.example(step.prediction, index), step.targets[index])

    def _measured(self, predictor: Predictor, batches: Sequence[Batch]) -> dict[str, float]:
        scorecard = Scorecard(is_plain=True)  # the draws' own scores are not needed
        for batch in batches:
            scorecard.add(predicted(predictor, batch, self.seed))
        return scorecard.result()

    @cached_property
    def _baseline(self) -> Baseline:
        return self._judge.baseline(self.state.ours.metrics, self.state.plain.metrics, self.state.pixels)

    @cached_property
    def _results(self) -> tuple[dict[str, float], dict[str, float]]:
        return self.state.ours.result(), self.state.plain.result()
