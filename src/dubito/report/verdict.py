"""What the metrics mean, in plain words, and the table beside them."""

import math
from collections.abc import Mapping

Metrics = Mapping[str, float]

# The least differences that are worth calling better or worse.
_AUROC_MARGIN, _RATE_MARGIN, _NLL_SHARE, _AUSE_MARGIN = 0.005, 0.003, 0.01, 0.02
_AP_MARGIN, _WELL_CALIBRATED = 0.01, 0.03
_FEW_IMAGES = 30

_ROWS = {
    "map": ("mAP", ".2%"),
    "map_50": ("AP at an IoU of 0.5", ".2%"),
    "pdq": ("PDQ", ".2%"),
    "pdq_spatial": ("Spatial quality of the matches", ".2%"),
    "pdq_label": ("Label quality of the matches", ".2%"),
    "true_positives": ("Right detections at 50% or more", ",.0f"),
    "false_positives": ("Wrong detections at 50% or more", ",.0f"),
    "box_coverage_90": ("Box coordinates inside the 90% interval", ".1%"),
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


def kind_of(metrics: Metrics) -> str:
    return "values" if "rmse" in metrics else "objects" if "pdq" in metrics else "classes"


def verdict(ours: Metrics, plain: Metrics) -> list[str]:
    """The headline, then its reasons."""
    judges = {"values": _regression_findings, "objects": _object_findings, "classes": _class_findings}
    findings = judges[kind_of(ours)](ours, plain)
    gains = {gain for gain, _ in findings}
    if 1 not in gains:
        headline = "Uncertainty did not help here" + (": the plain model did better." if -1 in gains else ".")
    else:
        headline = "Uncertainty helped in some ways and did harm in others." if -1 in gains else "Uncertainty helped."
    lines = [headline, *(text for _, text in findings)]
    if "unfamiliar" in ours:
        lines.append(f"{ours['unfamiliar']:.0%} of the images are flagged as unlike the training images.")
    if ours["images"] < _FEW_IMAGES:
        lines.append(f"With only {ours['images']:.0f} images, small differences may be chance.")
    return lines


def table_rows(ours: Metrics, plain: Metrics) -> list[tuple[str, str, str]]:
    """A title, our figure and the plain model's."""
    rows = []
    for key, (title, style) in _ROWS.items():
        for name in [name for name in ours if name == key or (key.endswith("_") and name.startswith(key))]:
            score = name.removeprefix(key)
            if key == "auroc_" or score in ("", _lead(ours)):
                baseline = plain.get(key + "softmax", plain.get(name, math.nan))
                if not _has_variance(plain) and key in ("nll", "auce", "coverage_90", "ause_"):
                    baseline = math.nan
                rows.append(
                    (f"{title}, by {score}" if score else title, _cell(ours[name], style), _cell(baseline, style))
                )
    return rows


def _class_findings(ours: Metrics, plain: Metrics) -> list[tuple[int, str]]:
    score, auroc, softmax = _lead(ours), ours[f"auroc_{_lead(ours)}"], plain["auroc_softmax"]
    finding = _gain(auroc - softmax, _AUROC_MARGIN)
    name = "Risk" if score == "risk" else "Total uncertainty"
    finds = f"{name} finds errors {_than(finding)} the plain softmax (AUROC {auroc:.3f} against {softmax:.3f})."
    if math.isnan(auroc - softmax):
        finds = "Finding errors cannot be judged without both right and wrong answers."
    calibration = _gain(plain["ece"] - ours["ece"], _RATE_MARGIN)
    advice = (
        ""
        if ours["ece"] <= _WELL_CALIBRATED
        else " That is too far to take at face value: calibrate on data like this."
    )
    likelihood = _gain(plain["nll"] - ours["nll"], _NLL_SHARE * plain["nll"] + 1e-4)
    accuracy = _gain(ours["accuracy"] - plain["accuracy"], _RATE_MARGIN)
    return [
        (finding, finds),
        (
            calibration,
            f"Confidence is off by {ours['ece']:.1%} on average, "
            f"against {plain['ece']:.1%} for the plain model.{advice}",
        ),
        (
            likelihood,
            f"Its probabilities fit the truth {_than(likelihood)} the plain model's "
            f"(NLL {ours['nll']:.3f} against {plain['nll']:.3f}).",
        ),
        (accuracy, f"Accuracy is {ours['accuracy']:.1%}, against {plain['accuracy']:.1%} for the plain model."),
    ]


def _regression_findings(ours: Metrics, plain: Metrics) -> list[tuple[int, str]]:
    ordering = _gain(plain["ause_total"] - ours["ause_total"], _AUSE_MARGIN)
    rival = "the plain model's own" if _has_variance(plain) else "chance"
    honest = ours["auce"] <= 2 * _WELL_CALIBRATED
    coverage = _gain(plain["auce"] - ours["auce"], _AUSE_MARGIN) if _has_variance(plain) else int(honest)
    advice = "" if honest else " The variance cannot be taken at face value: calibrate on data like this."
    error = _gain(plain["rmse"] - ours["rmse"], _NLL_SHARE * plain["rmse"])
    return [
        (
            ordering,
            f"The variance orders errors {_than(ordering)} {rival} "
            f"(AUSE {ours['ause_total']:.3f} against {plain['ause_total']:.3f}).",
        ),
        (coverage, f"The 90% intervals hold {ours['coverage_90']:.1%} of the targets.{advice}"),
        (error, f"RMSE is {ours['rmse']:.4g}, against {plain['rmse']:.4g} for the plain model."),
    ]


def _object_findings(ours: Metrics, plain: Metrics) -> list[tuple[int, str]]:
    quality, precision = (_gain(ours[key] - plain[key], _AP_MARGIN) for key in ("pdq", "map"))
    hybrid, score = ours["auroc_hybrid"], plain["auroc_confidence"]
    spread, size = ours["box_error_by_spread"], ours["box_error_by_size"]
    separation, tracking = _gain(hybrid - score, _AUROC_MARGIN), _gain(spread - size, _AUSE_MARGIN)
    findings = [
        (quality, f"PDQ is {ours['pdq']:.1%}, against {plain['pdq']:.1%} for the plain detector."),
        (precision, f"mAP is {ours['map']:.1%}, against {plain['map']:.1%}."),
        (
            _gain(plain["ece"] - ours["ece"], _AP_MARGIN),
            f"The scores are off by {ours['ece']:.1%} on average, against {plain['ece']:.1%}.",
        ),
        (
            separation,
            f"The hybrid score tells right from wrong detections {_than(separation)} the plain score "
            f"(AUROC {hybrid:.3f} against {score:.3f}).",
        ),
        (
            max(tracking, 0),
            f"A box's spread follows its error {_than(tracking)} its size does (rank correlation {spread:.2f} against "
            f"{size:.2f}), and its 90% intervals hold {ours['box_coverage_90']:.0%} of the true coordinates.",
        ),
    ]
    return [(gain, text) for gain, text in findings if "nan" not in text]


def _has_variance(metrics: Metrics) -> bool:
    """A plain regression model without a variance head has intervals of no width."""
    return metrics.get("coverage_95", 1) > metrics.get("coverage_50", 0)


def _lead(metrics: Metrics) -> str:
    """Fixed beforehand: choosing the best score on the data being judged would flatter it."""
    return "risk" if "ause_risk" in metrics else "total"


def _gain(difference: float, margin: float) -> int:
    return (difference > margin) - (difference < -margin)


def _than(gain: int) -> str:
    return {1: "better than", 0: "no better than", -1: "worse than"}[gain]


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)
