"""Measuring real values, beside the plain model with a fitted variance."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from dubito.calibration.regression import fit_variance
from dubito.core.labels import known
from dubito.core.maps import nearest
from dubito.core.noise_shapes import NOISE_SHAPES
from dubito.core.prediction import RegressionPrediction
from dubito.metrics.jackknife import Estimates, Jackknife
from dubito.metrics.regression import ZERO_VARIANCE, RegressionMetrics
from dubito.metrics.tally import image_sums, ratio
from dubito.report.charts import Chart, plot_coverage, plot_sparsification
from dubito.report.verdict import WELL_CALIBRATED, Baseline, Figures, Finding, Wording, has_variance, than
from dubito.tasks.judges.base import ImageScores, Judge, Step
from dubito.tasks.judges.pixels import PixelSample
from dubito.tasks.views.base import View


class ValueJudge(Judge):
    against_draws: ClassVar = {"rmse": "RMSE"}
    wording = Wording(
        rival="the plain model with a fitted variance",
        origin="variance was",
        calibrated="one number for each output: a factor on its own variance, or a constant variance if it has none",
        error="RMSE {:.3g}",
        confident_error="{:.0%} outside the 99% interval",
    )

    def metrics(self, prediction: RegressionPrediction) -> RegressionMetrics:
        return RegressionMetrics(prediction.noise)

    def update(self, metrics: RegressionMetrics, step: Step, is_plain: bool) -> ImageScores:
        found, targets = step.prediction, step.targets
        sums = metrics.update(found.mean, found.total, targets, found.scores())
        covered = sums.valid * np.nan if found.interval_stds is None else image_sums(found.covers(targets))
        far = image_sums(
            NOISE_SHAPES[found.noise].central_mass(self.errors(found, targets) / found.total.sqrt()) > 0.99
        )
        squared, *others = ratio([sums.squared_error, far, sums.variance, covered], sums.valid)
        return ImageScores(np.sqrt(squared), *others)

    def sample(self, pixels: PixelSample, ours: Step, plain: Step, rerun: Callable[[Any], Any]) -> None:
        theirs = plain.unresized
        targets, own = nearest(ours.targets, theirs.map_size), ours.unresized.resized(theirs.map_size)
        maps = targets, theirs.mean, theirs.total, own.mean, own.total
        pixels.add(known(targets).any(1), ours.units, ours.number, lambda pick: list(map(pick, maps)))

    def baseline(self, ours: RegressionMetrics, plain: RegressionMetrics, pixels: PixelSample) -> Baseline:
        shape = NOISE_SHAPES[ours.noise]
        units, truth, plain_mean, plain_variance, mean, variance = pixels.columns()
        is_known, jackknife = np.isfinite(truth), Jackknife(units)
        units = np.broadcast_to(units[:, None], truth.shape)[is_known]
        fits = [
            fit_variance(torch.from_numpy(errors[kept]), torch.from_numpy(spreads[kept]), True, shape)
            for errors, spreads, kept in zip(np.square(plain_mean - truth).T, plain_variance.T, is_known.T, strict=True)
        ]
        scale, noise = np.array(fits).T

        def estimates(mean: np.ndarray, variance: np.ndarray) -> Estimates:
            squared, spread = (
                np.square(mean - truth)[is_known],
                np.where(variance > 0, variance, ZERO_VARIANCE)[is_known],
            )
            inside = shape.central_mass(torch.from_numpy(np.sqrt(squared / spread))) <= 0.9
            return {
                "nll": jackknife.mean(units, shape.nll(*map(torch.from_numpy, (squared, spread))).numpy()),
                "rmse": jackknife.mean(units, squared, lambda value: math.sqrt(max(value, 0))),
                "ause_total": jackknife.ause(units, spread, squared),
                "coverage_90": jackknife.mean(units, inside.numpy()),
            }

        calibrated = estimates(plain_mean, plain_variance * scale + noise)
        margins = {"nll": -0.02, "ause_total": -0.02, "rmse": -0.01 * calibrated["rmse"].value}
        fitted = {"variance_scale": scale.tolist(), "noise_variance": noise.tolist(), "sampled": len(units)}
        as_it_is = estimates(plain_mean, plain_variance)
        return Baseline.of(jackknife, estimates(mean, variance), calibrated, as_it_is, margins, fitted)

    def findings(self, ours: Figures, plain: Figures, baseline: Baseline) -> list[Finding]:
        theirs, rival = baseline.figures, self.wording.rival
        ordering, likelihood = (baseline.gain(name, theirs[name] - ours[name]) for name in ("ause_total", "nll"))
        orders = (
            f"The variance orders errors {than(ordering)} {rival} "
            f"(AUSE {ours['ause_total']:.3f} against {theirs['ause_total']:.3f})."
        )
        fit = f"It fits the truth {than(likelihood)} {rival} (NLL {ours['nll']:.4g} against {theirs['nll']:.4g})."
        advice = " The variance cannot be taken at face value: calibrate on data like this."
        held = f"The 90% intervals hold {ours['coverage_90']:.1%} of the targets."
        rmse = f"RMSE is {ours['rmse']:.4g}, against {plain['rmse']:.4g} for the plain model."
        error = baseline.gain("rmse", plain["rmse"] - ours["rmse"])
        own = baseline.plain_gains if has_variance(plain) else {"ause_total": ordering, "nll": max(likelihood, 0)}
        if "ause_risk" in ours:
            orders += f" The risk orders them with an AUSE of {ours['ause_risk']:.3f}."
        return [
            Finding(orders, "ordering errors", ordering, own["ause_total"]),
            Finding(fit, "likelihood", likelihood, own["nll"]),
            Finding(held + (advice if ours["auce"] > 2 * WELL_CALIBRATED else "")),
            Finding(rmse, "RMSE", error, error),
        ]

    def charts(self, ours: RegressionMetrics, plain: RegressionMetrics, view: View) -> list[Chart]:
        charts: list[Chart] = []
        plot_coverage(charts, "Reliability", "the intervals", ours.calibration())
        plot_sparsification(charts, ours, plain)
        return charts
