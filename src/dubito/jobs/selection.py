"""Choosing items that are both uncertain and unlike one another."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROWS_FOR_SCALE = 500


class _Distances:
    """In one embedding, each candidate's distance to the nearest item taken, as a share of a typical distance."""

    def __init__(self, candidates: Tensor, labelled: Tensor) -> None:
        mean = candidates.mean(0)
        self.candidates = candidates - mean
        self.norms = self.candidates.square().sum(1)
        spread = self.candidates[:: max(1, len(candidates) // _ROWS_FOR_SCALE)]
        self.typical = torch.cdist(spread, spread).quantile(0.75).clamp(min=1e-12)
        self.nearest = torch.ones(len(candidates))
        for rows in (labelled - mean).split(256) if len(labelled) else ():
            self.take(rows)

    def take(self, rows: Tensor) -> None:
        squared = torch.addmm(rows.square().sum(1), self.candidates, rows.T, alpha=-2).amin(1) + self.norms
        torch.minimum(self.nearest, squared.clamp_(min=0).sqrt_() / self.typical, out=self.nearest)


def choose(scores: Tensor, embeddings: Sequence[Tensor], is_labelled: Tensor, count: int) -> list[int]:
    """Up to ``count`` indices of unlabelled items, the most useful first.

    Each step takes the item with the largest product of its score's percentile and its distance, in every
    embedding, from all that is taken or labelled. Percentiles keep one very hard scene from outweighing that.
    """
    candidates = (~is_labelled).nonzero()[:, 0]
    if not len(candidates):
        return []
    weights = (scores[candidates].argsort(stable=True).argsort() + 1) / len(candidates)
    spaces = [_Distances(each[candidates].float(), each[is_labelled].float()) for each in embeddings]
    chosen = []
    for _ in range(min(count, len(candidates))):
        best = int((weights * (torch.stack([space.nearest for space in spaces]).prod(0) + 1e-9)).argmax())
        chosen.append(int(candidates[best]))
        weights[best] = -1
        for space in spaces:
            space.take(space.candidates[best, None])
    return chosen
