"""Layers with a Gaussian over each weight, for Bayes by Backprop (Blundell et al., 2015).

Each is the torch layer of the same name, whose ``weight`` and ``bias`` are the means. Like dropout, the noise is on
in training mode and off in evaluation mode.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import LAYERS, channel_axis, copied, layers_in, swapped, typical_size
from dubito.core.torch_internals import parameter_table
from dubito.nn.priors import GaussianPrior, Prior

ESTIMATORS = ("local", "flipout", "weights")


def check_estimator(estimator: str | None) -> None:
    if estimator not in (None, *ESTIMATORS):
        raise DubitoError(f"estimator is {estimator!r}; use {', '.join(map(repr, ESTIMATORS))}.")


class BayesLayer(nn.Module):
    """A layer with Gaussian weights. It takes the arguments of its torch layer, and these.

    Args:
        prior: By default a standard normal.
        estimator: ``"local"`` samples each output (Kingma et al., 2015), ``"flipout"`` flips the signs of one weight
            sample for each example (Wen et al., 2018), and ``"weights"`` shares one sample over the batch. By default
            linear layers are local and convolutions use Flipout, which keeps the correlation between pixels.
        spread: The initial standard deviation of each weight, as a share of its size.
    """

    always_on = False

    def __init__(
        self, *args: Any, prior: Prior | None = None, estimator: str | None = None, spread: float = 0.1, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self._add_noise(prior, estimator, spread, centred=False)

    def _add_noise(self, prior: Prior | None, estimator: str | None, spread: float, centred: bool) -> None:
        check_estimator(estimator)
        if not spread > 0:
            raise DubitoError(f"spread is {spread}; give a share above 0.")
        self.estimator = estimator or ("local" if isinstance(self, nn.Linear) else "flipout")
        self.prior = prior or GaussianPrior()
        self.noisy = [name for name in ("weight", "bias") if getattr(self, name) is not None]
        floor = typical_size(self.get_parameter("weight")) / 10
        for name in self.noisy:
            mean = getattr(self, name).detach()
            std = spread * mean.abs().clamp(min=floor)
            self.register_parameter(f"{name}_rho", nn.Parameter(std + (-(-std).expm1()).log()))
            self.register_buffer(f"{name}_centre", mean.clone() if centred else None)

    def stds(self) -> dict[str, Tensor]:
        """The standard deviations of ``weight``, and of ``bias`` if there is one."""
        return {name: F.softplus(getattr(self, f"{name}_rho")) for name in self.noisy}

    def penalty(self) -> Tensor:
        """KL(posterior || prior) in nats."""
        divergences = []
        for name, std in self.stds().items():
            mean, centre = getattr(self, name), getattr(self, f"{name}_centre")
            divergences.append(self.prior.divergence(mean if centre is None else mean - centre, std))
        return torch.stack(divergences).sum()

    def forward(self, features: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        plain = super().forward
        if not (self.training or self.always_on):
            return plain(features, *args, **kwargs)

        def layer(inputs: Tensor, weights: dict[str, Tensor]) -> Tensor:
            with swapped(self, weights):
                return plain(inputs, *args, **kwargs)

        stds = self.stds()
        if self.estimator == "local":
            variance = layer(features.square(), {name: std.square() for name, std in stds.items()})
            return torch.addcmul(layer(features, {}), variance.clamp(min=1e-16).sqrt(), torch.randn_like(variance))
        shifts = {name: std * torch.randn_like(std) for name, std in stds.items()}
        if self.estimator == "weights":
            return layer(features, {name: getattr(self, name) + shift for name, shift in shifts.items()})
        shifted = layer(features * self._signs(features, stds["weight"]), shifts)
        return torch.addcmul(layer(features, {}), shifted, self._signs(shifted, stds["weight"]))

    def _signs(self, values: Tensor, like: Tensor) -> Tensor:
        """A random sign for each example and channel. Made from a trained tensor, they are never cached by ``fit``."""
        kept = (0, channel_axis(self) % values.ndim)
        shape = [size if axis in kept else 1 for axis, size in enumerate(values.shape)]
        return like.new_empty(shape).bernoulli_(0.5) * 2 - 1


class BayesLinear(BayesLayer, nn.Linear):  # type: ignore[misc]
    pass


class BayesConv1d(BayesLayer, nn.Conv1d):  # type: ignore[misc]
    pass


class BayesConv2d(BayesLayer, nn.Conv2d):  # type: ignore[misc]
    pass


class BayesConv3d(BayesLayer, nn.Conv3d):  # type: ignore[misc]
    pass


class BayesConvTranspose1d(BayesLayer, nn.ConvTranspose1d):  # type: ignore[misc]
    pass


class BayesConvTranspose2d(BayesLayer, nn.ConvTranspose2d):  # type: ignore[misc]
    pass


class BayesConvTranspose3d(BayesLayer, nn.ConvTranspose3d):  # type: ignore[misc]
    pass


def to_bayesian(
    model: nn.Module,
    where: str | Sequence[str] = "",
    *,
    prior: Prior | None = None,
    estimator: str | None = None,
    spread: float = 0.1,
) -> nn.Module:
    """Return a Bayesian copy of a trained model, with the trained weights as means (MOPED: Krishnan et al., 2020).

    Args:
        where: Names or patterns of the modules to convert; by default the whole model.
        prior: By default a Gaussian around each trained weight, whose std is the RMS of its layer's weights.
    """
    model = copied(model)
    for layer in layers_in(model, where).values():
        if "weight" not in parameter_table(layer) or isinstance(layer, BayesLayer):
            continue
        # The two cheaper estimators need a layer that is linear in its weights, which a subclass may not be.
        is_plain = any(type(layer).forward is each.forward for each in LAYERS)
        layer.__class__ = _bayesian_type(type(layer))
        assert isinstance(layer, BayesLayer)
        around_trained = GaussianPrior(typical_size(layer.get_parameter("weight")))
        layer._add_noise(prior or around_trained, estimator if is_plain else "weights", spread, centred=prior is None)
    return model


def _bayesian_type(layer: type) -> type[BayesLayer]:
    ready = (each for each in BayesLayer.__subclasses__() if each.__bases__ == (BayesLayer, layer))
    return next(ready, None) or type(f"Bayes{layer.__name__}", (BayesLayer, layer), {})
