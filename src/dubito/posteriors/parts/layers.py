"""Choosing the layers that a posterior is over."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import layers_in, matching
from dubito.core.protocols import FindSites, Posterior, Sampling
from dubito.posteriors.parts.weights import Listed

Where = str | int | Sequence[str]
"""``"head"`` for the last layer, a number for so many last layers, ``"all"``, or names and patterns of modules."""


def check_where(model: nn.Module, where: Where) -> None:
    if isinstance(model, torch.jit.ScriptModule):
        raise DubitoError("No method can reach inside a TorchScript model; pass the nn.Module it was made from.")
    if isinstance(where, int) and where < 1:
        raise DubitoError(f"where is {where}; give the number of last layers, at least 1.")
    if not isinstance(where, int) and where not in ("auto", "head", "all"):
        matching(model, where, "'head', 'all', a number of last layers or ")


def chosen_layers(model: nn.Module, where: Where, find_sites: FindSites) -> dict[str, nn.Module]:
    """Those that reach the output, in the order in which they first run."""
    where = 1 if where in ("auto", "head") else where
    layers = layers_in(model, "" if isinstance(where, int) or where == "all" else where)
    names = [site.module for site in find_sites(_AfterLayers(tuple(layers)))]
    if isinstance(where, int):
        last = list(dict.fromkeys(reversed(names)))[:where]
        names = [name for name in names if name in last]
    if not names:
        raise DubitoError(
            f"No linear or convolutional layer reaches the model's output with where={where!r}; name a module on "
            "the way to the output with where=."
        )
    return {name: layers[name] for name in names}


def parameter_names(model: nn.Module, layers: dict[str, nn.Module]) -> tuple[str, ...]:
    inside = {id(each) for layer in layers.values() for each in layer.parameters()}
    return tuple(name for name, each in model.named_parameters() if id(each) in inside)


def joined(module: str, tensor: str) -> str:
    return f"{module}.{tensor}" if module else tensor


@dataclass(frozen=True)
class _AfterLayers(Posterior):
    """Adds nothing to the output of each layer, but as noise, which a survey can follow."""

    names: tuple[str, ...]

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        def touch(layer: nn.Module, args: object, output: Tensor) -> Tensor:
            return output + sampling.inject(Listed("", torch.zeros(1, dtype=output.dtype, device=output.device)))

        with ExitStack() as hooks:
            for name in self.names:
                hooks.enter_context(model.get_submodule(name).register_forward_hook(touch, prepend=True))
            yield
