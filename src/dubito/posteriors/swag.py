"""SWA-Gaussian (Maddox et al., 2019): a Gaussian fitted to the iterates of SGD, from the trained weights on."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import FitContext, Sampling
from dubito.core.records import record
from dubito.core.seeds import generator
from dubito.optim.descent import descend
from dubito.posteriors.parts.trainer import Tensors, Trained, Trainer, fresh_leaves, sizes_of
from dubito.posteriors.parts.weights import Gaussian, injected, paired_normals

_BURN_IN, _MOMENTUM = 0.2, 0.9
_STEP_SHARE = 0.1  # of one over the steepest curvature


@record("swag_moments")
@dataclass(frozen=True, eq=False)
class Moments:
    """For each tensor in ``names``: the mean and std of its iterates, and (K, *) deviations of the last K of them.

    Draws have the covariance ``scale * (diag(std^2) + D^T D / (K - 1))``, where D holds the deviations.
    """

    names: Sequence[str]
    means: Sequence[Tensor]
    stds: Sequence[Tensor]
    deviations: Sequence[Tensor]
    scale: float

    @classmethod
    def of(cls, iterates: Iterable[Tensors], rank: int, scale: float) -> Self:
        """In one pass. As in the paper, an iterate's deviation is from the running mean up to and including it."""
        means, squares, latest = dict[str, Tensor](), dict[str, Tensor](), deque[Tensors](maxlen=rank)
        for count, iterate in enumerate(iterates, 1):
            deviations = {}
            for name, value in iterate.items():
                # Welford's update, since the mean square less the squared mean would cancel in float32.
                step = value.detach() - means.get(name, 0)
                means[name] = means.get(name, 0) + step / count
                deviations[name] = value.detach() - means[name]
                squares[name] = squares.get(name, 0) + step * deviations[name]
            latest.append(deviations)
        stds = [(each / count).sqrt() for each in squares.values()]
        stacks = [torch.stack([each[name] for each in latest]) for name in means]
        return cls(list(means), list(means.values()), stds, stacks, scale)

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        noises = {name: _Draws(self, site, sampling.seed) for site, name in enumerate(self.names)}
        return injected(model, noises, sampling)


@dataclass(frozen=True, eq=False)
class _Draws:
    """Of one tensor, by equation 1 of the paper. All tensors share the K normal values that mix the deviations."""

    moments: Moments
    site: int
    seed: int

    def sample(self, draws: range) -> Tensor:
        moments, site, root = self.moments, self.site, math.sqrt(self.moments.scale)
        deviations = moments.deviations[site]
        diagonal = Gaussian("", moments.means[site], root * moments.stds[site], (self.seed, 1 + site))
        mix = paired_normals(deviations.new_empty(len(deviations)), draws, (self.seed, 0))
        return diagonal.sample(draws) + torch.tensordot(mix * root / math.sqrt(len(deviations) - 1), deviations, 1)

    def describe(self) -> str:
        name, rank = self.moments.names[self.site], len(self.moments.deviations[self.site])
        return f"a Gaussian over {name}, diagonal plus rank {rank}"


@dataclass(frozen=True, kw_only=True)
class SWAG(Trained):
    """SGD runs at a constant rate, under a prior around the trained weights that is as wide as they are large.

    The spread grows with ``learning_rate``, whose default follows the curvature of the loss.

    Attributes:
        snapshots: The iterates that count. They are evenly spaced, after the first fifth of the steps.
        rank: How many of the last snapshots make the low-rank part of the covariance.
        scale: The factor on the covariance. The paper halves it, since both parts hold each weight's variance.
    """

    steps: int = 500
    snapshots: int = 40
    rank: int = 20
    scale: float = 0.5
    learned: Moments | None = field(default=None, repr=False)

    name: ClassVar[str] = "swag"
    positive_options: ClassVar = (*Trained.positive_options, "scale")

    def check(self, model: nn.Module) -> None:
        super().check(model)
        for name, value in (("steps", self.steps), ("snapshots", self.snapshots), ("rank", self.rank)):
            if not isinstance(value, int) or value < 2:
                raise DubitoError(f"{name} is {value!r}; give a whole number of at least 2.")

    def fitted(self, fit: FitContext) -> Self:
        iterates, usable = self._iterates(*self.trainer(fit)), self.steps - int(_BURN_IN * self.steps)
        count = min(self.snapshots, usable)
        gap = usable // count
        snapshots = islice(iterates, self.steps - 1 - gap * (count - 1), None, gap)
        return replace(self, learned=Moments.of(snapshots, self.rank, self.scale))

    def _iterates(self, trainer: Trainer, names: Sequence[str]) -> Iterator[Tensors]:
        """The weights after each step, in tensors that the next step overwrites."""
        sizes, tensors = sizes_of(trainer.fit.model, names), fresh_leaves(trainer.fit.model, names)
        anchored_loss, rng = trainer.anchored_loss(tensors, sizes), generator(0)

        def loss(picked: list[int]) -> Tensor:
            # The spread comes from the noise of small batches, and a loader's large ones would give next to none.
            return anchored_loss(picked, trainer.resampled(picked, rng, trainer.examples_a_step))

        rate = self.learning_rate or _STEP_SHARE / trainer.steepest_curvature(tensors, sizes)
        optimizer = torch.optim.SGD(tensors.values(), rate, _MOMENTUM)
        return (tensors for _ in descend(optimizer, trainer.picks(0), loss, self.name))
