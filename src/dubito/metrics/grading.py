"""Class probabilities compared with their targets, pixel by pixel."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.top_class import top_class
from dubito.metrics.checks import check_ids, check_range, check_shape


@dataclass(frozen=True)
class Graded:
    """Checked maps, all (B, *). Integers are int32, whose arithmetic is faster than int64's."""

    targets: Tensor
    labels: Tensor
    wrong: Tensor  # 1, 0, or IGNORE where unlabelled
    confidence: Tensor
    target_prob: Tensor


@torch.inference_mode()
def grade(probs: Tensor, targets: Tensor, labels: Tensor | None, confidence: Tensor | None) -> Graded:
    """Grade `probs` (B, C, *). `labels` and `confidence` are its argmax and max, where already known."""
    if probs.ndim < 2:
        raise DubitoError(f"found probs of shape {tuple(probs.shape)}; expected (batch, classes, ...)")
    check_shape("targets", targets, (len(probs), *probs.shape[2:]))
    check_ids("targets", targets, probs.shape[1])
    if labels is None or confidence is None:
        top = top_class(probs)
        confidence = top[0] if confidence is None else confidence
        labels = top[1] if labels is None else labels
    check_shape("labels", labels, targets.shape)
    check_ids("labels", labels, probs.shape[1], lowest=0)
    check_range("probs", confidence, targets, high=1)

    # `gather` is several times faster with one spatial axis than with two.
    index = targets.long().clamp(min=0)[:, None, ..., None].flatten(2)
    target_prob = probs[..., None].flatten(2).gather(1, index).reshape(targets.shape)
    targets, labels = targets.int(), labels.int()
    # Arithmetic, since comparisons and `where` are not vectorised on a CPU. IGNORE has every bit set.
    wrong = (labels - targets).abs_().clamp_(max=1).bitwise_or_(targets.clamp(IGNORE, 0))
    return Graded(targets, labels, wrong, widen(confidence), widen(target_prob))


def widen(values: Tensor) -> Tensor:
    """Cast to float32, unless it is float64."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def brier_score(probs: Tensor, target_prob: Tensor) -> Tensor:
    """Squared distance from `probs` (B, C, *) to the one-hot target, summed over classes: (B, *)."""
    brier = 1 - 2 * target_prob
    if probs.stride(1) == 1:
        brier += widen(probs).square().sum(dim=1)
    else:
        for plane in probs.unbind(dim=1):  # spares a second tensor of the size of `probs`
            brier.addcmul_(plane, plane)
    return brier.clamp_(min=0)


def log_loss(target_prob: Tensor) -> Tensor:
    """The NLL in nats. A probability of 0 counts as the smallest normal float32, which costs 87.3."""
    return target_prob.clamp(min=torch.finfo(torch.float32).tiny).log_().neg_()
