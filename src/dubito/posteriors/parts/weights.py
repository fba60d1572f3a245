"""Noise that takes the place of a model's weights."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import swapped, tensor_named, tensors_in
from dubito.core.protocols import Noise, Posterior, Sampling
from dubito.core.records import record
from dubito.core.seeds import generator

_STARTS = 2**19


@dataclass(frozen=True, eq=False)
class Listed:
    """The values of the tensor ``name``, one for each draw, and then again from the first."""

    name: str
    values: Sequence[Tensor] | Tensor
    meaning: str = ""

    def sample(self, draws: range) -> Tensor:
        if isinstance(self.values, Tensor) and draws.stop <= len(self.values):
            return self.values[draws.start : draws.stop].detach()
        picked = [self.values[draw % len(self.values)].detach() for draw in draws]
        return picked[0][None] if len(picked) == 1 else torch.stack(picked)

    def describe(self) -> str:
        return self.meaning or f"{len(self.values)} values of {self.name}"


@dataclass(frozen=True, eq=False)
class Gaussian:
    """Independent noise on each value of the tensor ``name``."""

    name: str
    mean: Tensor
    std: Tensor
    key: tuple[int, ...]

    def sample(self, draws: range) -> Tensor:
        values = self.mean.new_empty(len(draws), *self.mean.shape)
        for row, (normals, sign) in zip(values, _signed_normals(self.mean, draws, self.key), strict=True):
            torch.addcmul(self.mean, self.std, normals, value=sign, out=row)
        return values

    def describe(self) -> str:
        return f"Gaussian noise on {self.name}, of mean std {float(self.std.mean()):.3g}"


def paired_normals(like: Tensor, draws: range, key: tuple[int, ...]) -> Tensor:
    """Standard normal values for each draw. Odd draws mirror the one before, so the first-order error cancels."""
    return torch.stack([normals * sign for normals, sign in _signed_normals(like, draws, key)])


def _signed_normals(like: Tensor, draws: range, key: tuple[int, ...]) -> Iterator[tuple[Tensor, int]]:
    """Each pair reads one pool from a start of its own: fresh values would cost ten times as much."""
    pool = _pool(1 << (like.numel() + _STARTS).bit_length(), like.device, like.dtype)
    for draw in draws:
        start = int(generator(*key, draw // 2).integers(len(pool) - like.numel()))
        yield pool[start : start + like.numel()].view(like.shape), -1 if draw % 2 else 1


@lru_cache(maxsize=8)
def _pool(count: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.from_numpy(generator(count).standard_normal(count, "float32")).to(device, dtype)


def injected(model: nn.Module, noises: Mapping[str, Noise], sampling: Sampling) -> AbstractContextManager[None]:
    """A context in which each noise stands in for the tensor of its name."""
    return standing_in(model, {name: sampling.inject(noise) for name, noise in noises.items()})


def standing_in(model: nn.Module, values: Mapping[str, Tensor]) -> AbstractContextManager[None]:
    """``swapped``, for values that were fitted earlier: the model may have moved or changed since."""
    own = {name: tensor_named(model, name) for name in values}
    for name in values:
        if values[name].shape != own[name].shape:
            raise DubitoError(f"The model's {name} has changed its shape since it was fitted; fit again.")
    return swapped(model, {name: value.to(own[name]) for name, value in values.items()})


@record("weight_sets")
@dataclass(frozen=True, eq=False)
class WeightSets:
    """For each tensor in ``names``, its ``values`` in all members, stacked."""

    names: Sequence[str]
    values: Sequence[Tensor]

    @classmethod
    def of(cls, members: Sequence[Mapping[str, Tensor]]) -> "WeightSets":
        names = list(members[0])
        return cls(names, [torch.stack([member[name].detach() for member in members]) for name in names])

    def __len__(self) -> int:
        return len(self.values[0])

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[None]:
        noises = {name: Listed(name, values) for name, values in zip(self.names, self.values, strict=True)}
        return injected(model, noises, sampling)


@dataclass(frozen=True)
class Trainable(Posterior):
    """The tensors of these names count as noise, so a cached batch computes everything else only once."""

    names: tuple[str, ...]

    stochastic = False

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        own = tensors_in(model)
        return injected(model, {name: Listed(name, [own[name]]) for name in self.names}, sampling)
