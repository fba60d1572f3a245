"""Patch accuracy against patch uncertainty: PAvPU (Mukhoti and Gal 2018)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dubito.core.labels import IGNORE
from dubito.metrics.scores import log_bins, num_log_bins
from dubito.metrics.tally import Mergeable, Tally, ratio

PATCH_SIDE = 4


def patch_sums(values: Tensor) -> Tensor:
    """Sum (B, *) over patches of PATCH_SIDE along each spatial axis. Those at the far edges may be cut."""
    for axis in range(1, values.ndim):
        if missing := -values.shape[axis] % PATCH_SIDE:
            values = pad(values, (0, 0) * (values.ndim - 1 - axis) + (0, missing))
        # Adding slices is several times faster than `sum` over so short an axis.
        first, *rest = values.unflatten(axis, (-1, PATCH_SIDE)).unbind(axis + 1)
        values = sum(rest, first)
    return values


class PatchHistogram(Mergeable):
    """Patches by their mean uncertainty, so that the threshold can wait until all the data is seen.

    A patch is accurate if at least half of its labelled pixels are right.
    """

    def __init__(self) -> None:
        self._tally = Tally(2, num_log_bins())

    def add(self, labelled: Tensor, wrong: Tensor, uncertainty: Tensor) -> None:
        """Maps (B, *), each 0 at ignored pixels."""
        labelled, wrong, uncertainty = map(patch_sums, (labelled, wrong, uncertainty))
        inaccurate = torch.where(labelled > 0, (2 * wrong > labelled).int(), IGNORE)
        self._tally.add(inaccurate, log_bins(uncertainty / labelled))

    def pavpu(self, threshold: float) -> float:
        """The share of patches that are accurate and certain, or neither. Above ``threshold`` one is uncertain."""
        accurate, inaccurate = self._tally.read()[0]
        cut = int(log_bins(torch.tensor(threshold))) + 1
        return float(ratio(accurate[:cut].sum() + inaccurate[cut:].sum(), accurate.sum() + inaccurate.sum()))
