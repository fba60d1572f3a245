"""Training some of a model's tensors on lessons, without touching the model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from dubito.core.errors import DivergedError, DubitoError
from dubito.core.labels import known
from dubito.core.modules import tensors_in, typical_size
from dubito.core.protocols import CachedBatch, FitContext, Noise, Posterior
from dubito.core.seeds import RandomFunctions, generator, unwatched
from dubito.posteriors.parts.layers import Where, check_where
from dubito.posteriors.parts.weights import Listed

Tensors = Mapping[str, Tensor]

PIXELS_PER_OBSERVATION = 1024
_STEP_EXAMPLES, _STEP_MAPS = 32, 2
_BLOWN_UP = 1e4  # times the first loss


@dataclass(frozen=True, kw_only=True)
class Trained(Posterior):
    """The options of every method that trains, starting from the model's weights.

    Attributes:
        where: The layers that train; see ``Where``. Normalisation and all other layers stay as they are.
        steps: Of the optimizer, each on at least 32 examples or 2 maps.
        learning_rate: By default it follows the size of the weights.
        pixels_per_observation: Neighbouring pixels say much the same, so this many count as one against the prior.
    """

    where: Where = "head"
    steps: int = 300
    learning_rate: float | None = None
    pixels_per_observation: float = PIXELS_PER_OBSERVATION

    def check(self, model: nn.Module) -> None:
        check_where(model, self.where)
        check_positive(self, "steps", "learning_rate", "pixels_per_observation")

    def learns(self, model: nn.Module) -> bool:
        return True


def check_positive(posterior: Posterior, *names: str) -> None:
    for name in names:
        value = getattr(posterior, name)
        if value is not None and not (isinstance(value, (int, float)) and 0 < value < math.inf):
            raise DubitoError(f"{name} is {value!r}; give a number above 0.")


def observations_in(cached_batch: CachedBatch, pixels_per_observation: float) -> float:
    """Its targets, each counted once. Those of a map are counted in pixels."""
    count = float(known(cached_batch.targets).sum())
    return count * cached_batch.pixels / pixels_per_observation if cached_batch.pixels else count


@dataclass(frozen=True)
class Trainer:
    """``title`` names the run in progress reports and errors."""

    context: FitContext
    cached_batches: Sequence[CachedBatch]
    options: Trained
    title: str

    @cached_property
    def observations(self) -> float:
        counted = sum(observations_in(each, self.options.pixels_per_observation) for each in self.cached_batches)
        # However small a map is, it says as much as one label.
        return max(counted, sum(self.sizes))

    @cached_property
    def sizes(self) -> list[int]:
        return [len(each.targets) for each in self.cached_batches]

    def picks(self, seed: int) -> Iterator[list[int]]:
        """The lessons of each step, in a new order for each pass over them."""
        rng, order = generator(seed), list[int]()
        wanted = min(_STEP_MAPS if self.cached_batches[0].pixels else _STEP_EXAMPLES, sum(self.sizes))
        for step in range(self.options.steps):
            picked: list[int] = []
            while sum(self.sizes[index] for index in picked) < wanted:
                order = order or rng.permutation(len(self.cached_batches)).tolist()
                picked.append(order.pop())
            yield picked
            self.context.report(f"Training {self.title}", step + 1, self.options.steps)

    def outputs(self, index: int, tensors: Tensors) -> Tensor:
        def value_of(noise: Noise) -> Tensor:
            assert isinstance(noise, Listed)
            return tensors[noise.name].to(noise.values[0])

        return self.cached_batches[index].outputs(value_of)

    def nll(self, picked: Sequence[int], tensors: Tensors, counts: Sequence[Tensor] | None = None) -> Tensor:
        """The mean over these lessons' targets. ``counts`` say how often each example of each lesson is taken."""
        sums, total = [], 0
        for index in picked:
            targets = self.cached_batches[index].targets
            each = self.context.task.nll(self.outputs(index, tensors), targets).reshape(len(targets), -1).sum(1)
            sums.append((each if counts is None else each * counts[index].to(each)).sum())
            total += int(known(targets).sum())
        return torch.stack(sums).sum() / max(total, 1)

    def descend(
        self,
        optimizer: torch.optim.Optimizer,
        loss_of: Callable[[list[int]], Tensor],
        schedule: torch.optim.lr_scheduler.LRScheduler | None = None,
        seed: int = 0,
    ) -> Iterator[None]:
        """Yields after each step, before the schedule moves on."""
        limit, watch = math.inf, RandomFunctions()
        for step, picked in enumerate(self.picks(seed), 1):
            with unwatched(), watch if step == 1 or watch.was_needed else nullcontext():
                loss = loss_of(picked)
            if not abs(loss) < limit:
                cause = "the data or the model's output" if step == 1 else "learning_rate, which may be too high"
                raise DivergedError(
                    f"Training {self.title} diverged in step {step}: the loss became {loss.item():.3g}; check {cause}. "
                    "The predictor is as it was before."
                )
            limit = min(limit, _BLOWN_UP * (abs(loss.item()) + 10))
            with unwatched():
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            yield
            if schedule:
                schedule.step()

    def minimise(
        self, tensors: Tensors, rates: Mapping[str, float], loss_of: Callable[[list[int]], Tensor], seed: int = 0
    ) -> None:
        """Adam with a cosine schedule, at a rate for each tensor."""
        optimizer = torch.optim.Adam([{"params": [tensors[name]], "lr": rate} for name, rate in rates.items()])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.options.steps)
        for _ in self.descend(optimizer, loss_of, schedule, seed):
            pass

    def rates(self, sizes: Mapping[str, float], share: float = 0.02) -> dict[str, float]:
        """Steps of a ``share`` of the weights' size, and less where many layers move at once."""
        layers = len({name.rpartition(".")[0] for name in sizes})
        return {name: self.options.learning_rate or share * size / math.sqrt(layers) for name, size in sizes.items()}


def fresh_leaves(model: nn.Module, names: Sequence[str]) -> dict[str, Tensor]:
    """Copies to train, in at least float32."""
    own = tensors_in(model)
    wide = {name: torch.promote_types(own[name].dtype, torch.float32) for name in names}
    return {name: own[name].detach().to(wide[name], copy=True).requires_grad_() for name in names}


def sizes_of(model: nn.Module, names: Sequence[str]) -> dict[str, float]:
    """How large each tensor's values are. A bias is at least as large as its layer's weights."""
    own = tensors_in(model)
    sizes = {name: typical_size(own[name]) if own[name].any() or own[name].ndim > 1 else 0.0 for name in names}
    return {name: max(size, sizes.get(name.removesuffix("bias") + "weight", 0)) or 1.0 for name, size in sizes.items()}


def pull_towards(centres: Tensors, stds: Mapping[str, float], tensors: Tensors) -> Tensor:
    """Minus the log of a Gaussian prior, without its constant."""
    return torch.stack([(tensors[name] - centres[name]).square().sum() / (2 * stds[name] ** 2) for name in stds]).sum()


def resampled(sizes: Sequence[int], rng: np.random.Generator) -> Sequence[Tensor]:
    """How often each example is drawn, in as many draws with replacement as there are examples."""
    total = sum(sizes)
    return torch.from_numpy(np.bincount(rng.integers(total, size=total), minlength=total)).split(list(sizes))
