"""Choosing the layers that a posterior is over."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import layers_in, matching
from dubito.core.protocols import FitContext, Posterior, Sampling
from dubito.posteriors.parts.weights import Listed

Where = str | int | Sequence[str]
"""``"head"`` for the last layer, a number for so many last layers, ``"all"``, or names and patterns of modules."""


@dataclass(frozen=True, kw_only=True)
class OverLayers(Posterior):
    """A posterior over the weights of some layers, which ``fit`` learns. What it has ``learned`` makes the draws.

    Attributes:
        where: Those layers; see ``Where``. Normalisation and all other layers stay as they are.
    """

    where: Where = "head"

    positive_options: ClassVar[tuple[str, ...]] = ()

    def check(self, model: nn.Module) -> None:
        _check_where(model, self.where)
        for name in self.positive_options:
            check_positive(name, getattr(self, name))

    def learns(self, model: nn.Module) -> bool:
        return True

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return self.learned.active(model, sampling)

    def layers(self, fit: FitContext) -> dict[str, nn.Module]:
        """The chosen layers that reach the output, in the order in which they first run."""
        where = 1 if self.where in ("auto", "head") else self.where
        layers = layers_in(fit.model, "" if isinstance(where, int) or where == "all" else where)
        names = [site.module for site in fit.find_sites(_AfterLayers(tuple(layers)))]
        if isinstance(where, int):
            last = list(dict.fromkeys(reversed(names)))[:where]
            names = [name for name in names if name in last]
        if not names:
            raise DubitoError(
                f"No linear or convolutional layer reaches the model's output with where={where!r}; name a module on "
                "the way to the output with where=."
            )
        return {name: layers[name] for name in names}


def check_positive(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, (int, float)) and 0 < value < math.inf):
        raise DubitoError(f"{name} is {value!r}; give a number above 0.")


def _check_where(model: nn.Module, where: Where) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise DubitoError("No method can reach inside a TorchScript model; pass the nn.Module it was made from.")
    if isinstance(where, int) and where < 1:
        raise DubitoError(f"where is {where}; give the number of last layers, at least 1.")
    if not isinstance(where, int) and where not in ("auto", "head", "all"):
        matching(model, where, "'head', 'all', a number of last layers or ")


def parameter_names(model: nn.Module, layers: dict[str, nn.Module]) -> tuple[str, ...]:
    inside = {id(each) for layer in layers.values() for each in layer.parameters()}
    return tuple(name for name, each in model.named_parameters() if id(each) in inside)


def joined(module: str, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor


@dataclass(frozen=True)
class _AfterLayers(Posterior):
    """Adds a zero to the output of each layer. It counts as noise, so ``find_sites`` tells which reach the output."""

    names: tuple[str, ...]

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        def touch(layer: nn.Module, args: object, output: Tensor) -> Tensor:
            return output + sampling.inject(Listed("", torch.zeros(1, dtype=output.dtype, device=output.device)))

        with ExitStack() as hooks:
            for name in self.names:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(touch, prepend=True))
            yield
