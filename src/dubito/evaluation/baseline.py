"""The plain model with the simplest calibration, which any method of uncertainty has to beat.

That calibration is fitted on the images being judged. With one or two numbers it can overfit them only a little, and
what it does gain by that counts against the method.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch
from scipy.special import entr, expit, softmax

from dubito.calibration.classes import ClassCalibration
from dubito.calibration.objects import fit_scores
from dubito.calibration.regression import fit_variance
from dubito.core.maps import Maps
from dubito.core.noise_shapes import GAUSSIAN, NoiseShape
from dubito.evaluation.pixels import PixelSample
from dubito.metrics.grading import log_loss
from dubito.metrics.jackknife import Estimate, Jackknife
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.regression import ZERO_VARIANCE
from dubito.report.verdict import Baseline

Estimates = Mapping[str, Estimate]

# The least differences that are worth calling better or worse. They are negative where lower is better.
_CLASS_MARGINS = {"auroc_softmax": 0.005, "ece": -0.003, "accuracy": 0.003}
_OBJECT_MARGINS = {"auroc_confidence": 0.005, "ece": -0.01, "box_nll": -0.02, "map": 1e-3}
_UNCHANGED = ("accuracy", "rmse", "map")  # by calibration, so the plain model's own exact figures stand
_NATS, _AUSE, _SHARE = 0.02, 0.02, 0.01


def class_baseline(sample: PixelSample) -> Baseline:
    units, truth, logits, *own = sample.columns()
    jackknife, draws = Jackknife(units), Maps(torch.from_numpy(logits.T).float()[None, None].contiguous())
    temperature = ClassCalibration().fit_scale(draws, torch.from_numpy(truth)[None]).temperature

    def estimates(true: np.ndarray, confidence: np.ndarray, is_right: np.ndarray, *doubts: np.ndarray) -> Estimates:
        aurocs = (jackknife.auroc(units, each, is_right) for each in doubts)
        return {
            "nll": jackknife.mean(units, log_loss(torch.from_numpy(true)).numpy()),
            "ece": jackknife.calibration_error(units, confidence, is_right),
            "accuracy": jackknife.mean(units, is_right),
            "auroc_softmax": max(aurocs, key=lambda each: each.value),
        }

    def of_plain(temperature: float) -> Estimates:
        probs = softmax(logits / temperature, 1)
        top, true = probs.max(1), probs[np.arange(len(truth)), truth]
        # Its entropy needs no method either, so the better of the two stands for it.
        return estimates(true, top, logits.argmax(1) == truth, 1 - top, entr(probs).sum(1))

    calibrated = of_plain(temperature)
    margins = _CLASS_MARGINS | {"nll": -_SHARE * calibrated["nll"].value - 1e-4}
    fitted = {"temperature": temperature, "sampled": len(truth)}
    return _compared(jackknife, estimates(*own), calibrated, of_plain(1.0), margins, fitted)


def value_baseline(sample: PixelSample, shape: NoiseShape) -> Baseline:
    units, truth, plain_mean, plain_variance, mean, variance = sample.columns()
    is_known, jackknife = np.isfinite(truth), Jackknife(units)
    units = np.broadcast_to(units[:, None], truth.shape)[is_known]
    fits = [
        fit_variance(torch.from_numpy(errors[kept]), torch.from_numpy(spreads[kept]), True, shape)
        for errors, spreads, kept in zip(np.square(plain_mean - truth).T, plain_variance.T, is_known.T, strict=True)
    ]
    scale, noise = np.array(fits).T

    def estimates(mean: np.ndarray, variance: np.ndarray) -> Estimates:
        squared, spread = np.square(mean - truth)[is_known], np.where(variance > 0, variance, ZERO_VARIANCE)[is_known]
        inside = shape.central_mass(torch.from_numpy(np.sqrt(squared / spread))) <= 0.9
        return {
            "nll": jackknife.mean(units, shape.nll(*map(torch.from_numpy, (squared, spread))).numpy()),
            "rmse": jackknife.mean(units, squared, lambda value: math.sqrt(max(value, 0))),
            "ause_total": jackknife.ause(units, spread, squared),
            "coverage_90": jackknife.mean(units, inside.numpy()),
        }

    calibrated = estimates(plain_mean, plain_variance * scale + noise)
    margins = {"nll": -_NATS, "ause_total": -_AUSE, "rmse": -_SHARE * calibrated["rmse"].value}
    fitted = {"variance_scale": scale.tolist(), "noise_variance": noise.tolist(), "sampled": len(units)}
    return _compared(
        jackknife, estimates(mean, variance), calibrated, estimates(plain_mean, plain_variance), margins, fitted
    )


def object_baseline(ours: ObjectMetrics, plain: ObjectMetrics) -> Baseline:
    jackknife, confidence = Jackknife(ours.column("image_unit")), plain.column("confidence").astype(float)
    log_odds = torch.from_numpy(confidence).logit(1e-6)
    offset, slope = fit_scores(log_odds, torch.from_numpy(plain.column("is_right")))
    scale, noise = fit_variance(*plain.relative_errors(), True, GAUSSIAN)

    def estimates(metrics: ObjectMetrics, scores: np.ndarray, certainty: str, *box_fit: float) -> Estimates:
        units, is_right = metrics.column("unit"), metrics.column("is_right")
        squared, variance = metrics.relative_errors()
        variance = (variance * box_fit[0] + box_fit[1] if box_fit else variance).clamp(min=ZERO_VARIANCE)
        sides, inside = np.repeat(units[is_right], 4), GAUSSIAN.central_mass((squared / variance).sqrt()) <= 0.9
        return {
            "ece": jackknife.calibration_error(units, scores, is_right),
            "auroc_confidence": jackknife.auroc(units, 1 - metrics.column(certainty), is_right),
            "map": jackknife.average_precision(units, 1 - scores, is_right, metrics.column("object_unit")),
            "box_nll": jackknife.mean(sides, GAUSSIAN.nll(squared, variance).numpy()),
            "box_coverage_90": jackknife.mean(sides, inside.numpy()),
        }

    return _compared(
        jackknife,
        estimates(ours, ours.column("confidence"), "hybrid"),
        estimates(plain, expit(offset + slope * log_odds.numpy()), "confidence", scale, noise),
        estimates(plain, confidence, "confidence"),
        _OBJECT_MARGINS,
        {"temperature": 1 / slope, "score_offset": offset, "box_variance_scale": scale},
    )


def _compared(
    jackknife: Jackknife,
    ours: Estimates,
    calibrated: Estimates,
    plain: Estimates,
    margins: Mapping[str, float],
    fitted: Mapping[str, object],
) -> Baseline:
    gains = (
        {name: int(np.sign(least)) * ours[name].against(rival[name], abs(least)) for name, least in margins.items()}
        for rival in (calibrated, plain)
    )
    figures = {name: each.value for name, each in calibrated.items() if name not in _UNCHANGED}
    return Baseline(figures, fitted, len(jackknife.units), *gains)
