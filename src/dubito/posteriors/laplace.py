"""The Kronecker-factored Laplace approximation (Ritter et al., 2018): a Gaussian around the trained weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.maps import Maps
from dubito.core.modules import TRANSPOSED
from dubito.core.protocols import CachedBatch, FitContext, Noise
from dubito.posteriors.parts.heads import check_plain, passes_straight_out, seen_at
from dubito.posteriors.parts.kronecker import Factors, as_matrices, measure_factors
from dubito.posteriors.parts.layer_gaussians import LayerGaussians, Shifts
from dubito.posteriors.parts.layers import OverLayers, check_positive
from dubito.posteriors.parts.trainer import PIXELS_PER_OBSERVATION, observations_in
from dubito.posteriors.parts.weights import Trainable

_SEARCH_DRAWS = 8
_LEAST_RANK, _PRODUCTS_A_PIXEL = 48, 5000
_NO_NOISE = 1e30  # a prior precision


@dataclass(frozen=True, kw_only=True)
class Laplace(OverLayers):
    """It trains nothing: ``fit`` reads the data once.

    Attributes:
        prior_precision: A number; ``"evidence"`` for the greatest marginal likelihood; or ``"held_out"``, which moves
            on from there while the held-out NLL falls, and until it is no worse than the plain model's.
        pixels_per_observation: How many pixels of a map count as one observation. By default ``"held_out"`` chooses
            this too, and it is otherwise 1,024.
        closed_form: For a last layer whose output the model at most resizes, give the result in one pass with no
            draws. By default wherever that holds.
        rank: The closed form projects the layer's inputs to so many channels, and is approximate if that is fewer than
            they are. By default it is exact, unless that would be slow: a wide head on large maps gets at least 48.
    """

    prior_precision: float | str = "held_out"
    pixels_per_observation: float | None = None
    closed_form: bool | None = None
    rank: int | None = None
    learned: LayerGaussians | None = field(default=None, repr=False)

    name: ClassVar[str] = "laplace"
    positive_options: ClassVar = ("pixels_per_observation", "rank")

    @property
    def distinct_draws(self) -> int | None:
        return None if self.basis is None else 1

    @property
    def basis(self) -> Tensor | None:
        return self.learned.factors[0].output_vectors[0] if self.learned and self.learned.rank else None

    def check(self, model: nn.Module) -> None:
        super().check(model)
        if not isinstance(self.prior_precision, str):
            check_positive("prior_precision", self.prior_precision)
        elif self.prior_precision not in ("held_out", "evidence"):
            raise DubitoError(f"prior_precision is {self.prior_precision!r}; give a number, 'evidence' or 'held_out'.")

    def fitted(self, fit: FitContext) -> Self:
        layers = self.layers(fit)
        for name, layer in layers.items():
            check_plain(name, layer, self.name)
        rank, factors = self._rank(fit, layers), measure_factors(fit, layers)
        squared_norm = sum(float(as_matrices(layer).cpu().double().square().sum()) for layer in layers.values())

        def by_evidence(pixels: float) -> LayerGaussians:
            return LayerGaussians(factors, best_prior_precision(factors, pixels, squared_norm), pixels, rank)

        learned = by_evidence(self.pixels_per_observation or PIXELS_PER_OBSERVATION if fit.is_dense else 1)
        if not isinstance(self.prior_precision, str):
            learned = replace(learned, prior_precision=self.prior_precision)
        elif self.prior_precision == "held_out":
            scales_data = fit.is_dense and self.pixels_per_observation is None
            learned = _best_held_out(fit, replace(self, learned=learned), by_evidence if scales_data else None)
        scale = f" and {learned.pixels_per_observation:.3g} pixels an observation" if fit.is_dense else ""
        fit.note(f"The Laplace posterior has prior precision {learned.prior_precision:.3g}{scale}.")
        return replace(self, learned=learned)

    def _rank(self, fit: FitContext, layers: dict[str, nn.Module]) -> int | None:
        name, layer = list(layers.items())[-1]
        is_simple = len(layers) == 1 and getattr(layer, "groups", 1) == 1 and not isinstance(layer, TRANSPOSED)
        if self.closed_form is not False and is_simple and passes_straight_out(fit, name):
            return self.rank or _affordable_rank(fit, name, as_matrices(layer).shape[2])
        if self.closed_form:
            raise DubitoError(
                "The closed form needs a single ungrouped last layer whose output the model at most resizes; take any "
                "closing activation off the model, or leave closed_form out."
            )
        return None


def _affordable_rank(fit: FitContext, name: str, inputs: int) -> int:
    if not fit.is_dense:
        return inputs
    _, output = seen_at(fit, name)
    cells_a_pixel = output[0].numel() / fit.selected(Trainable(())).shape[1] / fit.example.shape[2:].numel()
    return min(inputs, max(_LEAST_RANK, int(_PRODUCTS_A_PIXEL / (inputs * cells_a_pixel))))


def best_prior_precision(factors: Sequence[Factors], pixels_per_observation: float, squared_norm: float) -> float:
    """By MacKay's fixed point: the number of weights that the data determines, over their squared norm."""
    curvatures = torch.cat([each.curvatures.flatten() for each in factors]).cpu() / pixels_per_observation
    precision = 1.0
    for _ in range(100):
        determined = float((curvatures / (curvatures + precision)).sum(dtype=torch.float64))
        before, precision = precision, min(max(determined / (squared_norm + 1e-30), 1e-12), 1e12)
        if abs(precision / before - 1) < 1e-5:
            break
    return precision


def _best_held_out(
    fit: FitContext, start: Laplace, by_evidence: Callable[[float], LayerGaussians] | None
) -> LayerGaussians:
    """A search from ``start``, in steps that make the posterior about three times as narrow or wide."""
    first = start.learned
    assert first
    batches = fit.cached_batches(start, held_out=True)
    worthwhile = max(1e-3, 1 / max(1, sum(observations_in(each, PIXELS_PER_OBSERVATION) for each in batches)))

    def narrowed(steps: int) -> LayerGaussians:
        factor = 10 ** (steps / 2)
        if by_evidence and factor <= first.pixels_per_observation:
            return by_evidence(first.pixels_per_observation / factor)
        base = by_evidence(1) if by_evidence else first
        return replace(
            base,
            prior_precision=base.prior_precision * factor / first.pixels_per_observation * base.pixels_per_observation,
        )

    nll = cache(lambda steps: _nll(fit, batches, replace(start, learned=narrowed(steps))))
    plain = _nll(fit, batches, replace(start, learned=replace(first, prior_precision=_NO_NOISE)))
    steps = 0
    while steps < 30 and (
        not nll(steps) <= plain + 1e-3 * abs(plain) + 1e-6 or nll(steps + 1) < nll(steps) - worthwhile
    ):
        steps += 1
    while -8 < steps <= 0 and nll(steps - 1) < nll(steps) - worthwhile:
        steps -= 1
    return narrowed(steps)


def _nll(fit: FitContext, batches: Sequence[CachedBatch], candidate: Laplace) -> float:
    """The batches were cached under another prior, so the candidate's noise is put in the place of theirs."""
    learned = candidate.learned
    assert learned

    @cache
    def value(draw: int, site: int | None) -> Tensor:
        noise = learned.coefficients if site is None else Shifts(learned, site, 0)
        return noise.sample(range(draw, draw + 1))[0]

    def value_of(draw: int, noise: Noise) -> Tensor:
        return value(draw, noise.site if isinstance(noise, Shifts) else None)

    draws = range(candidate.distinct_draws or _SEARCH_DRAWS)
    with torch.no_grad():
        outputs = [torch.stack([batch.outputs(partial(value_of, draw)) for draw in draws]) for batch in batches]
    return fit.nll([Maps(each, basis=candidate.basis) for each in outputs], [each.targets for each in batches])
