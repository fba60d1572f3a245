"""Measuring objects, beside the plain detector with calibrated scores and boxes."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from dubito.calibration.objects import fit_scores
from dubito.calibration.regression import fit_variance
from dubito.core.batches import Batch
from dubito.core.errors import needs
from dubito.core.noise_shapes import GAUSSIAN
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.metrics.classes import CONFIDENT
from dubito.metrics.jackknife import Estimates, Jackknife
from dubito.metrics.matching import LEAST_IOU
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.regression import ZERO_VARIANCE
from dubito.nn.model_list import ModelList
from dubito.report.charts import IDEAL, Chart, chart, plot_coverage, plot_reliability
from dubito.report.verdict import Baseline, Figures, Finding, Wording, than
from dubito.tasks.detectors import own_thresholds
from dubito.tasks.judges.base import ImageScores, Judge, Step
from dubito.tasks.judges.pixels import PixelSample
from dubito.tasks.views.base import View

_MARGINS = {"auroc_confidence": 0.005, "ece": -0.01, "box_nll": -0.02, "map": 1e-3}
_AP_MARGIN = 0.01


class ObjectJudge(Judge):
    wording = Wording(
        rival="the calibrated plain detector",
        origin="scores and box spread were",
        calibrated="a temperature and an offset on its scores, and one factor on the spread of its boxes",
        error="{:.0f} missed or wrong",
        confident_error="{:.0f} wrong while over 90% sure",
    )

    def check_installed(self) -> None:
        with needs("pycocotools", "Mean average precision"):
            import pycocotools  # noqa: F401

    def aligned(self, batch: Batch, prediction: ObjectPrediction) -> tuple[ObjectPrediction, list[Objects]]:
        """Each truth has a size of its own, so the prediction is resized only in ``update``."""
        return prediction, self.task.checked_targets(batch, prediction)

    def example(self, prediction: ObjectPrediction, index: int) -> ObjectPrediction:
        return prediction[index]

    def metrics(self, prediction: ObjectPrediction) -> ObjectMetrics:
        return ObjectMetrics()

    def update(self, metrics: ObjectMetrics, step: Step, is_plain: bool) -> ImageScores:
        """An image's errors are counts: the objects that are missed, and the detections that are wrong."""
        rows = []
        for index, (truth, unit) in enumerate(zip(step.targets, step.units, strict=True)):
            matches = metrics.update(step.prediction[index].resized(truth.size), truth, unit)
            right, wrong = (matches.found.confidence[each] for each in (matches.is_right, ~matches.is_right))
            errors = int((~truth.crowd).sum()) - int((right >= SURE).sum()) + int((wrong >= SURE).sum())
            rows.append([errors, int((wrong > CONFIDENT).sum()), np.nan, np.nan])
        return ImageScores(*np.array(rows).T)

    def settings(self, options: Mapping[str, object], model: nn.Module) -> dict[str, object]:
        unused = ("category_ids", *(() if options["outputs"] == "embeddings" else ("bandwidth",)))
        own = own_thresholds(model[0] if isinstance(model, ModelList) else model)
        return (
            {name: value for name, value in options.items() if name not in unused}
            | {f"the model's {name}": value for name, value in own.items()}
            | {"IoU from which a detection is right": LEAST_IOU, "score from which PDQ and the counts take it": SURE}
        )

    def baseline(self, ours: ObjectMetrics, plain: ObjectMetrics, pixels: PixelSample) -> Baseline:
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

        own = estimates(ours, ours.column("confidence"), "hybrid")
        calibrated = estimates(plain, (offset + slope * log_odds).sigmoid().numpy(), "confidence", scale, noise)
        fitted = {"temperature": 1 / slope, "score_offset": offset, "box_variance_scale": scale}
        return Baseline.of(jackknife, own, calibrated, estimates(plain, confidence, "confidence"), _MARGINS, fitted)

    def findings(self, ours: Figures, plain: Figures, baseline: Baseline) -> list[Finding]:
        theirs, rival = baseline.figures, self.wording.rival
        precision = baseline.gain("map", ours["map"] - plain["map"], _AP_MARGIN)
        calibration, boxes = (baseline.gain(name, theirs[name] - ours[name]) for name in ("ece", "box_nll"))
        hybrid, score = ours["auroc_hybrid"], plain["auroc_confidence"]
        separation = baseline.gain("auroc_confidence", hybrid - score)
        off = (
            f"The scores are off by {ours['ece']:.1%} on average, against {theirs['ece']:.1%} for {rival}, and "
            f"{plain['ece']:.1%} for the plain one."
        )
        tells = (
            f"The hybrid score tells right from wrong detections {than(separation)} the plain score "
            f"(AUROC {hybrid:.3f} against {score:.3f})."
        )
        fit = (
            f"A box's spread fits its error {than(boxes)} that of {rival} (NLL {ours['box_nll']:.3g} against "
            f"{theirs['box_nll']:.3g}), and its 90% intervals hold {ours['box_coverage_90']:.0%} of the true "
            "coordinates."
        )
        findings = [
            Finding(f"PDQ is {ours['pdq']:.1%}, against {plain['pdq']:.1%} for the plain detector."),
            Finding(f"mAP is {ours['map']:.1%}, against {plain['map']:.1%}.", "mAP", precision, precision),
            Finding(off, "calibration", calibration, baseline.plain_gains["ece"]),
            Finding(tells, "finding wrong detections", separation, separation),
            Finding(fit, "the spread of boxes", boxes, baseline.plain_gains["box_nll"]),
        ]
        return [each for each in findings if "nan" not in each.text]

    def charts(self, ours: ObjectMetrics, plain: ObjectMetrics, view: View) -> list[Chart]:
        charts: list[Chart] = []
        bins = ours.reliability()[1:], plain.reliability()[1:]
        plot_reliability(charts, "the scores are too high", "score", "share that is right", *bins)
        spread, error = ours.column("spread"), ours.column("error")
        if spread.any():
            plot_coverage(charts, "Box intervals", "the intervals of the boxes", ours.boxes.calibration())
            tenths = np.array_split(spread.argsort(), min(10, len(spread)))
            points = np.array([(spread[each].mean(), np.square(error[each]).mean() ** 0.5) for each in tenths])
            caption = "Tenths of the coordinates, by their spread."
            with chart(charts, "Box spread", caption, "std, pixels", "RMS error, pixels") as axes:
                axes.plot(*points.T, "o-")
                axes.axline((0, 0), slope=1, **IDEAL)
        return charts
