"""The Laplace posterior of some layers, and its two forms of noise: weight draws, and a closed form."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from dubito.core.modules import channel_axis, submodule
from dubito.core.protocols import Sampling
from dubito.core.records import record
from dubito.core.torch_internals import unintercepted
from dubito.posteriors.parts.heads import applied, pointwise, rewritten
from dubito.posteriors.parts.kronecker import Factors, as_tensors, has_bias
from dubito.posteriors.parts.layers import joined
from dubito.posteriors.parts.weights import Listed, paired_normals, standing_in


@record("layer_gaussians")
@dataclass(frozen=True, eq=False)
class LayerGaussians:
    """Around the model's weights, with precision ``curvature / pixels_per_observation + prior_precision``.

    Attributes:
        rank: For the closed form, the number of channels that the layer's inputs are projected to; else None.
    """

    factors: Sequence[Factors]
    prior_precision: float
    pixels_per_observation: float
    rank: int | None

    def precisions(self, factors: Factors) -> Tensor:
        return factors.curvatures / self.pixels_per_observation + self.prior_precision

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return self._closed_form(model, sampling) if self.rank else self._drawn(model, sampling)

    def _drawn(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        values = {}
        for site, factors in enumerate(self.factors):
            layer = submodule(model, factors.layer)
            shifts = as_tensors(layer, sampling.inject(Shifts(self, site, sampling.seed)))
            for part, shift in shifts.items():
                mean = layer.get_parameter(part)
                values[joined(factors.layer, part)] = mean + shift.to(mean)
        return standing_in(model, values)

    def _closed_form(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        """The output's variance along eigenvector i is the sum over j of (input along j)^2 / precision_ij."""

        def with_stds(layer: nn.Module, features: Tensor, output: Tensor) -> Tensor:
            inputs = layer.get_parameter("weight").shape[1:]
            weight, bias = projection[:, : inputs.numel()].reshape(-1, *inputs), projection[:, -1]
            along = applied(layer, features, weight, bias.contiguous() if has_bias(layer) else None)
            variances = pointwise(layer, along.square_(), sampling.inject(coefficients))
            return torch.cat([output, variances.sqrt()], channel_axis(layer))

        with unintercepted():
            projection, coefficients = self._sketch[0], self.coefficients
        return rewritten(model, self.factors[0].layer, with_stds)

    @cached_property
    def coefficients(self) -> Listed:
        """(K, rank): from the squares of the projected input to the variances."""
        _, groups, scales = self._sketch
        shares = scales.square() / self.precisions(self.factors[0])[0]
        means = shares.new_zeros(len(shares), int(groups[-1]) + 1).index_add_(1, groups, shares) / groups.bincount()
        return Listed("", [means], f"a Gaussian over its weights, in closed form, at rank {len(means.T)}")

    @cached_property
    def _sketch(self) -> tuple[Tensor, Tensor, Tensor]:
        """The (rank, D) projection, the channel of each eigenvector, and the size of the input along each.

        Eigenvectors that share a channel are neighbours, and whitened. The square of their sum is then on average the
        sum of their squares, since the inputs along them are uncorrelated. At full rank it is exact.
        """
        values, vectors = self.factors[0].input_values[0], self.factors[0].input_vectors[0]
        scales = values.clamp(min=1e-6 * float(values[-1]) + 1e-20).sqrt()
        rank = min(self.rank or len(values), len(values))
        groups = torch.arange(len(values), device=values.device) * rank // len(values)
        return vectors.new_zeros(rank, len(values)).index_add_(0, groups, (vectors / scales).T), groups, scales


@dataclass(frozen=True, eq=False)
class Shifts:
    """One layer's weight matrices, less their mean."""

    gaussians: LayerGaussians
    site: int
    seed: int

    def sample(self, draws: range) -> Tensor:
        factors = self.gaussians.factors[self.site]
        normals = paired_normals(factors.curvatures, draws, (self.seed, self.site))
        return factors.shifts(normals, self.gaussians.precisions(factors))

    def describe(self) -> str:
        return f"a Kronecker-factored Gaussian over the weights of {self.gaussians.factors[self.site].layer}"
