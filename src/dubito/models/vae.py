"""Variational autoencoders (Kingma and Welling, 2014), and the importance-weighted bound (Burda et al., 2016)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.maps import cropped
from dubito.core.seeds import seeded
from dubito.nn.latent import Latent, latent_at, latent_divergence, log_density_ratio
from dubito.nn.losses import gaussian_nll

Shape = tuple[int, ...]

_DECODED_AT_ONCE = 4_000_000  # values
_LEAST_LOG_VAR = 2 * math.log(1 / 255)


class VAE(nn.Module):
    """A VAE of (B, *``shape``) images in 0..1. Calling it gives each pixel's mean and then its log variance.

    Args:
        shape: (channels, H, W).
        width: The size of the hidden layers. A convolutional model starts with an eighth as many channels.
        likelihood: ``"gaussian"`` with a learned variance for each pixel, or ``"bernoulli"`` for black and white.
        samples: The number of samples in the importance-weighted bound that it trains on. With 1 that is the ELBO.
    """

    def __init__(
        self,
        shape: Sequence[int],
        latents: int = 32,
        width: int = 256,
        convolutional: bool = True,
        likelihood: str = "gaussian",
        samples: int = 1,
    ) -> None:
        super().__init__()
        if len(shape) != 3 or likelihood not in ("gaussian", "bernoulli"):
            raise DubitoError(
                f"shape is {tuple(shape)} and likelihood {likelihood!r}; give (channels, H, W), and "
                "'gaussian' or 'bernoulli'."
            )
        self.shape, self.is_binary = tuple(shape), likelihood == "bernoulli"
        self.config: dict[str, Any] = {"shape": list(shape), "latents": latents, "width": width}
        self.config |= {"convolutional": convolutional, "likelihood": likelihood, "samples": samples}
        outputs = (shape[0] * (1 if self.is_binary else 2), *shape[1:])
        build = _convolutional if convolutional else _dense
        self.to_moments, self.decoder = build(self.shape, outputs, latents, width)
        self.latent = Latent()

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat(self._pixels(self.latent(self.encode(images))), 1)

    def encode(self, images: Tensor) -> Tensor:
        """(B, 2 latents): the means, then the log variances."""
        if images.shape[1:] != self.shape:
            raise DubitoError(f"The images have shape {tuple(images.shape)}; this VAE takes (B, {str(self.shape)[1:]}.")
        return self.to_moments(images)

    def decode(self, latents: Tensor) -> Tensor:
        """The mean image of each (N, latents) code."""
        return self._pixels(latents)[0]

    @torch.no_grad()
    def sample(self, count: int, seed: int = 0) -> Tensor:
        like = next(self.parameters())
        with seeded(seed):
            return self.decode(like.new_empty(count, self.config["latents"]).normal_()).clamp(0, 1)

    def elbo(self, images: Tensor) -> Tensor:
        """The (B,) evidence lower bound in nats, from one sample and the exact KL."""
        moments = self.encode(images)
        latents = latent_at(moments, torch.randn_like(moments.chunk(2, 1)[0]))
        return self._log_likelihood(images, latents[None])[0] - latent_divergence(moments)

    def bound(self, images: Tensor, samples: int) -> Tensor:
        """(B,) nats: a lower bound on ln p(image) that reaches it as the ``samples`` grow."""
        moments, log_weights = self.encode(images), []
        for part in torch.arange(samples).split(max(1, _DECODED_AT_ONCE // images.numel())):
            normals = moments.new_empty(len(part), len(images), self.config["latents"]).normal_()
            log_likelihoods = self._log_likelihood(images, latent_at(moments, normals))
            log_weights.append(log_likelihoods + log_density_ratio(moments, normals))
        return torch.cat(log_weights).logsumexp(0) - math.log(samples)

    @torch.no_grad()
    def anomaly(self, images: Tensor, samples: int = 16, seed: int = 0) -> Tensor:
        """(B,) minus the bound, in nats for each value. An image plainer than the training ones can score low."""
        with seeded(seed):
            return -self.bound(images, samples) / math.prod(self.shape)

    def loss(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the batch size. A Bernoulli model first draws each pixel as black or white."""
        images = images.clamp(0, 1).bernoulli() if self.is_binary else images
        bounds = self.elbo(images) if self.config["samples"] == 1 else self.bound(images, self.config["samples"])
        return -bounds.sum(), bounds.new_tensor(len(images))

    def _decoded(self, latents: Tensor) -> Tensor:
        return cropped(self.decoder(latents), self.shape[1:]).float()

    def _pixels(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        decoded = self._decoded(latents)
        if self.is_binary:
            return decoded.sigmoid(), F.logsigmoid(decoded) + F.logsigmoid(-decoded)
        mean, log_var = decoded.chunk(2, 1)
        # Without a floor on the variance, the likelihood of a flat background would grow without bound.
        return mean + 0.5, _LEAST_LOG_VAR + F.softplus(log_var - 3 - _LEAST_LOG_VAR)

    def _log_likelihood(self, images: Tensor, latents: Tensor) -> Tensor:
        """(K, B) values of ln p(image | code), for (K, B, latents) codes."""
        if self.is_binary:
            logits = self._decoded(latents.flatten(0, 1)).unflatten(0, latents.shape[:2])
            return (logits * images - F.softplus(logits)).flatten(2).sum(2)
        mean, log_var = (each.unflatten(0, latents.shape[:2]) for each in self._pixels(latents.flatten(0, 1)))
        return -gaussian_nll(mean, log_var, images).flatten(2).sum(2)


def _dense(shape: Shape, outputs: Shape, latents: int, width: int) -> tuple[nn.Module, nn.Module]:
    def layers(before: int, after: int) -> list[nn.Module]:
        return [nn.Linear(before, width), nn.SiLU(), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, after)]

    encoder = nn.Sequential(nn.Flatten(), *layers(math.prod(shape), 2 * latents))
    return encoder, nn.Sequential(*layers(latents, math.prod(outputs)), nn.Unflatten(1, outputs))


def _convolutional(shape: Shape, outputs: Shape, latents: int, width: int) -> tuple[nn.Module, nn.Module]:
    """The encoder halves the image until the shorter side is under 12."""
    halvings = max(1, int(math.log2(min(shape[1:]) / 6)))
    channels = [max(4, width // 8) * min(2**level, 4) for level in range(halvings)]
    bottom = (channels[-1], *(math.ceil(length / 2**halvings) for length in shape[1:]))
    down: list[nn.Module] = []
    up: list[nn.Module] = []
    for level, after in enumerate(channels):
        down += [nn.Conv2d(channels[level - 1] if level else shape[0], after, 3, 2, 1), nn.SiLU()]
        up = [nn.SiLU(), nn.ConvTranspose2d(after, channels[level - 1] if level else outputs[0], 4, 2, 1), *up]
    down += [nn.Flatten(), nn.Linear(math.prod(bottom), width), nn.SiLU(), nn.Linear(width, 2 * latents)]
    up = [nn.Linear(latents, width), nn.SiLU(), nn.Linear(width, math.prod(bottom)), nn.Unflatten(1, bottom), *up]
    return nn.Sequential(*down), nn.Sequential(*up)
