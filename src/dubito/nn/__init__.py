"""Layers, priors and losses. They also work alone, in your own training loop."""

from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.nn.bayes import (
    BayesConv1d,
    BayesConv2d,
    BayesConv3d,
    BayesConvTranspose1d,
    BayesConvTranspose2d,
    BayesConvTranspose3d,
    BayesLayer,
    BayesLinear,
    to_bayesian,
)
from dubito.nn.concrete import ConcreteDropout
from dubito.nn.latent import Latent
from dubito.nn.losses import (
    class_nll,
    gaussian_nll,
    laplace_nll,
    masked_mean,
    median_frequency_weights,
    noisy_logit_nll,
    overlap_loss,
)
from dubito.nn.priors import GaussianPrior, ScaleMixturePrior
from dubito.nn.task_weights import LearnedTaskWeights

__all__ = [
    "BayesConv1d",
    "BayesConv2d",
    "BayesConv3d",
    "BayesConvTranspose1d",
    "BayesConvTranspose2d",
    "BayesConvTranspose3d",
    "BayesLinear",
    "ConcreteDropout",
    "GaussianPrior",
    "Latent",
    "LearnedTaskWeights",
    "ScaleMixturePrior",
    "class_nll",
    "gaussian_nll",
    "laplace_nll",
    "masked_mean",
    "median_frequency_weights",
    "noisy_logit_nll",
    "overlap_loss",
    "penalty",
    "to_bayesian",
]


def penalty(model: nn.Module) -> Tensor:
    """The KL term of all Bayes and concrete layers, in nats. Add ``penalty(model) / N`` to a mean NLL over N data."""
    terms = [each.penalty() for each in model.modules() if isinstance(each, (BayesLayer, ConcreteDropout))]
    if not terms:
        raise DubitoError("The model has no Bayes or concrete layers; convert it first, as with to_bayesian.")
    return sum(terms[1:], terms[0])
