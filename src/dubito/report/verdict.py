"""What the metrics mean, in plain words, and the table beside them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dubito.metrics.jackknife import Estimates, Jackknife
from dubito.metrics.tally import Floats

Figures = Mapping[str, float]

WELL_CALIBRATED = 0.03
NO_WEIGHT = "The observer did not help to find this model's errors, so it has no weight in the risk, only in novelty."
_UNCHANGED = ("accuracy", "rmse", "map")  # by calibration, so the plain model's own exact figures stand
_SHORTFALL, _LEAST_SHORTFALL = 0.3, 0.01  # of the share that may be missed: 87% passes for 90%
_FEW_UNITS = 30
_ON_TRAINING_IMAGES = "Uncertainty cannot be judged here: these are the images that fit learned from."

_TITLES = {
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


@dataclass(frozen=True, kw_only=True)
class Wording:
    """The phrases of a report that differ between tasks.

    Attributes:
        rival: The name of the calibrated plain model. ``calibrated`` says what it has, and ``origin`` what was fitted.
        error: It and ``confident_error`` are formats for an image's figures, and ``fitted`` one for the baseline's.
        titles: The title and the format of each figure that only this task has.
    """

    rival: str
    calibrated: str
    origin: str
    error: str
    confident_error: str
    fitted: str = ""
    plain_doubt: str = ""
    conformal: str = "the conformal intervals"
    titles: dict[str, tuple[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class Baseline:
    """The plain model with the simplest calibration, which any method of uncertainty has to beat.

    That calibration is fitted on the images being judged. With one or two numbers it can overfit them only a little,
    and what it does gain by that counts against the method.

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

    @classmethod
    def of(
        cls,
        jackknife: Jackknife,
        ours: Estimates,
        calibrated: Estimates,
        plain: Estimates,
        margins: Figures,
        fitted: Mapping[str, object],
    ) -> "Baseline":
        """``margins`` are the least differences that count. They are negative where lower is better."""
        gains = (
            {name: ((by > 0) - (by < 0)) * ours[name].against(rival[name], abs(by)) for name, by in margins.items()}
            for rival in (calibrated, plain)
        )
        figures = {name: each.value for name, each in calibrated.items() if name not in _UNCHANGED}
        return cls(figures, fitted, len(jackknife.units), *gains)

    def gain(self, name: str, shown: float, least: float = 0) -> int:
        """Gains are found on a sample, and count only where the ``shown`` one agrees."""
        return self.gains[name] if self.gains[name] * shown > least else 0


@dataclass(frozen=True)
class Finding:
    """``gain`` is over the calibrated plain model, and ``plain_gain`` over the plain model as it is."""

    text: str
    subject: str = ""
    gain: int = 0
    plain_gain: int = 0


def verdict(
    findings: list[Finding], ours: Figures, baseline: Baseline, wording: Wording, coverage: float | None, seen: Floats
) -> list[str]:
    """The headline, then its reasons.

    Args:
        coverage: What calibration promised.
        seen: The shares of the judged images that were given to ``fit``, and to ``calibrate``.
    """
    (trained_on, calibrated_on), conformal = seen, wording.conformal
    if calibrated_on > 0.25 and lead_score(ours) == "risk":
        caution = " That counts for nothing, since the risk was learned on these images; judge on others."
        findings[0] = Finding(findings[0].text + caution)
    promises = [
        (conformal, ours.get("conformal_coverage", math.nan), coverage or math.nan),
        ("the intervals", ours.get("coverage_90", ours.get("box_coverage_90", math.nan)), 0.9),
    ]
    broken = [
        f"{name} hold {held:.0%} of the truth, where they should hold {level:.0%}"
        for name, held, level in promises
        if level - held > max(_SHORTFALL * (1 - level), _LEAST_SHORTFALL)
    ]
    headline = _ON_TRAINING_IMAGES if trained_on > 0.5 else _headline(findings, wording.rival, broken)
    lines = [headline, *(each.text for each in findings)]
    if coverage and "conformal_coverage" in ours:
        lines.append(f"{conformal.capitalize()} hold {ours['conformal_coverage']:.1%}, for a stated {coverage:.0%}.")
    origin = f"The plain model's {wording.origin} fitted on the judged images themselves, which favours it."
    lines.append(origin + wording.fitted.format(**baseline.fitted))
    if "unfamiliar" in ours:
        lines.append(f"{ours['unfamiliar']:.0%} of the images are flagged as unlike the training images.")
    if baseline.units < _FEW_UNITS:
        lines.append(f"Independent images or stretches of video: only {baseline.units}, so a small gain cannot show.")
    return lines


def table_rows(ours: Figures, plain: Figures, calibrated: Figures, wording: Wording) -> list[tuple[str, ...]]:
    """A title, our figure, the plain model's, and the calibrated plain model's."""
    rows = []
    for key, (title, style) in (wording.titles | _TITLES).items():
        for name in [name for name in ours if name == key or (key.endswith("_") and name.startswith(key))]:
            score = name.removeprefix(key)
            if key == "auroc_" or score in ("", lead_score(ours)):
                theirs = [each.get(key + "softmax", each.get(name, math.nan)) for each in (plain, calibrated)]
                if not has_variance(plain) and key in ("nll", "auce", "coverage_90", "ause_"):
                    theirs[0] = math.nan
                cells = (_cell(value, style) for value in (ours[name], *theirs))
                rows.append((f"{title}, by {score}" if score else title, *cells))
    return rows


def _headline(findings: Sequence[Finding], rival: str, broken: Sequence[str]) -> str:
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


def has_variance(metrics: Figures) -> bool:
    """A plain regression model without a variance head has intervals of no width."""
    return metrics.get("coverage_95", 1) > metrics.get("coverage_50", 0)


def lead_score(metrics: Figures) -> str:
    """Fixed beforehand: choosing the best score on the data being judged would flatter it."""
    return "risk" if "ause_risk" in metrics else "total"


def _listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def than(gain: int) -> str:
    return {1: "better than", 0: "no better than", -1: "worse than"}[gain]


def _cell(value: float, style: str) -> str:
    return "-" if math.isnan(value) else format(value, style)
