"""Smoothing the classes of a scene's objects by what occurs together (Feng et al., 2019)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.core.objects import SURE, ObjectPrediction

_ENUMERATED, _ROUNDS, _DAMPING = 100_000, 200, 0.5


def cooccurrence(scenes: Iterable[Sequence[int] | Tensor], classes: int, repeats: float = 1.0) -> Tensor:
    """(C, C): 1 for classes that share a scene, else 0. Count it on other scenes than those that it is used on.

    Args:
        repeats: The diagonal: 1 if a class tends to occur several times in a scene, -1 if at most once, or 0.
    """
    together = torch.zeros(classes, classes)
    for scene in scenes:
        labels = torch.as_tensor(scene, dtype=torch.long, device="cpu")
        together[labels[:, None], labels] = 1
    return together.fill_diagonal_(repeats)


@dataclass(frozen=True)
class SceneCRF:
    """p(y) is proportional to exp(unary_weight * sum of u_i(y_i) + pair_weight * sum over pairs of pairs[y_i, y_j]).

    Attributes:
        log_unaries: u is the log probability, so that a ``pair_weight`` of 0 changes nothing. The paper's is the
            probability itself.
    """

    pairs: Tensor
    unary_weight: float = 1.0
    pair_weight: float = 1.0
    log_unaries: bool = True

    def marginals(self, probs: Tensor) -> Tensor:
        """Smooth one scene's (N, C) probabilities: exactly if it has few labellings, else by belief propagation."""
        if probs.ndim != 2 or probs.shape[1] != len(self.pairs):
            raise DubitoError(f"The probabilities have shape {tuple(probs.shape)}; give (objects, {len(self.pairs)}).")
        unaries = self.unary_weight * self._unaries(near_float64(probs))
        pairs = self.pair_weight * self.pairs.to(unaries.device).double()
        solve = enumerated if probs.shape[1] ** len(probs) <= _ENUMERATED else propagated
        return solve(unaries, pairs).to(probs) if len(probs) else probs

    def smoothed(self, prediction: ObjectPrediction) -> ObjectPrediction:
        """Smooth the classes of each image's sure objects. The probability that there is an object is unchanged."""
        probs, masses = prediction.probs.clone(), prediction.probs.sum(1, keepdim=True)
        for image in range(prediction.batch_size):
            scene = (prediction.images == image) & (masses[:, 0] >= SURE)
            probs[scene] = self.marginals(probs[scene] / masses[scene]) * masses[scene]
        return replace(prediction, probs=probs)

    def fitted(self, scenes: Iterable[tuple[Tensor, Tensor]]) -> "SceneCRF":
        """Return a copy with both weights learned by pseudo-likelihood, from (N, C) probabilities and (N,) labels."""
        from scipy.optimize import minimize

        probs, labels = zip(*((each.detach().cpu(), truth.cpu()) for each, truth in scenes), strict=True)
        pairs = self.pairs.cpu()
        context = [pairs[each].sum(0) - pairs[each] for each in labels]
        features = torch.stack([self._unaries(torch.cat(probs)), torch.cat(context).double()], -1)

        def loss(weights: Sequence[float]) -> float:
            logits, prior = features @ torch.tensor(weights), (weights[0] - 1) ** 2 + weights[1] ** 2
            return float(F.cross_entropy(logits, torch.cat(labels), reduction="sum")) + prior / 20

        unary_weight, pair_weight = minimize(loss, [1.0, 0.0]).x.tolist()
        return replace(self, unary_weight=unary_weight, pair_weight=pair_weight)

    def _unaries(self, probs: Tensor) -> Tensor:
        return probs.double().clamp(min=1e-30).log() if self.log_unaries else probs.double()


def enumerated(unaries: Tensor, pairs: Tensor) -> Tensor:
    count, classes = unaries.shape
    labellings = torch.cartesian_prod(*[torch.arange(classes, device=unaries.device)] * count).reshape(-1, count)
    scores = unaries.T.gather(0, labellings).sum(1)
    for first, second in combinations(labellings.T, 2):
        scores += pairs[first, second]
    return torch.stack([labels.bincount(scores.softmax(0), classes) for labels in labellings.T])


def propagated(unaries: Tensor, pairs: Tensor) -> Tensor:
    """Loopy sum-product in log space. ``messages[i, j]`` goes from object i to object j."""
    messages, factors = unaries.new_zeros(len(unaries), *unaries.shape), (pairs - pairs.max()).exp()
    others = 1 - torch.eye(len(unaries)).to(unaries)[..., None]
    for _ in range(_ROUNDS):
        beliefs = (unaries + messages.sum(0))[:, None] - messages.transpose(0, 1)
        fresh = (beliefs.softmax(2) @ factors).clamp(min=1e-300).log().log_softmax(2) * others
        messages, change = messages.lerp(fresh, 1 - _DAMPING), (fresh - messages).abs().max()
        if change < 1e-7:
            break
    return (unaries + messages.sum(0)).softmax(1)
