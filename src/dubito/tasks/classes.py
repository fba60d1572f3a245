"""Classes for each image or for each pixel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.classes import ClassCalibration
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.gaussian_logits import GaussianLogits
from dubito.core.labels import IGNORE
from dubito.core.limits import check_classes
from dubito.core.links import Link, Softmax
from dubito.core.maps import Maps, pooled, sampled_for
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.core.protocols import Size, Task
from dubito.core.summary import ClassSummary
from dubito.nn.losses import bounded, class_nll, noisy_logit_nll
from dubito.tasks.judges.classes import ClassJudge
from dubito.tasks.objectives.classes import ClassObjective, SegmentationObjective
from dubito.tasks.outputs import check_names, pick_tensor, refuse_query_masks
from dubito.tasks.views.classes import ClassView

_SUM_SLACK, _TINY = 0.02, 1e-30
_OVERSHOOT = 0.25  # of a bicubic resize, at a sharp corner
USUAL_VOID = 255


@dataclass(frozen=True)
class ClassTask(Task):
    """A single channel is the second of two classes, under a sigmoid.

    Attributes:
        outputs: ``"logits"`` (log probabilities too), ``"probs"``, or ``"logits_log_var"`` for logits and then the log
            variance of the noise on each. By default they are probabilities if the model ends in a sigmoid or softmax,
            and else logits. It is never guessed from the values.
        output_key: The key or position of the output, where the model returns several.
        ignore_index: The label of pixels or images that have none.
    """

    outputs: str | None = None
    output_key: str | int | None = None
    ignore_index: int = USUAL_VOID

    probe_link: ClassVar[Link] = Softmax()

    def __post_init__(self) -> None:
        if self.outputs not in (None, "logits", "probs", "logits_log_var"):
            raise DubitoError(f"outputs is {self.outputs!r}; for classes, use 'logits', 'probs' or 'logits_log_var'.")

    def view(self) -> ClassView:
        return ClassView(self)

    def judge(self) -> ClassJudge:
        return ClassJudge(self)

    def objective(self) -> ClassObjective:
        return ClassObjective(self)

    def calibration(self) -> ClassCalibration:
        return ClassCalibration()

    def after_activation(self) -> "ClassTask":
        return replace(self, outputs=self.outputs or "probs")

    def check_activation(self, selected: Tensor) -> None:
        if self.outputs == "logits" and selected.shape[1] == 1 and selected.min() >= 0 and selected.max() <= 1:
            raise DubitoError(
                "The model ends in a sigmoid, whose values would all mean class 1 if they were read as logits; leave "
                "outputs out, and open a saved folder with --unfitted (fitted=False in Python) to fit it again."
            )

    def decode(self, selected: Maps) -> Maps:
        if self.outputs == "probs":
            return self._from_probs(selected)
        if self.outputs == "logits_log_var":
            return _without_logit_noise(selected)
        return _two_sided(selected)

    def checked_probs(self, selected: Maps) -> Tensor:
        probs = selected.whole()
        if probs.min() < -_OVERSHOOT or probs.max() > 1 + _OVERSHOOT:
            raise DubitoError(
                "The model's outputs are not probabilities, since some lie outside 0..1; leave outputs out for a model "
                "that gives logits, and take away any scaling after a closing sigmoid or softmax."
            )
        return probs

    def _from_probs(self, selected: Maps) -> Maps:
        probs = self.checked_probs(selected)
        probs = torch.cat([1 - probs, probs], 2) if selected.channels == 1 else probs
        if (probs.sum(2) - 1).abs().max() > _SUM_SLACK:
            raise DubitoError(
                f"The model's {selected.channels} outputs are not probabilities that sum to 1; for a sigmoid on each "
                "of several labels, give multilabel=True, or --multilabel."
            )
        return Maps(probs.clamp(min=_TINY).log())

    def summary(self, decoded: Maps, variance: bool) -> ClassSummary:
        check_classes(decoded.channels, decoded.shape[3:])
        return ClassSummary((decoded.shape[1], decoded.channels, *decoded.shape[3:]), decoded.like(), variance)

    def check(self, prediction: Prediction, class_names: Sequence[str] | None) -> None:
        check_names(class_names, prediction.shape[1], least=2)  # one name may stand for a one-logit model

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """(B, *) ids, with IGNORE where there is none."""
        given = given.squeeze(1) if given.ndim == len(shape) else given
        ids, classes = given.long(), shape[1]
        if given.is_floating_point() and not given.equal(ids.to(given.dtype)):
            raise DubitoError("The targets hold fractions; give class ids, and do not rescale or blend masks.")
        # With more than 255 classes, the default is one of them.
        if self.ignore_index != USUAL_VOID or classes <= USUAL_VOID:
            ids = ids.masked_fill(ids == self.ignore_index, IGNORE)
        lowest, highest = map(int, ids.aminmax())
        if lowest < IGNORE or highest >= classes:
            raise DubitoError(
                f"The targets hold id {highest if highest >= classes else lowest}, but the model's classes are 0 to "
                f"{classes - 1}; if they count from 1, subtract 1, and if it marks what is unlabelled, give it as "
                "ignore_index."
            )
        return ids

    def probe_targets(self, batch: Batch, prediction: Any, padded_size: Size, size: Size) -> Tensor:
        labels = prediction.labels if batch.targets is None else self.lined_up(batch, prediction).labels()
        return pooled(self.indicators(sampled_for(labels.long(), padded_size, size, IGNORE), prediction.shape[1]), 2)

    def indicators(self, labels: Tensor, classes: int) -> Tensor:
        """(B, C, *) with 1 for each true class."""
        return (labels[:, None] == torch.arange(classes).to(labels).view(-1, *[1] * (labels.ndim - 1))).float()

    def each_draw(self, decoded: Maps) -> Tensor:
        return decoded.whole().softmax(2)

    def nll(self, selected: Tensor, targets: Tensor) -> Tensor:
        if self.outputs != "logits_log_var":
            return class_nll(self.decode(Maps(selected[None])).values[0], targets)
        logits, log_var = _logits_and_noise(Maps(selected[None]))
        return noisy_logit_nll(logits.values[0], log_var[0], targets)

    def predictive_nll(self, prediction: ClassPrediction, targets: Tensor) -> Tensor:
        return -prediction.probs.gather(1, targets.clamp(min=0)[:, None])[:, 0].clamp(min=_TINY).log()

    def curvature_root(self, selected: Tensor, vectors: Tensor) -> Tensor:
        """That of the softmax, diag(p) - p p^T, taken back through ``decode``."""
        logits, back = torch.func.vjp(lambda values: self.decode(Maps(values[None])).values[0], selected)[:2]
        probs = logits.softmax(1)
        if selected.shape[1] == 1:  # two classes have one degree of freedom, so one vector spans them
            return back(torch.cat([-vectors, vectors], 1) * probs.prod(1, keepdim=True).sqrt())[0]
        scaled = probs.sqrt() * vectors[:, : probs.shape[1]]
        return back(scaled - probs * scaled.sum(1, keepdim=True))[0]

    def divergence(self, student: Prediction, teacher: Prediction) -> Tensor:
        assert isinstance(student, ClassPrediction) and isinstance(teacher, ClassPrediction)
        log_ratio = teacher.probs.clamp(min=_TINY).log() - student.probs.clamp(min=_TINY).log()
        return (teacher.probs * log_ratio).sum(1).mean()


def _two_sided(logits: Maps) -> Maps:
    if logits.channels > 1:
        return logits
    values = torch.cat([torch.zeros_like(logits.values[:, :, :1]), logits.values], 2)
    return replace(logits, values=values, basis=None if logits.basis is None else F.pad(logits.basis, (0, 0, 1, 0)))


def _logits_and_noise(selected: Maps) -> tuple[Maps, Tensor]:
    half, values = selected.channels // 2, selected.values.to(selected.dtype)
    if selected.channels % 2:
        raise DubitoError(
            f"outputs is 'logits_log_var', but the model returned {selected.channels} channels, which do not split "
            "into logits and log variances; leave outputs out if it predicts no noise."
        )
    logits = torch.cat([values[:, :, :half], values[:, :, 2 * half :]], 2)
    log_var = bounded(values[:, :, half : 2 * half])
    basis = None if selected.basis is None else selected.basis[:half]
    if half == 1:
        log_var = torch.cat([log_var, log_var], 2) - math.log(2)
    return _two_sided(replace(selected, values=logits, basis=basis)), log_var


def _without_logit_noise(selected: Maps) -> Maps:
    """Logits whose softmax is the mean over the noise, which thus counts as aleatoric."""
    logits, log_var = _logits_and_noise(selected)
    noisy = GaussianLogits(logits.values[:, :, : logits.channels], (log_var / 2).exp(), torch.eye(logits.channels))
    return replace(logits, values=torch.cat([noisy.softened(), logits.values[:, :, logits.channels :]], 2))


class Classification(ClassTask):
    name: ClassVar[str] = "classification"
    label_kind: ClassVar[str] = "classification"

    def select(self, output: object, images: Tensor) -> Tensor:
        wanted = "classification needs (B, C); for a map of classes, use task 'segmentation'"
        scores = pick_tensor(output, self.output_key, len(images), lambda t: t.shape[2:].numel() == 1, wanted)
        return scores.reshape(len(images), -1)

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return False


class Segmentation(ClassTask):
    name: ClassVar[str] = "segmentation"
    label_kind: ClassVar[str] = "segmentation"
    takes_tiles: ClassVar[bool] = True
    tiles_large_inputs: ClassVar[bool] = True

    def objective(self) -> SegmentationObjective:
        return SegmentationObjective(self)

    def select(self, output: object, images: Tensor) -> Tensor:
        if images.ndim not in (4, 5):
            raise DubitoError(
                f"The input has shape {tuple(images.shape)}; give a batch, (B, C, H, W), as from image[None]."
            )

        def fits(tensor: Tensor) -> bool:
            return images.ndim - tensor.ndim in (0, 1)

        wanted = "segmentation needs (B, C, H, W); for one label an image, use task 'classification'"
        refuse_query_masks(output)
        scores = pick_tensor(output, self.output_key, len(images), fits, wanted)
        if scores.shape[1:-1] == images.shape[2:] != scores.shape[2:] and scores.ndim == images.ndim:
            raise DubitoError(
                f"The model returned shape {tuple(scores.shape)}, with the classes last; segmentation needs "
                "(B, C, H, W), so end the model with movedim(-1, 1)."
            )
        return scores if scores.ndim == images.ndim else scores.unsqueeze(1)

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return True

    def class_map(self, batch: Batch, prediction: ClassPrediction) -> Tensor | None:
        return prediction.labels if batch.targets is None else self.lined_up(batch, prediction).targets
