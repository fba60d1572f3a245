"""Draws of a variational model's own latent."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import count
from typing import ClassVar

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import Posterior, Sampling
from dubito.nn.latent import Latent, latent_at
from dubito.posteriors.parts.weights import Gaussian


@dataclass(frozen=True)
class LatentDraws(Posterior):
    """The epistemic uncertainty is then what the encoder leaves open about this image, not about the weights."""

    name: ClassVar[str] = "latent"

    def check(self, model: nn.Module) -> None:
        if not any(isinstance(each, Latent) for each in model.modules()):
            raise DubitoError("The method 'latent' needs a model with a dubito.nn.Latent layer, such as a VAE.")

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        sites = count()

        def drawn(layer: nn.Module, args: tuple[Tensor], mean: Tensor) -> Tensor:
            zeros = torch.zeros(mean.shape[1:], dtype=mean.dtype, device=mean.device)
            return latent_at(
                args[0], sampling.inject(Gaussian("the latent", zeros, zeros + 1, (sampling.seed, next(sites))))
            )

        with ExitStack() as hooks:
            for layer in model.modules():
                if isinstance(layer, Latent):
                    hooks.enter_context(layer.register_forward_hook(drawn))
            yield
