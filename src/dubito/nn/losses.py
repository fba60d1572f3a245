"""Negative log-likelihoods of heads that predict their own noise (Kendall and Gal, 2017).

Each gives a loss for every value or pixel, which is 0 where the target is missing. ``masked_mean`` averages it.
"""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dubito.core.labels import known
from dubito.core.noise_shapes import GAUSSIAN, LAPLACE, NoiseShape

# Past this, a float32 loss or its gradient would overflow.
_LOG_VAR_LIMIT = 40.0


def masked_mean(losses: Tensor, targets: Tensor) -> Tensor:
    """The mean over the targets that are known: not NaN, or for classes not -1."""
    return losses.sum() / known(targets).sum().clamp(min=1)


def gaussian_nll(mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
    return regression_nll(GAUSSIAN, mean, log_var, targets)


def laplace_nll(mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
    """``log_var`` is the log of the variance 2 b^2, not of the scale b, so both losses train the same head."""
    return regression_nll(LAPLACE, mean, log_var, targets)


def regression_nll(shape: NoiseShape, mean: Tensor, log_var: Tensor, targets: Tensor) -> Tensor:
    mask, log_var = known(targets), bounded(log_var)
    return shape.nll_at((mean - targets.where(mask, 0)) * mask * (-log_var / 2).exp(), log_var) * mask


def class_nll(logits: Tensor, targets: Tensor) -> Tensor:
    """(B, *) cross-entropy of (B, C, *) logits."""
    return -logits.log_softmax(1).gather(1, targets.clamp(min=0)[:, None])[:, 0].where(known(targets), 0)


def noisy_logit_nll(logits: Tensor, log_var: Tensor, targets: Tensor, draws: int = 10) -> Tensor:
    """Minus the log of the mean probability under Gaussian noise on the logits.

    The mean of the cross-entropies would only grow with the noise, which would then be learned as zero. Pixels
    share their normal draws, since each pixel's loss depends on its own noise alone.
    """
    std = (bounded(log_var) / 2).exp()
    noise = torch.randn(math.ceil(draws / 2), *logits.shape[:2], *[1] * (logits.ndim - 2), device=logits.device)
    losses = torch.stack([class_nll(logits + std * each, targets) for each in (*noise, *-noise)])
    return (math.log(len(losses)) - (-losses).logsumexp(0)) * known(targets)


def overlap_loss(logits: Tensor, targets: Tensor, pool: Callable[[Tensor], Tensor] = lambda sums: sums) -> Tensor:
    """One minus the soft IoU, averaged over the classes in the batch. Small classes weigh as much as large ones.

    In distributed training, ``pool`` adds up a tensor of sums over the processes.
    """
    probs = logits.movedim(1, -1).reshape(-1, logits.shape[1]).softmax(1)
    ids, mask = targets.clamp(min=0).flatten(), known(targets).flatten().to(probs.dtype)
    zeros = probs.new_zeros(logits.shape[1])
    shared, sizes = zeros.index_add(0, ids, probs.gather(1, ids[:, None])[:, 0] * mask), zeros.index_add(0, ids, mask)
    shared, sizes, claimed = pool(torch.stack([shared, sizes, mask @ probs]))
    misses = 1 - shared / (claimed + sizes - shared).clamp(min=1)
    return (misses * (sizes > 0)).sum() / (sizes > 0).sum().clamp(min=1)


def median_frequency_weights(masks: Iterable[Tensor]) -> Tensor:
    """(C,) class weights from batches of masks: the median frequency over each class's own (Eigen and Fergus, 2015).

    A class's frequency is its share of the labelled pixels in the images that hold it. Where each image has one
    label, it is the class's share of the images. A class that never occurs gets 0.
    """
    pixels, chances = Counter[int](), Counter[int]()
    for batch in masks:
        for mask in batch:
            ids, counts = (part.tolist() for part in mask[known(mask)].unique(return_counts=True))
            pixels.update(dict(zip(ids, counts, strict=True)))
            chances.update(dict.fromkeys(ids, sum(counts) if mask.ndim else 0))
    frequencies = {label: count / (chances[label] or pixels.total()) for label, count in pixels.items()}
    median = statistics.median(frequencies.values())
    return torch.tensor([median / frequencies.get(label, math.inf) for label in range(max(frequencies) + 1)])


def bounded(log_var: Tensor) -> Tensor:
    """Clamp the value but keep its gradient, so that a head whose output is out of range can still recover."""
    return log_var.detach().clamp(-_LOG_VAR_LIMIT, _LOG_VAR_LIMIT) + (log_var - log_var.detach())
