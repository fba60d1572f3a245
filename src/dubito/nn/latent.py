"""The Gaussian latent of a variational model."""

import torch
from torch import Tensor, nn


class Latent(nn.Module):
    """Takes (..., 2 D) means and log variances. It returns a sample in training mode, and otherwise the means.

    ``dubito.wrap(model, task, "latent")`` draws it at prediction time.
    """

    def forward(self, moments: Tensor) -> Tensor:
        mean = moments.chunk(2, -1)[0]
        return latent_at(moments, torch.randn_like(mean)) if self.training else mean


def latent_at(moments: Tensor, normals: Tensor) -> Tensor:
    mean, log_var = moments.chunk(2, -1)
    return mean + (log_var / 2).exp() * normals


def log_density_ratio(moments: Tensor, normals: Tensor) -> Tensor:
    """ln p(z) - ln q(z) at the sample ``latent_at(moments, normals)``, under a standard normal prior."""
    return (normals.square() + moments.chunk(2, -1)[1] - latent_at(moments, normals).square()).sum(-1) / 2


def latent_divergence(moments: Tensor) -> Tensor:
    """KL(q || the standard normal), summed over the last axis."""
    mean, log_var = moments.chunk(2, -1)
    return (mean.square() + log_var.exp() - 1 - log_var).sum(-1) / 2
