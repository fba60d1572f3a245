"""What the metrics mean, in plain words, and the table beside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

Metrics = Mapping[str, float]

_AP_MARGIN, _WELL_CALIBRATED = 0.01, 0.03
_SHORTFALL, _LEAST_SHORTFALL = 0.3, 0.01  # of the share that may be missed: 87% passes for 90%
_FEW_UNITS = 30
_ON_TRAINING_IMAGES = "Uncertainty cannot be judged here: these are the images that fit learned from."
_RIVALS = {
    "classes": "the plain model with a temperature",
    "values": "the plain model with a fitted variance",
    "objects": "the calibrated plain detector",
}

_ROWS = {
    "map": ("mAP", ".2%"),
    "map_50": ("AP at an IoU of 0.5", ".2%"),
    "pdq": ("PDQ", ".2%"),
    "pdq_spatial": ("Spatial quality of the matches", ".2%"),
    "pdq_label": ("Label quality of the matches", ".2%"),
    "true_positives": ("Right detections at 50% or more", ",.0f"),
    "false_positives": ("Wrong detections at 50% or more", ",.0f"),
    "box_coverage_90": ("Box coordinates inside the 90% interval", ".1%"),
    "box_nll": ("NLL of box coordinates", ".3g"),
    "box_error_by_spread": ("Box error against spread: rank correlation", ".3f"),
    "box_error_by_size": ("Box error against size: rank correlation", ".3f"),
    "accuracy": ("Accuracy", ".2%"),
    "class_accuracy": ("Class average", ".2%"),
    "miou": ("mIoU", ".2%"),
    "rmse": ("RMSE", ".4g"),
    "rel": ("Relative error", ".2%"),
    "delta1": ("Within a factor of 1.25", ".2%"),
    "nll": ("NLL", ".4g"),
    "brier": ("Brier score", ".4f"),
    "ece": ("Calibration error (ECE)", ".2%"),
    "auce": ("Calibration error (AUCE)", ".3f"),
    "coverage_90": ("Inside the 90% interval", ".1%"),
    "auroc_": ("Finding errors: AUROC", ".3f"),
    "aupr_": ("Finding errors: AUPR", ".3f"),
    "ause_": ("Ordering errors: AUSE", ".3f"),
    "acc_90": ("Accuracy where over 90% sure", ".2%"),
    "iou_90": ("mIoU where over 90% sure", ".2%"),
    "freq_90": ("Share that is over 90% sure", ".1%"),
    "unc_90": ("Errors that are under 90% sure", ".1%"),
    "pavpu": ("PAvPU", ".3f"),
    "kendall_tau": ("Ordering images: Kendall tau", ".3f"),
    "ranking_iou_30": ("Finding the worst 30% of images: IoU", ".3f"),
    "flicker": ("Flicker from frame to frame", ".3g"),
    "conformal_coverage": ("Conformal coverage", ".1%"),
    "unfamiliar": ("Images flagged as unfamiliar", ".1%"),
}


@dataclass(frozen=True)
class Baseline:
    """The plain model with the simplest calibration.

    Attributes:
        fitted: The numbers of that calibration, and how many targets were ``sampled`` for it.
        units: The independent images, or stretches of clips, that it was judged on.
        gains: For each figure, 1 if ours is better by more than a margin and than chance, -1 if it is so much worse,
            and else 0. ``plain_gains`` are the same against the plain model as it is.
    """

    figures: dict[str, float]
    fitted: Mapping[str, object]
    units: int
    gains: Mapping[str, int]
    plain_gains: Mapping[str, int]

    def gain(self, name: str, shown: float, least: float = 0) -> int:
        """Gains are found on a sample, and count only where the ``shown`` one agrees."""
        return self.gains[name] if self.gains[name] * shown > least else 0


@dataclass(frozen=True)
class Conditions:
    """The ``coverage`` that was promised, and whether many of the judged images were learned from."""

    coverage: float | None
    were_trained_on: bool
    taught_the_risk: bool


@dataclass(frozen=True)
class _Finding:
    """``gain`` is over the calibrated plain model, and ``plain_gain`` over the plain model as it is."""

    text: str
    subject: str = ""
    gain: int = 0
    plain_gain: int = 0


def kind_of(metrics: Metrics) -> str:
    return "values" if "rmse" in metrics else "objects" if "pdq" in metrics else "classes"


def verdict(ours: Metrics, plain: Metrics, baseline: Baseline, conditions: Conditions) -> list[str]:
    """The headline, then its reasons."""
    judges = {"values": _regression_findings, "objects": _object_findings, "classes": _class_findings}
    kind, coverage = kind_of(ours), conditions.coverage
    findings = judges[kind](ours, plain, baseline)
    if conditions.taught_the_risk:
        caution = " That counts for nothing, since the risk was learned on these images; judge on others."
        findings[0] = _Finding(findings[0].text + caution)
    conformal = "the conformal sets" if kind == "classes" else "the conformal intervals"
    promises = [
        (conformal, ours.get("conformal_coverage", math.nan), coverage or math.nan),
        ("the intervals", ours.get("coverage_90", ours.get("box_coverage_90", math.nan)), 0.9),
    ]
    broken = [
        f"{name} hold {held:.0%} of the truth, where they should hold {level:.0%}"
        for name, held, level in promises
        if level - held > max(_SHORTFALL * (1 - level), _LEAST_SHORTFALL)
    ]
    headline = _ON_TRAINING_IMAGES if conditions.were_trained_on else _headline(findings, _RIVALS[kind], broken)
    lines = [headline, *(each.text for each in findings)]
    if coverage and "conformal_coverage" in ours:
        lines.append(f"{conformal.capitalize()} hold {ours['conformal_coverage']:.1%}, for a stated {coverage:.0%}.")
    lines.append(_origin(kind, baseline))
    if "unfamiliar" in ours:
        lines.append(f"{ours['unfamiliar']:.0%} of the images are flagged as unlike the training images.")
    if baseline.units < _FEW_UNITS:
        lines.append(f"Independent images or stretches of video: only {baseline.units}, so a small gain cannot show.")
    return lines


def table_rows(ours: Metrics, plain: Metrics, calibrated: Metrics) -> list[tuple[str, ...]]:
    """A title, our figure, the plain model's, and the calibrated plain model's."""
    rows = []
    for key, (title, style) in _ROWS.items():
        for name in [name for name in ours if name == key or (key.endswith("_") and name.startswith(key))]:
            score = name.removeprefix(key)
            if key == "auroc_" or score in ("", _lead(ours)):
                theirs = [each.get(key + "softmax", each.get(name, math.nan)) for each in (plain, calibrated)]
                if not _has_variance(plain) and key in ("nll", "auce", "coverage_90", "ause_"):
                    theirs[0] = math.nan
                cells = (_cell(value, style) for value in (ours[name], *theirs))
                rows.append((f"{title}, by {score}" if score else title, *cells))
    return rows


def _headline(findings: Sequence[_Finding], rival: str, broken: Sequence[str]) -> str:
    # A calibration that was fitted on the judged images is no fair measure of harm, so that is against the plain model.
    helped = _listed([each.subject for each in findings if each.gain > 0 and each.plain_gain > 0])
    harmed = _listed([each.subject for each in findings if each.plain_gain < 0])
    if broken:
        return f"Uncertainty {'cannot be relied on' if helped else 'did not help'} here: {broken[0]}."
    if helped:
        return f"Uncertainty helped with {helped}, beyond {rival}" + (f", but harmed {harmed}." if harmed else ".")
    if harmed:
        return "Uncertainty did not help here: the plain model did better."
    if any(each.plain_gain > 0 for each in findings):
        return f"Uncertainty did not help here: {rival} does as well."
    return "Uncertainty did not help here."


def _origin(kind: str, baseline: Baseline) -> str:
    numbers = {"classes": "temperature was", "values": "variance was", "objects": "scores and box spread were"}[kind]
    value = f" It is {baseline.fitted['temperature']:.3g}." if kind == "classes" else ""
    return f"The plain model's {numbers} fitted on the judged images themselves, which favours it.{value}"


def _class_findings(ours: Metrics, plain: Metrics, baseline: Baseline) -> list[_Finding]:
    theirs, rival, score = baseline.figures, _RIVALS["classes"], _lead(ours)
    auroc, softmax = ours[f"auroc_{score}"], theirs["auroc_softmax"]
    finding = baseline.gain("auroc_softmax", auroc - softmax)
    name = "Risk" if score == "risk" else "Total uncertainty"
    finds = (
        f"{name} finds errors {_than(finding)} {rival} "
        f"(AUROC {auroc:.3f} against {softmax:.3f}, and {plain['auroc_softmax']:.3f} without one)."
    )
    if math.isnan(auroc - softmax):
        finds = "Finding errors cannot be judged without both right and wrong answers."
    advice = " That is too far to take at face value: calibrate on data like this."
    off = (
        f"Confidence is off by {ours['ece']:.1%} on average, against {theirs['ece']:.1%} for {rival}, and "
        f"{plain['ece']:.1%} without one.{advice if ours['ece'] > _WELL_CALIBRATED else ''}"
    )
    likelihood = baseline.gain("nll", theirs["nll"] - ours["nll"])
    fit = (
        f"Its probabilities fit the truth {_than(likelihood)} those of {rival} "
        f"(NLL {ours['nll']:.3f} against {theirs['nll']:.3f}, and {plain['nll']:.3f} without one)."
    )
    accuracy = baseline.gain("accuracy", ours["accuracy"] - plain["accuracy"])
    right = f"Accuracy is {ours['accuracy']:.1%}, against {plain['accuracy']:.1%} for the plain model."
    return [
        _Finding(finds, "finding errors", finding, baseline.plain_gains["auroc_softmax"]),
        _Finding(off, "calibration", baseline.gain("ece", theirs["ece"] - ours["ece"]), baseline.plain_gains["ece"]),
        _Finding(fit, "likelihood", likelihood, baseline.plain_gains["nll"]),
        _Finding(right, "accuracy", accuracy, accuracy),
    ]


def _regression_findings(ours: Metrics, plain: Metrics, baseline: Baseline) -> list[_Finding]:
    theirs, rival = baseline.figures, _RIVALS["values"]
    ordering, likelihood = (baseline.gain(name, theirs[name] - ours[name]) for name in ("ause_total", "nll"))
    orders = (
        f"The variance orders errors {_than(ordering)} {rival} "
        f"(AUSE {ours['ause_total']:.3f} against {theirs['ause_total']:.3f})."
    )
    fit = f"It fits the truth {_than(likelihood)} {rival} (NLL {ours['nll']:.4g} against {theirs['nll']:.4g})."
    advice = " The variance cannot be taken at face value: calibrate on data like this."
    held = f"The 90% intervals hold {ours['coverage_90']:.1%} of the targets."
    error = baseline.gain("rmse", plain["rmse"] - ours["rmse"])
    own = baseline.plain_gains if _has_variance(plain) else {"ause_total": ordering, "nll": max(likelihood, 0)}
    return [
        _Finding(orders, "ordering errors", ordering, own["ause_total"]),
        _Finding(fit, "likelihood", likelihood, own["nll"]),
        _Finding(held + (advice if ours["auce"] > 2 * _WELL_CALIBRATED else "")),
        _Finding(f"RMSE is {ours['rmse']:.4g}, against {plain['rmse']:.4g} for the plain model.", "RMSE", error, error),
    ]


def _object_findings(ours: Metrics, plain: Metrics, baseline: Baseline) -> list[_Finding]:
    theirs, rival = baseline.figures, _RIVALS["objects"]
    precision = baseline.gain("map", ours["map"] - plain["map"], _AP_MARGIN)
    calibration, boxes = (baseline.gain(name, theirs[name] - ours[name]) for name in ("ece", "box_nll"))
    hybrid, score = ours["auroc_hybrid"], plain["auroc_confidence"]
    separation = baseline.gain("auroc_confidence", hybrid - score)
    off = (
        f"The scores are off by {ours['ece']:.1%} on average, against {theirs['ece']:.1%} for {rival}, and "
        f"{plain['ece']:.1%} for the plain one."
    )
    tells = (
        f"The hybrid score tells right from wrong detections {_than(separation)} the plain score "
        f"(AUROC {hybrid:.3f} against {score:.3f})."
    )
    fit = (
        f"A box's spread fits its error {_than(boxes)} that of {rival} (NLL {ours['box_nll']:.3g} against "
        f"{theirs['box_nll']:.3g}), and its 90% intervals hold {ours['box_coverage_90']:.0%} of the true coordinates."
    )
    findings = [
        _Finding(f"PDQ is {ours['pdq']:.1%}, against {plain['pdq']:.1%} for the plain detector."),
        _Finding(f"mAP is {ours['map']:.1%}, against {plain['map']:.1%}.", "mAP", precision, precision),
        _Finding(off, "calibration", calibration, baseline.plain_gains["ece"]),
        _Finding(tells, "finding wrong detections", separation, separation),
        _Finding(fit, "the spread of boxes", boxes, baseline.plain_gains["box_nll"]),
    ]
    return [each for each in findings if "nan" not in each.text]


def _has_variance(metrics: Metrics) -> bool:
    """A plain regression model without a variance head has intervals of no width."""
    return metrics.get("coverage_95", 1) > metrics.get("coverage_50", 0)


def _lead(metrics: Metrics) -> str:
    """Fixed beforehand: choosing the best score on the data being judged would flatter it."""
    return "risk" if "ause_risk" in metrics else "total"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _than(gain: int) -> str:
    return {1: "better than", 0: "no better than", -1: "worse than"}[gain]


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)
