"""Training some of a model's tensors on cached batches, without touching the model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from dubito.core.labels import known
from dubito.core.modules import tensors_in, typical_size
from dubito.core.protocols import CachedBatch, FitContext, Noise
from dubito.core.seeds import generator
from dubito.nn import penalty
from dubito.optim.descent import minimise
from dubito.posteriors.parts.layers import OverLayers, parameter_names
from dubito.posteriors.parts.weights import Listed, Trainable

Tensors = Mapping[str, Tensor]
Counts = Mapping[int, Tensor]
"""For some batches, how often each of their examples is taken."""

PIXELS_PER_OBSERVATION = 1024
_STEP_EXAMPLES, _STEP_MAPS = 32, 2
_PROBED_STEPS, _POWER_ITERATIONS = 6, 8


@dataclass(frozen=True, kw_only=True)
class Trained(OverLayers):
    """The options of every method that trains, starting from the model's weights.

    Attributes:
        steps: Of the optimizer, each on at least 32 examples or 2 maps.
        learning_rate: By default it follows the size of the weights.
        pixels_per_observation: Neighbouring pixels say much the same, so this many count as one against the prior.
    """

    steps: int = 300
    learning_rate: float | None = None
    pixels_per_observation: float = PIXELS_PER_OBSERVATION

    positive_options: ClassVar[tuple[str, ...]] = ("steps", "learning_rate", "pixels_per_observation")

    def trainer(self, fit: FitContext) -> tuple["Trainer", tuple[str, ...]]:
        """With the names of the tensors that train."""
        names = parameter_names(fit.model, self.layers(fit))
        return Trainer(fit, fit.cached_batches(Trainable(names)), self, self.name), names


def observations_in(batch: CachedBatch, pixels_per_observation: float) -> float:
    """Its targets, each counted once. Those of a map are counted in pixels."""
    count = float(known(batch.targets).sum())
    return count * batch.pixels / pixels_per_observation if batch.pixels else count


@dataclass(frozen=True)
class Trainer:
    """``title`` names the run in progress reports and errors."""

    fit: FitContext
    batches: Sequence[CachedBatch]
    options: Trained
    title: str

    @cached_property
    def observations(self) -> float:
        counted = sum(observations_in(each, self.options.pixels_per_observation) for each in self.batches)
        # However small a map is, it says as much as one label.
        return max(counted, sum(self.sizes))

    @cached_property
    def sizes(self) -> list[int]:
        return [len(each.targets) for each in self.batches]

    @property
    def examples_a_step(self) -> int:
        return min(_STEP_MAPS if self.batches[0].pixels else _STEP_EXAMPLES, sum(self.sizes))

    def resampled(self, picked: Sequence[int], rng: np.random.Generator, draws: int | None = None) -> Counts:
        """Draws with replacement from these batches, by default as many as they hold. The mean count is 1."""
        indices = list(dict.fromkeys(picked))
        total = sum(sizes := [self.sizes[index] for index in indices])
        counts = np.bincount(rng.integers(total, size=draws or total), minlength=total) * (total / (draws or total))
        return dict(zip(indices, torch.from_numpy(counts).float().split(sizes), strict=True))

    def picks(self, seed: int) -> Iterator[list[int]]:
        """The batches of each step, in a new order for each pass over them."""
        rng, order = generator(seed), list[int]()
        for step in range(self.options.steps):
            picked: list[int] = []
            while sum(self.sizes[index] for index in picked) < self.examples_a_step:
                order = order or rng.permutation(len(self.batches)).tolist()
                picked.append(order.pop())
            yield picked
            self.fit.report(f"Training {self.title}", step + 1, self.options.steps)

    def outputs(self, index: int, tensors: Tensors) -> Tensor:
        def value_of(noise: Noise) -> Tensor:
            assert isinstance(noise, Listed)
            return tensors[noise.name].to(noise.values[0])

        return self.batches[index].outputs(value_of)

    def nll(self, picked: Sequence[int], tensors: Tensors, counts: Counts | None = None) -> Tensor:
        """The mean over the targets of the picked batches."""
        sums, total = [], 0
        for index in picked:
            targets = self.batches[index].targets
            each = self.fit.task.nll(self.outputs(index, tensors), targets).reshape(len(targets), -1).sum(1)
            sums.append((each if counts is None else each * counts[index].to(each)).sum())
            total += int(known(targets).sum())
        return torch.stack(sums).sum() / max(total, 1)

    def anchored_loss(self, tensors: Tensors, prior_stds: Mapping[str, float]) -> Callable[..., Tensor]:
        """The mean NLL of some batches, with a Gaussian prior around the values that ``tensors`` have now."""
        centres = {name: each.detach().clone() for name, each in tensors.items()}

        def loss(picked: Sequence[int], counts: Counts | None = None) -> Tensor:
            pulls = [(tensors[name] - centres[name]).square().sum() / (2 * std**2) for name, std in prior_stds.items()]
            return self.nll(picked, tensors, counts) + torch.stack(pulls).sum() / self.observations

        return loss

    def minimise(
        self, tensors: Tensors, rates: Mapping[str, float], loss_of: Callable[[list[int]], Tensor], seed: int = 0
    ) -> None:
        """Adam with a cosine schedule, at a rate for each tensor."""
        optimizer = torch.optim.Adam([{"params": [tensors[name]], "lr": rate} for name, rate in rates.items()])
        minimise(optimizer, self.picks(seed), loss_of, self.title, self.options.steps)

    def rates(self, sizes: Mapping[str, float], share: float = 0.02) -> dict[str, float]:
        """Steps of a ``share`` of the weights' size, and less where many layers move at once."""
        layers = len({name.rpartition(".")[0] for name in sizes})
        return {name: self.options.learning_rate or share * size / math.sqrt(layers) for name, size in sizes.items()}

    def steepest_curvature(self, tensors: Tensors, prior_stds: Mapping[str, float]) -> float:
        """Of the loss with its prior, over a few steps' batches. Steps past 2 / curvature are unstable."""
        of_data = max(self._curvature(picked, tensors) for picked in islice(self.picks(0), _PROBED_STEPS))
        return of_data + 1 / (self.observations * min(prior_stds.values()) ** 2)

    def _curvature(self, picked: list[int], tensors: Tensors) -> float:
        """The Hessian's largest eigenvalue, by power iteration."""
        leaves = list(tensors.values())
        gradients = torch.autograd.grad(self.nll(picked, tensors), leaves, create_graph=True, materialize_grads=True)
        flat = torch.cat([each.flatten() for each in gradients])
        direction, length = torch.randn_like(flat), torch.zeros(())
        for _ in range(_POWER_ITERATIONS):
            along = flat @ (direction / direction.norm().clamp(min=1e-30))
            products = torch.autograd.grad(along, leaves, retain_graph=True, materialize_grads=True)
            direction = torch.cat([each.flatten() for each in products])
            length = direction.norm()
        return float(length.nan_to_num(0))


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


def widened(model: nn.Module) -> nn.Module:
    """In place, to at least float32: variances and Adam's moments underflow in less."""
    return (
        model.float() if any(each.is_floating_point() and each.itemsize < 4 for each in model.parameters()) else model
    )


def train_converted(
    fit: FitContext,
    options: Trained,
    model: nn.Module,
    sizes: Mapping[Tensor, float],
    rates: Mapping[Tensor, float],
) -> None:
    """Train, in place, a copy of the model whose layers have noise and a penalty of their own.

    Weights move by their ``sizes``, and the parameters of the noise at these ``rates``.
    """
    for module in model.modules():
        if hasattr(type(module), "always_on"):
            module.always_on = True  # type: ignore[assignment]
    names = {tensor: name for name, tensor in tensors_in(model.requires_grad_(False)).items()}
    tensors = {names[each]: each.requires_grad_() for each in (*sizes, *rates)}
    trainer = Trainer(fit, fit.cached_batches(Trainable(tuple(tensors)), model), options, options.name)
    all_rates = trainer.rates({names[each]: size for each, size in sizes.items()})
    all_rates |= {names[each]: rate for each, rate in rates.items()}
    trainer.minimise(
        tensors, all_rates, lambda picked: trainer.nll(picked, tensors) + penalty(model) / trainer.observations
    )
