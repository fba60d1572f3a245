"""Labels that do not exclude one another, for each image or pixel: a sigmoid for each class.

Each label is a choice between two classes, no and yes. Statistics, calibration and metrics are therefore those of
``ClassTask``, on B x C rows in place of B.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.calibration.base import Results
from dubito.calibration.classes import ClassCalibration
from dubito.calibration.conformal import Misses
from dubito.calibration.risk import RiskSamples
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence, Observation
from dubito.core.gaussian_logits import mixed
from dubito.core.labels import IGNORE, known
from dubito.core.limits import check_classes
from dubito.core.links import Link, Sigmoid
from dubito.core.maps import Maps
from dubito.core.opencv import cv2
from dubito.core.prediction import ClassPrediction, Prediction, calibrated, mask_limit, nonconformity
from dubito.core.records import record
from dubito.core.summary import ClassSummary
from dubito.metrics import ClassMetrics, curves
from dubito.metrics.tally import image_sums, ratio
from dubito.tasks.classes import USUAL_VOID, Classification, ClassTask, Segmentation
from dubito.tasks.judges.base import ImageScores, Step
from dubito.tasks.judges.classes import ClassJudge
from dubito.tasks.objectives.multilabel import MultiLabelObjective, RegionObjective
from dubito.tasks.outputs import check_names
from dubito.tasks.views.base import at_size
from dubito.tasks.views.classes import ClassView

_BINS, _WIDEST_LOGIT = 512, 16.0  # of the histograms behind average precision
_LABELS_NAMED = 3
_SUREST = 1e4  # an infinite logit would make its entropy NaN


@dataclass(frozen=True, kw_only=True)
class MultiLabelPrediction(Prediction):
    """``probs``, ``labels`` and every measure are (B, C, *). The uncertainties are each label's own, at most log 2.

    Attributes:
        probs: The mean probability that each label applies. They need not sum to 1.
        class_variance: The variance of ``probs`` over the draws, if it was asked for.
    """

    probs: Tensor
    class_variance: Tensor | None = None
    set_limit: float | None = None
    mask_limits: Sequence[float | None] = ()

    @property
    def labels(self) -> Tensor:
        """Whether each label is predicted to apply."""
        return self.probs > 0.5

    @property
    def confidence(self) -> Tensor:
        """The probability of the answer in ``labels``, be it yes or no."""
        return self.probs.maximum(1 - self.probs)

    @property
    def variation_ratio(self) -> Tensor:
        return 1 - self.confidence

    @property
    def variance(self) -> Tensor:
        return self.as_classes().variance.view_as(self.probs)

    @property
    def sets(self) -> Tensor:
        """Conformal sets: ``labels``, and enough others to hold the calibrated share of an image's true labels."""
        return self.labels | (nonconformity(self.probs) <= calibrated(self.set_limit))

    def mask(self, label: int) -> Tensor:
        """(B, *) conformal mask: it holds the calibrated share of that label's images, or on average of its pixels."""
        return nonconformity(self.probs[:, label]) <= mask_limit(self.mask_limits, self.set_limit, label)

    def as_classes(self) -> ClassPrediction:
        """A row for each image and label, with the classes no and yes."""
        rows, whole = self.map(lambda values: values.flatten(0, 1)), self.image_novelty
        shared = {name: getattr(rows, name) for name in ("aleatoric", "epistemic", "risk", "novelty")}
        return ClassPrediction(
            probs=torch.stack([1 - rows.probs, rows.probs], 1),
            class_variance=None if rows.class_variance is None else torch.stack([rows.class_variance] * 2, 1),
            image_novelty=None if whole is None else whole[:, None].expand(self.shape[:2]).flatten(),
            **shared,
        )


def _two_classes(logits: Maps) -> Maps:
    """(S, B x C, 2, *) from (S, B, C, *). Of a Gaussian over the logits, each label keeps its own variance."""
    values = logits.values.to(logits.dtype)
    means, basis = values[:, :, : logits.channels], None
    parts = [torch.zeros_like(means), means]
    if logits.basis is not None:
        variances = mixed(logits.basis.to(values).square(), values[:, :, logits.channels :].square())
        parts, basis = [*parts, (variances + 1e-20).sqrt()], torch.tensor([[0.0], [1.0]])
    return replace(logits, values=torch.stack(parts, 3).flatten(1, 2), basis=basis)


class _Summary(ClassSummary):
    """Its sums are those of the class yes, and it has an entropy for each label."""

    def __init__(self, like: Maps, variance: bool) -> None:
        super().__init__((like.shape[1], like.channels, *like.shape[3:]), like.like(), variance)
        self.entropy = torch.zeros_like(self.probs)

    def _add_draws(self, draws: Maps) -> None:
        if draws.basis is not None:
            rows = ClassSummary(
                (self.probs.shape[:2].numel(), 2, *draws.shape[3:]), draws.like(), self.squares is not None
            )
            rows.add(_two_classes(draws))
            for ours, theirs in self._paired(rows):
                ours += theirs[:, -1].view_as(ours)
            return
        if self.squares is None and draws.add_sigmoids(self.probs, self.entropy):
            return
        for region, logits in replace(draws, values=draws.values.to(draws.dtype).clamp(-_SUREST, _SUREST)).tiles():
            sizes = logits.abs()
            lesser = sizes.neg().sigmoid()  # the probability of the less likely answer
            self._add_sums(region, logits.sigmoid(), lesser * sizes - (1 - lesser).log())

    def _entropy_of(self, probs: Tensor) -> Tensor:
        return sum(-each * each.clamp(min=1e-30).log() for each in (probs, 1 - probs))  # type: ignore[return-value]

    def result(self) -> MultiLabelPrediction:  # type: ignore[override]
        return MultiLabelPrediction(**self._fields())


@record("multilabel_calibration")
@dataclass(frozen=True)
class MultiLabelCalibration(ClassCalibration):
    """One temperature and one risk serve all labels. Conformal limits bound the true labels that are missed."""

    def after(self, prediction: Any, evidence: Evidence) -> Any:
        risk = self.risk(prediction.as_classes(), _by_label(evidence)).view_as(prediction.probs) if self.risk else None
        return prediction.with_added(risk=risk, set_limit=self.set_limit, mask_limits=self.mask_limits)

    def nll(self, draws: Maps, targets: Tensor) -> float:
        """For (S, 1, C, N) logits and (1, C, N) targets."""
        rows, is_known = _two_classes(draws), known(targets).flatten()
        values = rows.values.movedim(1, 2).flatten(2)[:, None, :, is_known]
        return super().nll(replace(rows, values=values), targets.flatten()[None, is_known])

    def completed(self, results: Results, coverage: float) -> tuple[Self, int]:
        sets, masks, samples = Misses(), None, RiskSamples()
        for prediction, evidence, batch in results:
            targets, scores, count = batch.labels(), nonconformity(prediction.probs), prediction.shape[1]
            labels, masks = torch.arange(count).to(targets).view(-1, *[1] * (targets.ndim - 2)), masks or Misses(count)
            sets.add(scores.masked_fill(prediction.labels, -torch.inf), (targets == 1).long() - 1, batch.clips)
            masks.add(scores, labels.where(targets == 1, IGNORE), batch.clips)
            self.add_errors(samples, prediction, evidence, batch)
        return self.with_learned(sets, masks, samples, coverage)

    def add_errors(self, samples: RiskSamples, prediction: Any, evidence: Evidence, batch: Batch) -> None:
        wrong, labelled = (each.flatten(0, 1) for each in (prediction.labels != batch.labels(), known(batch.labels())))
        samples.add(prediction.as_classes(), _by_label(evidence), wrong, labelled, batch.is_provoked)


def _by_label(evidence: Evidence) -> Evidence:
    """With its observation in the rows of ``as_classes``."""
    if (seen := evidence.observation) is None or seen.answers is None:
        return evidence
    yes, count = seen.answers.flatten(0, 1), seen.answers.shape[1]
    whole = None if seen.image_novelty is None else seen.image_novelty.repeat_interleave(count)
    rows = Observation(torch.stack([1 - yes, yes], 1), seen.novelty.repeat_interleave(count, 0), whole)
    return replace(evidence, observation=rows)


class MultiLabelMetrics(ClassMetrics):
    """Those of all answers pooled, and means over the labels that occur: ``map``, ``f1``, ``miou`` and recall."""

    def __init__(self, labels: int) -> None:
        super().__init__(2)
        self.counts = np.zeros((labels, 2, _BINS))

    def count(self, probs: Tensor, targets: Tensor) -> None:
        """The upper half of the bins holds exactly the answers that are yes."""
        bins = ((probs.logit(1e-7) / _WIDEST_LOGIT * _BINS / 2).ceil() + _BINS // 2 - 1).clamp(0, _BINS - 1).long()
        labels = torch.arange(len(self.counts)).to(bins).view(-1, *[1] * (bins.ndim - 2))
        cells = ((2 * labels + targets) * _BINS + bins)[known(targets)]
        self.counts += cells.cpu().bincount(minlength=self.counts.size).view(self.counts.shape).numpy()

    def result(self) -> dict[str, float]:
        (_, false), (missed, found) = self.counts.reshape(-1, 2, 2, _BINS // 2).sum(3).transpose(1, 2, 0)
        precisions = np.array([curves.average_precision(curves.precision_recall(*each)) for each in self.counts])
        means = {"map": precisions, "f1": ratio(2 * found, 2 * found + false + missed)}
        means |= {"miou": ratio(found, found + false + missed), "class_accuracy": ratio(found, found + missed)}
        pooled = {name: value for name, value in super().result().items() if name != "iou_90"}  # a mean of no and yes
        return pooled | {name: float(ratio(np.nansum(x), np.isfinite(x).sum())) for name, x in means.items()}


class MultiLabelJudge(ClassJudge):
    wording = replace(
        ClassJudge.wording,
        plain_doubt=", and its doubt is 1 minus the probability of its answer",
        titles={
            "map": ("Mean average precision", ".1%"),
            "f1": ("Mean F1", ".1%"),
            "class_accuracy": ("Mean recall", ".1%"),
        },
    )

    def as_classes(self, prediction: MultiLabelPrediction) -> ClassPrediction:
        return prediction.as_classes()

    def metrics(self, prediction: MultiLabelPrediction) -> MultiLabelMetrics:
        return MultiLabelMetrics(prediction.shape[1])

    def update(self, metrics: Any, step: Step, is_plain: bool) -> ImageScores:
        scores, is_true = super().update(metrics, step, is_plain), step.targets == 1
        metrics.count(step.prediction.probs, step.targets)
        if step.prediction.set_limit is None:
            return scores
        return scores._replace(coverage=ratio(image_sums(step.prediction.sets & is_true), image_sums(is_true)))

    def settings(self, options: Mapping[str, object], model: nn.Module) -> dict[str, object]:
        return {name: value for name, value in options.items() if (name, value) != ("ignore_index", USUAL_VOID)}

    def plot_each_class(self, *_: Any) -> None:
        """The classes of its metrics are no and yes, which make no chart."""


class MultiLabelView(ClassView):
    def caption(self, prediction: Any, truth: Tensor | None = None) -> list[str]:
        probs, unsure = prediction.probs[0], int(prediction.total[0].argmax())
        said = [f"{self.name(label)} {probs[label]:.0%}" for label in self._yes(prediction)[:_LABELS_NAMED]]
        second = f"least sure: {self.name(unsure)} {probs[unsure]:.0%}"
        if truth is not None:
            second = f"truth: {', '.join(map(self.name, (truth == 1).nonzero()[:, 0].tolist())) or 'none'}"
        scores = (f"{name} {value.max():.2g}" for name, value in prediction.scores().items() if name != "aleatoric")
        return [", ".join(said) or "no label", second, f"at most: {', '.join(scores)}"]

    def top_label(self, prediction: Any) -> dict[str, Any]:
        """All the labels that apply, and the confidence of the least sure answer."""
        names = "; ".join(map(self.name, self._yes(prediction)))
        return {"label": names, "confidence": prediction.confidence.min().item()}

    def name(self, label: int) -> str:
        return self.class_names[label] if self.class_names else str(label)

    def colour(self, label: int) -> tuple[int, int, int]:
        """The first of the usual colours is that of a background, which these labels do not have."""
        return super().colour(label if self.palette else label + 1)

    def most_entropy(self, prediction: Any) -> float:
        return math.log(2)

    def areas(self, prediction: Any) -> Tensor:
        return prediction.labels[0].flatten(1).sum(1)

    def tinted(self, picture: np.ndarray, prediction: Any) -> np.ndarray:
        """Smaller regions lie on top, and each has an outline, so that overlaps can be told apart."""
        tint, outlined = np.zeros_like(picture), []
        for label in (areas := self.areas(prediction)).argsort(descending=True)[: int(areas.count_nonzero())].tolist():
            region = cv2.resize(prediction.probs[0, label].cpu().numpy(), picture.shape[1::-1]) > 0.5
            tint[region] = self.colour(label)
            outlined.append(
                (cv2.findContours(region.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0], label)
            )
        picture = cv2.addWeighted(picture, 0.5, tint, 0.55, 0)
        for outline, label in outlined:
            cv2.drawContours(picture, outline, -1, self.colour(label))
        return picture

    def labels_at(self, prediction: Any, size: Sequence[int]) -> Tensor:
        return torch.stack([at_size(each, prediction, size) > 0.5 for each in prediction.probs.unbind(1)]).byte()

    def _yes(self, prediction: MultiLabelPrediction) -> list[int]:
        return prediction.probs[0].argsort(descending=True)[: int(prediction.labels.sum())].tolist()


class MultiLabel(ClassTask):
    """Targets are (B, C, *) of 0 and 1, with -1 or NaN where a label is not known."""

    probe_link: ClassVar[Link] = Sigmoid()

    def __post_init__(self) -> None:
        if self.outputs not in (None, "logits", "probs"):
            raise DubitoError(f"outputs is {self.outputs!r}; with multilabel, use 'logits' or 'probs'.")

    def view(self) -> MultiLabelView:
        return MultiLabelView(self)

    def judge(self) -> MultiLabelJudge:
        return MultiLabelJudge(self)

    def objective(self) -> MultiLabelObjective:
        return MultiLabelObjective(self)

    def calibration(self) -> MultiLabelCalibration:
        return MultiLabelCalibration()

    def check_activation(self, selected: Tensor) -> None:
        super().check_activation(selected.reshape(-1, 1))

    def decode(self, selected: Maps) -> Maps:
        return Maps(self.checked_probs(selected).logit(1e-7)) if self.outputs == "probs" else selected

    def summary(self, decoded: Maps, variance: bool) -> ClassSummary:
        check_classes(2 * decoded.channels, decoded.shape[3:])
        return _Summary(decoded, variance)

    def each_draw(self, decoded: Maps) -> Tensor:
        return decoded.whole().sigmoid()

    def check(self, prediction: Prediction, class_names: Sequence[str] | None) -> None:
        check_names(class_names, prediction.shape[1])

    def indicators(self, labels: Tensor, classes: int) -> Tensor:
        return labels.float().where(known(labels), math.nan)

    def class_map(self, batch: Batch, prediction: Any) -> None:
        return None

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        given = given.unsqueeze(1) if shape[1] == 1 and given.ndim < len(shape) else given
        values = given.float().nan_to_num(IGNORE)
        # In masks that were saved as pictures, 255 is the label itself, so the default ignore_index does not apply.
        values = values if self.ignore_index == USUAL_VOID else values.masked_fill(values == self.ignore_index, IGNORE)
        if (strays := values[(values != 0) & (values != 1) & (values != IGNORE)]).numel() or given.ndim != len(shape):
            found = f"hold {float(strays[0]):g}" if given.ndim == len(shape) else f"have shape {tuple(given.shape)}"
            raise DubitoError(
                f"The targets {found}; with multilabel, give a channel for each of the {shape[1]} classes, holding 1 "
                "where it applies, 0 where it does not, and -1 where that is not known."
            )
        return values.long()

    def nll(self, selected: Tensor, targets: Tensor) -> Tensor:
        logits = self.decode(Maps(selected[None])).values[0]
        return -F.logsigmoid(logits.where(targets == 1, -logits)).where(known(targets), 0)

    def predictive_nll(self, prediction: Any, targets: Tensor) -> Tensor:
        return super().predictive_nll(prediction.as_classes(), targets.flatten(0, 1)).view_as(targets)

    def curvature_root(self, selected: Tensor, vectors: Tensor) -> Tensor:
        logits = self.decode(Maps(selected[None])).values[0]
        std = (logits.sigmoid() * (-logits).sigmoid()).sqrt()
        return vectors / std if self.outputs == "probs" else vectors * std

    def divergence(self, student: Any, teacher: Any) -> Tensor:
        return super().divergence(student.as_classes(), teacher.as_classes())


class MultiLabelClassification(MultiLabel, Classification):
    name: ClassVar[str] = "multilabel_classification"
    label_kind: ClassVar[str] = name


class MultiLabelSegmentation(MultiLabel, Segmentation):
    name: ClassVar[str] = "multilabel_segmentation"
    label_kind: ClassVar[str] = name

    def objective(self) -> RegionObjective:
        return RegionObjective(self)
