"""The risk of a regression: the expected size of its error, from its variance and from the observer's own answer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dubito.calibration import risk
from dubito.calibration.base import LACKS_INPUTS, Results
from dubito.calibration.mixing import PROVOKED_WEIGHT, chosen_weights, distrust, size_loss, unbiased
from dubito.calibration.network import SmallNetwork, fit_network
from dubito.core.errors import DubitoError
from dubito.core.evidence import Evidence
from dubito.core.prediction import RegressionPrediction
from dubito.core.records import record
from dubito.core.reservoir import Reservoir, at_pixels, pick_pixels
from dubito.core.seeds import generator

_MEAN_OF_HALF_NORMAL, _LEAST_SHARE = math.sqrt(2 / math.pi), 1e-3


@record("error_size")
@dataclass(frozen=True)
class ErrorSize:
    """A network corrects the logarithm of a mix of the two estimates.

    Attributes:
        units: For each output, its usual error, in which the network counts.
    """

    network: SmallNetwork
    units: Sequence[float]
    weight: float
    unfamiliar_weight: float

    def __call__(self, prediction: RegressionPrediction, evidence: Evidence) -> Tensor:
        units = prediction.mean.new_tensor(self.units).view(-1, *[1] * (prediction.mean.ndim - 2))
        columns = _columns(prediction, evidence, units)
        size = _log_size(self.network, _inputs(columns, self.weight), _mixed(columns, self.weight)).exp()
        if prediction.image_novelty is not None:
            size = size.maximum(
                _mixed(columns, self.unfamiliar_weight).exp() * distrust(prediction.image_novelty, size)
            )
        return size * units


def fit_error_size(results: Results) -> ErrorSize:
    rng, units, images = generator(0), None, 0
    kept = Reservoir(risk.PIXELS_KEPT, rng)
    for prediction, evidence, batch in results:
        errors = (prediction.mean - batch.labels()).abs()
        if units is None:
            units = prediction.total.movedim(1, 0).flatten(1).mean(1).sqrt().clamp(min=1e-12)
        across = units.view(-1, *[1] * (errors.ndim - 2))
        rows = torch.cat([_columns(prediction, evidence, across), (errors / across)[..., None]], -1).movedim(-1, 1)
        picked = at_pixels(rows, pick_pixels(errors.isfinite(), risk.PIXELS_AN_IMAGE, rng)).float()
        kept.add(picked[:, :-1], picked[:, -1], torch.full([len(picked)], batch.is_provoked))
        images += len(errors)
    assert units is not None
    columns, errors, is_provoked = kept.columns()
    count = min(len(errors), risk.ROWS_AN_IMAGE * images)
    weights = chosen_weights(lambda share: _mixed(columns, share), errors, is_provoked, size_loss, count)
    mixed, shares = _mixed(columns, weights.familiar), torch.where(is_provoked, PROVOKED_WEIGHT, 1.0)

    def loss(network: SmallNetwork, batch: Tensor, picks: np.ndarray) -> Tensor:
        each = size_loss(_log_size(network, batch, mixed[picks]), errors[picks])
        return (each * shares[picks]).mean() / shares.mean() + risk.prior(network, len(errors))

    network = fit_network(inputs := _inputs(columns, weights.familiar), 2, loss, risk.SCHEDULE, rng)
    network = unbiased(network, _log_size(network, inputs, mixed)[~is_provoked], errors[~is_provoked], size_loss)
    return ErrorSize(network, units.tolist(), *weights)


def _columns(prediction: RegressionPrediction, evidence: Evidence, units: Tensor) -> Tensor:
    """(B, C, *, 6): the error by the variance and by the observer, the value, and three measures of the unfamiliar."""
    if (seen := evidence.observation) is None or seen.answers is None:
        raise DubitoError(LACKS_INPUTS)
    mean, size = prediction.mean, prediction.map_size
    if size:
        answers, novelty = (evidence.resized(each, evidence.stride, size) for each in (seen.answers, seen.novelty))
    else:
        answers, novelty = seen.answers.view_as(mean), seen.mean_novelty.view(-1, *[1] * (mean.ndim - 1))
    gaps, axes = (mean - answers).abs() / units, tuple(range(1, mean.ndim))
    own = _MEAN_OF_HALF_NORMAL * prediction.total.sqrt() / units
    parts = own, gaps, (mean / units).asinh(), novelty, novelty.mean(axes, keepdim=True), gaps.mean(axes, keepdim=True)
    return torch.stack([each.expand_as(mean) for each in parts], -1)


def _mixed(columns: Tensor, weight: float) -> Tensor:
    return (columns[..., 0].lerp(columns[..., 1], weight) + _LEAST_SHARE).log()


def _inputs(columns: Tensor, weight: float) -> Tensor:
    """An observer with no weight is not read at all."""
    own, gaps, value, *unfamiliar, mean_gap = columns.unbind(-1)
    of_observer = [(gaps + 0.1).log(), (mean_gap + 0.1).log(), *(each.asinh() for each in unfamiliar)] if weight else []
    return torch.stack([(own + _LEAST_SHARE).log(), value, *of_observer], -1)


def _log_size(network: SmallNetwork, inputs: Tensor, mixed: Tensor) -> Tensor:
    offset, slope = network(inputs).unbind(-1)
    return offset + (1 + slope) * mixed
