"""CNP and NP (Garnelo et al., 2018), BNP (Lee et al., 2020), and their attentive forms (Kim et al., 2019)."""

import math
from collections.abc import Iterable
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from dubito.checkpoints.folder import MANIFEST, damaged, read_folder, write_folder
from dubito.core.errors import DubitoError
from dubito.core.maps import Maps
from dubito.core.prediction import RegressionPrediction
from dubito.core.seeds import seeded
from dubito.core.summary import RegressionSummary
from dubito.neural_processes.episodes import Episode, pixel_places
from dubito.neural_processes.networks import Decoder, SetEncoder, floored
from dubito.nn.losses import gaussian_nll
from dubito.optim.descent import minimise

KINDS = ("cnp", "np", "bnp", "canp", "anp", "banp")
_TRAINING_DRAWS, _DRAWS_AT_ONCE = 4, 10


class NeuralProcess(nn.Module):
    """A neural process on (B, N, ``x_size``) points with (B, N, ``y_size``) values. Scale both to about 1.

    No predicted standard deviation is below 0.1, as in the published models.

    Args:
        kind: ``"cnp"`` has no draws, ``"np"`` draws a latent, and ``"bnp"`` bootstraps its context. ``"canp"``,
            ``"anp"`` and ``"banp"`` are the same with attention.
    """

    def __init__(self, kind: str = "banp", x_size: int = 1, y_size: int = 1, width: int = 128) -> None:
        super().__init__()
        if kind not in KINDS or width % 8:
            raise DubitoError(
                f"kind is {kind!r} and width {width}; use one of {', '.join(KINDS)}, and a multiple of 8."
            )
        self.config: dict[str, Any] = {"kind": kind, "x_size": x_size, "y_size": y_size, "width": width}
        attentive, self.has_latent, self.bootstraps = "a" in kind, kind in ("np", "anp"), kind[0] == "b"
        self.first = SetEncoder(x_size, y_size, width, width, attentive, by_place=attentive)
        self.second = SetEncoder(x_size, y_size, width, width * (1 + self.has_latent), attentive)
        self.decoder = Decoder(x_size, y_size, width, self.bootstraps)

    def fit(
        self, episodes: Iterable[Episode], steps: int = 5000, *, learning_rate: float = 1e-3, seed: int = 0
    ) -> Self:
        """Train in place, by Adam on a cosine schedule."""
        optimizer = torch.optim.Adam(self.parameters(), learning_rate, fused=True)
        with seeded(seed), torch.enable_grad():
            minimise(optimizer, islice(episodes, steps), self.loss, "the neural process", steps)
        return self

    def loss(self, episode: Episode) -> Tensor:
        """The mean loss in nats a point, over the context and the targets."""
        x, y = self._checked(episode.x, episode.y)
        given = x[:, : episode.context], y[:, : episode.context]
        if self.has_latent:
            prior, posterior = self._latent(*given), self._latent(x, y)
            latents = posterior.rsample(torch.Size([_TRAINING_DRAWS]))
            fit = _log_density(self.decoder(x, [self.first(*given, x), latents]), y).sum(2)
            log_weights = fit + (prior.log_prob(latents) - posterior.log_prob(latents)).sum((2, 3))
            return -_log_mean(log_weights).mean() / x.shape[1]
        codes = self._codes(*given, x)
        loss = -_log_density(self.decoder(x, codes), y).mean()
        if self.bootstraps:
            drawn = self.decoder(x, codes + self._codes(given[0], self.bootstrapped(*given, _TRAINING_DRAWS), x))
            loss = loss - _log_mean(_log_density(drawn, y)).mean()
        return loss

    @torch.no_grad()
    def predict(
        self, context_x: Any, context_y: Any, x: Any, *, samples: int = 30, seed: int = 0
    ) -> RegressionPrediction:
        """The mean and the variances at the (B, M, x_size) points ``x``, each of shape (B, y_size, M)."""
        given, places = self._checked(context_x, context_y), self._checked(x, None)[0]
        if len(places) != len(given[0]) or samples < 1:
            raise DubitoError(
                f"There are {len(given[0])} contexts, {len(places)} sets of points and {samples} samples; give "
                "as many of the first two, and at least one sample."
            )
        summary = RegressionSummary((len(places), given[1].shape[2], places.shape[1]), places)
        for mean, std in self._draws(*given, places, samples, seed):
            summary.add(Maps(torch.cat([mean, 2 * std.log()], 3).mT))
        return summary.result()

    def complete(self, images: Tensor, seen: Tensor, **options: int) -> RegressionPrediction:
        """Predict (B, C, H, W) images from the pixels in the (H, W) mask ``seen``. The options are ``predict``'s."""
        if images.ndim != 4 or seen.shape != images.shape[2:]:
            raise DubitoError(
                f"The images have shape {tuple(images.shape)} and seen {tuple(seen.shape)}; give (B, C, H, W) "
                "and (H, W)."
            )
        places, picked = pixel_places(images.shape[2:]).expand(len(images), -1, -1), seen.flatten().bool().cpu()
        flat = self.predict(places[:, picked], images.flatten(2).mT[:, picked], places, **options)
        return flat.map(lambda values: values.unflatten(2, images.shape[2:]))

    @torch.no_grad()
    def log_likelihood(self, episode: Episode, *, samples: int = 50, seed: int = 0) -> float:
        """The mean log density of the episode's targets, without its context, under the mixture of the draws."""
        (x, y), count = self._checked(episode.x, episode.y), episode.context
        draws = self._draws(x[:, :count], y[:, :count], x[:, count:], samples, seed)
        return float(_log_mean(torch.cat([_log_density(each, y[:, count:]) for each in draws])).mean())

    def save(self, folder: str | PathLike[str], *, overwrite: bool = False) -> None:
        if Path(folder, MANIFEST).exists() and not overwrite:
            raise DubitoError(f"{folder} holds a saved model; give another folder, or overwrite=True to replace it.")
        write_folder(Path(folder), {"neural_process": self.config}, self.state_dict())

    @classmethod
    def load(cls, folder: str | PathLike[str]) -> Self:
        settings, tensors = read_folder(Path(folder))
        try:
            with torch.device("meta"):
                process = cls(**settings["neural_process"])
            process.load_state_dict(tensors, assign=True)
        except (KeyError, TypeError, RuntimeError) as error:
            raise damaged(Path(folder), error) from error
        return process

    def _draws(self, x: Tensor, y: Tensor, places: Tensor, samples: int, seed: int) -> Iterable[tuple[Tensor, Tensor]]:
        """(S, B, M, y_size) means and standard deviations, a few draws at a time."""
        codes = self._codes(x, y, places)
        if not (self.has_latent or self.bootstraps):
            mean, std = self.decoder(places, codes)
            yield mean[None], std[None]
            return
        for start in range(0, samples, _DRAWS_AT_ONCE):
            count = min(_DRAWS_AT_ONCE, samples - start)
            with seeded(seed, start):
                if self.has_latent:
                    drawn = [codes[0], self._latent(x, y).sample(torch.Size([count]))]
                else:
                    drawn = codes + self._codes(x, self.bootstrapped(x, y, count), places)
            yield self.decoder(places, drawn)

    def _codes(self, x: Tensor, y: Tensor, places: Tensor) -> list[Tensor]:
        return [self.first(x, y, places), self.second(x, y, places)]

    def _latent(self, x: Tensor, y: Tensor) -> Normal:
        mean, spread = self.second(x, y, x).chunk(2, -1)
        return Normal(mean, floored(spread.sigmoid()), validate_args=False)

    @torch.no_grad()
    def bootstrapped(self, x: Tensor, y: Tensor, draws: int) -> Tensor:
        """(S, B, N, y_size) new values for the context: a fit to resampled pairs, plus its resampled residuals."""
        pairs, residuals = torch.randint(x.shape[1], (2, draws, *x.shape[:2], 1), device=x.device)
        mean, std = self.decoder(x, self._codes(x[None].take_along_dim(pairs, 2), y[None].take_along_dim(pairs, 2), x))
        errors = ((y - mean) / std).take_along_dim(residuals, 2)
        return mean + std * (errors - errors.mean(2, keepdim=True))

    def _checked(self, x: Any, y: Any) -> tuple[Tensor, Tensor]:
        x = torch.as_tensor(x).to(self.decoder.from_places.weight)
        x_size, y_size = self.config["x_size"], self.config["y_size"]
        values = x.new_zeros(*x.shape[:-1], y_size) if y is None else torch.as_tensor(y).to(x)
        if x.ndim != 3 or x.shape[2] != x_size or values.shape != (*x.shape[:2], y_size):
            raise DubitoError(
                f"The points have shape {tuple(x.shape)} and their values {tuple(values.shape)}; give "
                f"(B, N, {x_size}) and (B, N, {y_size})."
            )
        if not x.numel():
            raise DubitoError(f"The {'set of points' if y is None else 'context'} is empty; give at least one point.")
        if not (x.isfinite().all() and values.isfinite().all()):
            raise DubitoError("The points or their values hold NaN or infinity; leave those points out.")
        return x, values


def _log_density(decoded: tuple[Tensor, Tensor], y: Tensor) -> Tensor:
    mean, std = decoded
    return -gaussian_nll(mean, 2 * std.log(), y).sum(-1)


def _log_mean(log_values: Tensor) -> Tensor:
    return log_values.logsumexp(0) - math.log(len(log_values))
