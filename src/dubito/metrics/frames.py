"""Whether uncertainty puts whole frames in the order of their errors.

Both functions take one value a frame, (N,), and leave out frames where either is NaN.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from dubito.core.errors import DubitoError
from dubito.metrics.tally import Floats


def kendall_tau(errors: ArrayLike, uncertainties: ArrayLike) -> float:
    """Kendall's tau-b: 1 for the same order, 0 for an unrelated one, -1 for the reverse.

    NaN if either input is constant. The code released with Huang et al. 2018 computes something else
    under this name, which gives about 1/3 for a random order, so its figures are not comparable.
    """
    from scipy.stats import kendalltau  # slow to import

    errors, uncertainties = _paired(errors, uncertainties)
    return float(kendalltau(errors, uncertainties).statistic) if len(errors) > 1 else math.nan


def ranking_iou(errors: ArrayLike, uncertainties: ArrayLike, share: float) -> float:
    """Intersection over union of the k worst frames and the k least sure ones.

    k is floor(share * N), and at least 1. Frames tied at the cut share the places left. Huang et al.
    2018 divide the intersection by k instead of the union: their figure is 2 IoU / (1 + IoU).
    """
    if not 0 < share <= 1:
        raise DubitoError(f"found a share of {share}; expected a fraction above 0 and at most 1")
    errors, uncertainties = _paired(errors, uncertainties)
    if not len(errors):
        return math.nan
    k = max(1, math.floor(round(share * len(errors), 6)))  # 0.29 * 100 falls just short of 29
    intersection = (_top_membership(errors, k) * _top_membership(uncertainties, k)).sum()
    return float(intersection / (2 * k - intersection))


def _top_membership(values: Floats, k: int) -> Floats:
    """Each value's chance of being among the k largest when ties are broken at random."""
    cut = np.partition(values, -k)[-k]
    above, tied = values > cut, values == cut
    return above + tied * (k - above.sum()) / tied.sum()


def _paired(errors: ArrayLike, uncertainties: ArrayLike) -> tuple[Floats, Floats]:
    first, second = np.asarray(errors, dtype=np.float64), np.asarray(uncertainties, dtype=np.float64)
    if first.ndim != 1 or first.shape != second.shape:
        raise DubitoError(
            f"found errors of shape {first.shape} and uncertainties of shape {second.shape}; "
            "expected one of each for every frame"
        )
    known = ~(np.isnan(first) | np.isnan(second))
    return first[known], second[known]
