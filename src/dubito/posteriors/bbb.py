"""Bayes by Backprop (Blundell et al., 2015): an independent Gaussian over each weight."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import ClassVar, Self

from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import copied, tensors_in
from dubito.core.protocols import FitContext, Sampling
from dubito.core.records import record
from dubito.core.torch_internals import unintercepted
from dubito.nn.bayes import BayesLayer, check_estimator, to_bayesian
from dubito.nn.priors import GaussianPrior, Prior, ScaleMixturePrior
from dubito.posteriors.parts.trainer import Trained, sizes_of, train_converted, widened
from dubito.posteriors.parts.weights import Gaussian, injected

_PRIORS: dict[str, Prior | None] = {"trained": None, "gaussian": GaussianPrior(), "mixture": ScaleMixturePrior()}
_STD_RATE = 0.05  # a step changes a standard deviation by about this share


@record("weight_gaussians")
@dataclass(frozen=True, eq=False)
class WeightGaussians:
    names: Sequence[str]
    means: Sequence[Tensor]
    stds: Sequence[Tensor]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        """Those of its Bayes layers."""
        names = {tensor: name for name, tensor in tensors_in(model).items()}
        layers = [each for each in model.modules() if isinstance(each, BayesLayer)]
        stds = {getattr(layer, part): std for layer in layers for part, std in layer.stds().items()}
        return cls(
            [names[mean] for mean in stds], [mean.detach() for mean in stds], [s.detach() for s in stds.values()]
        )


@dataclass(frozen=True, kw_only=True)
class BayesByBackprop(Trained):
    """A model that has Bayes layers of its own needs no ``fit``.

    Attributes:
        prior: ``"trained"`` is around the trained weights, and as wide as they are large. ``"gaussian"`` is the
            standard normal and ``"mixture"`` the default ``ScaleMixturePrior``.
        estimator: Of the gradient; see ``BayesLayer``, also for ``spread``.
    """

    prior: str = "trained"
    estimator: str | None = None
    spread: float = 0.1
    learned: WeightGaussians | None = field(default=None, repr=False)

    name: ClassVar[str] = "bbb"
    positive_options: ClassVar = (*Trained.positive_options, "spread")

    def check(self, model: nn.Module) -> None:
        super().check(model)
        if self.prior not in _PRIORS:
            raise DubitoError(f"prior is {self.prior!r}; use {', '.join(map(repr, _PRIORS))}.")
        check_estimator(self.estimator)

    def learns(self, model: nn.Module) -> bool:
        return not any(isinstance(each, BayesLayer) for each in model.modules())

    def fitted(self, fit: FitContext) -> Self:
        if not self.learns(fit.model):
            return self
        layers = list(self.layers(fit))
        model = to_bayesian(
            widened(copied(fit.model)),
            layers,
            prior=_PRIORS[self.prior],
            estimator=self.estimator,
            spread=self.spread,
        )
        if self.learns(model):
            raise DubitoError(
                f"The weights of {layers[-1]!r} are computed from others; choose other layers with where=."
            )
        own = tensors_in(model)
        sizes = sizes_of(model, WeightGaussians.of(model).names)
        rates = {own[f"{name}_rho"]: _STD_RATE for name in sizes}
        train_converted(fit, self, model, {own[name]: size for name, size in sizes.items()}, rates)
        return replace(self, learned=WeightGaussians.of(model))

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        with unintercepted():
            weights = self.learned or WeightGaussians.of(model)
        each = enumerate(zip(weights.names, weights.means, weights.stds, strict=True))
        noises = {name: Gaussian(name, mean, std, (sampling.seed, site)) for site, (name, mean, std) in each}
        return injected(model, noises, sampling)
