"""Measuring classes, beside the plain model with a temperature."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.classes import ClassCalibration
from dubito.core.labels import known
from dubito.core.maps import Maps, nearest
from dubito.core.prediction import ClassPrediction
from dubito.metrics import ClassMetrics
from dubito.metrics.grading import log_loss
from dubito.metrics.jackknife import Estimates, Jackknife
from dubito.metrics.tally import image_sums, ratio
from dubito.report.charts import PLAIN, Chart, chart, plot_reliability, plot_sparsification
from dubito.report.verdict import WELL_CALIBRATED, Baseline, Figures, Finding, Wording, lead_score, than
from dubito.tasks.judges.base import ImageScores, Judge, Step
from dubito.tasks.judges.pixels import Pick, PixelSample
from dubito.tasks.views.base import View

_HIGH_TEMPERATURE = 32.0  # under it, the probabilities of a far too sure model no longer round to 0
_LEAST_LOG = -87.0  # of a normal float32
_NAMED_CLASSES = 25


class ClassJudge(Judge):
    against_draws: ClassVar = {"nll": "NLL", "accuracy": "Accuracy"}
    wording = Wording(
        rival="the plain model with a temperature",
        origin="temperature was",
        fitted=" It is {temperature:.3g}.",
        calibrated="one temperature, and with the better of its top probability and its entropy as its doubt",
        error="{:.0%} wrong",
        confident_error="{:.0%} wrong while over 90% sure",
        conformal="the conformal sets",
        plain_doubt=", and its doubt is 1 minus the top softmax probability",
    )

    def as_classes(self, prediction: Any) -> ClassPrediction:
        """With one class for each target. An image may become several rows, as with a sigmoid for each class."""
        return prediction

    def metrics(self, prediction: Any) -> ClassMetrics:
        return ClassMetrics(self.as_classes(prediction).shape[1])

    def update(self, metrics: ClassMetrics, step: Step, is_plain: bool) -> ImageScores:
        found = self.as_classes(step.prediction)
        targets = step.targets.reshape(found.labels.shape)
        scores = {"softmax": found.variation_ratio} if is_plain else found.scores()
        sums = metrics.update(found.probs, targets, scores, found.labels, found.confidence)
        covered = sums.valid * np.nan if found.set_limit is None else image_sums(found.covers(targets) & known(targets))
        parts = np.stack([sums.valid, sums.wrong, sums.confidently_wrong, sums.uncertainty, covered])
        valid, *totals = parts.reshape(len(parts), len(step.targets), -1).sum(2)
        return ImageScores(*ratio(totals, valid))

    def uncertainties(self, prediction: Any) -> dict[str, Tensor]:
        found, shape = self.as_classes(prediction), prediction.total.shape
        more = {"variation_ratio": found.variation_ratio, "variance": found.variance}
        return {name: values.reshape(shape) for name, values in (found.scores() | more).items()}

    def sample(self, pixels: PixelSample, ours: Step, plain: Step, rerun: Callable[[Any], Any]) -> None:
        """The sample is taken at the working size, where a temperature acts."""
        theirs = self.as_classes(plain.unresized)
        own = self.as_classes(ours.unresized.resized(theirs.map_size))
        targets = nearest(ours.targets, theirs.map_size).reshape(theirs.labels.shape)

        def read(pick: Pick) -> list[Tensor]:
            truth, lead = (pick(each[:, None])[:, 0] for each in (targets, next(iter(own.scores().values()))))
            probs, logits = pick(own.probs), pick(theirs.probs).log()
            if (logits < _LEAST_LOG).float().mean() > 0.01:
                flatter = self.as_classes(rerun(replace(self.task.calibration(), temperature=_HIGH_TEMPERATURE)))  # type: ignore[call-arg]
                logits = pick(flatter.probs).log().clamp(min=_LEAST_LOG) * _HIGH_TEMPERATURE
            of_truth, is_right = probs.gather(1, truth[:, None])[:, 0], probs.argmax(1) == truth
            return [truth, logits.nan_to_num(neginf=_LEAST_LOG), of_truth, probs.amax(1), is_right, lead]

        pixels.add(known(targets), ours.units, ours.number, read)

    def baseline(self, ours: ClassMetrics, plain: ClassMetrics, pixels: PixelSample) -> Baseline:
        from scipy.special import entr, softmax  # slow to import

        units, truth, logits, *own = pixels.columns()
        jackknife, draws = Jackknife(units), Maps(torch.from_numpy(logits.T).float()[None, None].contiguous())
        temperature = ClassCalibration().fit_scale(draws, torch.from_numpy(truth)[None]).temperature

        def estimates(true: np.ndarray, confidence: np.ndarray, is_right: np.ndarray, *scores: np.ndarray) -> Estimates:
            aurocs = (jackknife.auroc(units, each, is_right) for each in scores)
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
        margins = {
            "auroc_softmax": 0.005,
            "ece": -0.003,
            "accuracy": 0.003,
            "nll": -0.01 * calibrated["nll"].value - 1e-4,
        }
        fitted = {"temperature": temperature, "sampled": len(truth)}
        return Baseline.of(jackknife, estimates(*own), calibrated, of_plain(1.0), margins, fitted)

    def findings(self, ours: Figures, plain: Figures, baseline: Baseline) -> list[Finding]:
        theirs, rival, score = baseline.figures, self.wording.rival, lead_score(ours)
        auroc, softmax = ours[f"auroc_{score}"], theirs["auroc_softmax"]
        finding = baseline.gain("auroc_softmax", auroc - softmax)
        name = "Risk" if score == "risk" else "Total uncertainty"
        finds = (
            f"{name} finds errors {than(finding)} {rival} "
            f"(AUROC {auroc:.3f} against {softmax:.3f}, and {plain['auroc_softmax']:.3f} without one)."
        )
        if math.isnan(auroc - softmax):
            finds = "Finding errors cannot be judged without both right and wrong answers."
        advice = " That is too far to take at face value: calibrate on data like this."
        off = (
            f"Confidence is off by {ours['ece']:.1%} on average, against {theirs['ece']:.1%} for {rival}, and "
            f"{plain['ece']:.1%} without one.{advice if ours['ece'] > WELL_CALIBRATED else ''}"
        )
        calibration, likelihood = (baseline.gain(name, theirs[name] - ours[name]) for name in ("ece", "nll"))
        fit = (
            f"Its probabilities fit the truth {than(likelihood)} those of {rival} "
            f"(NLL {ours['nll']:.3f} against {theirs['nll']:.3f}, and {plain['nll']:.3f} without one)."
        )
        accuracy = baseline.gain("accuracy", ours["accuracy"] - plain["accuracy"])
        right = f"Accuracy is {ours['accuracy']:.1%}, against {plain['accuracy']:.1%} for the plain model."
        return [
            Finding(finds, "finding errors", finding, baseline.plain_gains["auroc_softmax"]),
            Finding(off, "calibration", calibration, baseline.plain_gains["ece"]),
            Finding(fit, "likelihood", likelihood, baseline.plain_gains["nll"]),
            Finding(right, "accuracy", accuracy, accuracy),
        ]

    def charts(self, ours: ClassMetrics, plain: ClassMetrics, view: View) -> list[Chart]:
        charts: list[Chart] = []
        bins = [(each.confidence, each.accuracy) for each in (ours.reliability(), plain.reliability())]
        plot_reliability(charts, "the model is too sure", "confidence", "accuracy", *bins)
        caption = "Flag the least sure first: how many errors are caught, and how many flags are right."
        with chart(charts, "Precision and recall of errors", caption, "recall", "precision") as axes:
            lines = [(ours.precision_recall(name), {"label": name}) for name in ours.score_names]
            for curve, style in [*lines, (plain.precision_recall("softmax"), PLAIN)]:
                axes.plot(curve.recall, curve.precision, **style)
        caption = "Keep only the surest, and the rest improves this much."
        with chart(charts, "Quality against the share kept", caption, "share kept", "") as axes:
            quality, baseline = ours.quality(), plain.quality()
            axes.plot(quality.kept, quality.accuracy, label="accuracy")
            axes.plot(quality.kept, quality.miou, label="mIoU")
            axes.plot(baseline.kept, baseline.accuracy, **PLAIN)
            axes.plot(baseline.kept, baseline.miou, color=PLAIN["color"], linestyle="--")
            axes.set_xlim(0.5, 1)
        self.plot_each_class(charts, ours, view)
        plot_sparsification(charts, ours, plain)
        return charts

    def plot_each_class(self, charts: list[Chart], ours: ClassMetrics, view: View) -> None:
        table, doubt = ours.class_table(), f"mean {ours.score_names[0]}"
        present = np.flatnonzero(table.frequency > 0).tolist()
        colours = np.array([view.colour(label) for label in present]) / 255
        for name, values, caption in (
            ("accuracy", table.accuracy, "The classes that it gets wrong should be those that it doubts."),
            ("frequency", table.frequency, "Rare classes that it doubts are the ones to label more of."),
        ):
            with chart(charts, f"Each class: uncertainty against {name}", caption, name, doubt) as axes:
                axes.scatter(values[present], table.uncertainty[present], c=colours)
                axes.set_xscale("log" if name == "frequency" else "linear")
                axes.margins(0.12)
                for number, label in enumerate(present) if len(present) <= _NAMED_CLASSES else ():
                    text, place = view.name(label)[:20], (values[label], table.uncertainty[label])
                    offset = 4, (4, -9)[number % 2]
                    axes.annotate(text, place, offset, textcoords="offset points", fontsize=8, parse_math=False)
