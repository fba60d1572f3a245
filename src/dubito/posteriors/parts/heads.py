"""Working beside one layer: applying it with other weights, and adding channels to what it gives."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from dubito.core.errors import DubitoError
from dubito.core.modules import channel_axis, submodule
from dubito.core.protocols import FitContext, Posterior, Sampling
from dubito.core.torch_internals import parameter_table, shallow_copy
from dubito.posteriors.parts.weights import Trainable


def applied(layer: nn.Module, features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """``layer``'s own stride, padding and groups, with any number of outputs."""
    given = {"weight": weight.to(features), "bias": None if bias is None else bias.to(features)}
    other = shallow_copy(layer, type(layer))
    parameter_table(other).update(given)
    other.training = False
    return type(layer).forward(other, features)


def pointwise(layer: nn.Module, features: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """A matrix times the channels of something laid out like ``layer``'s output."""
    matrix, bias = matrix.to(features), None if bias is None else bias.to(features)
    if isinstance(layer, nn.Linear):
        return F.linear(features, matrix, bias)
    convolve = (F.conv1d, F.conv2d, F.conv3d)[features.ndim - 3]
    return convolve(features, matrix.reshape(*matrix.shape, *[1] * (features.ndim - 2)), bias)


def check_plain(name: str, layer: nn.Module, method: str) -> None:
    """``applied`` needs a layer that is linear in weights of its own."""
    if weight := [each for key, each in parameter_table(layer).items() if key == "weight" and each is not None]:
        shape = [layer.in_features] if isinstance(layer, nn.Linear) else [layer.in_channels, *_reach(layer)]
        features = torch.ones(1, *shape).to(weight[0])
        once, twice = (applied(layer, features, torch.ones_like(weight[0]) * factor) for factor in (1, 2))
        if once.any() and torch.allclose(2 * once, twice):
            return
    raise DubitoError(
        f"The layer {name!r} normalises or computes its weights, which {method} cannot follow; choose other layers "
        "with where=, or use method='ensemble'."
    )


def _reach(layer: nn.Module) -> list[int]:
    return [(side - 1) * gap + 1 for side, gap in zip(layer.kernel_size, layer.dilation, strict=True)]  # type: ignore[arg-type]


def rewritten(model: nn.Module, name: str, change: Callable[[nn.Module, Tensor, Tensor], Tensor]) -> RemovableHandle:
    """A context in which that layer gives ``change(layer, its input, its output)``."""
    return submodule(model, name).register_forward_hook(lambda layer, args, output: change(layer, args[0], output))


def seen_at(fit: FitContext, name: str) -> tuple[Tensor, Tensor]:
    """The input and the output of that layer, on the example batch."""
    seen = []

    def keep(layer: nn.Module, features: Tensor, output: Tensor) -> Tensor:
        seen.append((features.clone(), output.clone()))
        return output

    fit.selected(_Rewritten(name, keep))
    return seen[-1][0].clone(), seen[-1][1].clone()


def passes_straight_out(fit: FitContext, name: str) -> bool:
    """Whether the model does no more than resize this layer's output, so that further channels come through too."""

    def widen(layer: nn.Module, features: Tensor, output: Tensor) -> Tensor:
        """Only a resize turns the added channels into the same function of the others."""
        return torch.cat([output, -3 * output - 1], channel_axis(layer))

    plain, layer = fit.selected(Trainable(())), submodule(fit.model, name)
    try:
        found = fit.selected(_Rewritten(name, widen))
    except DubitoError:
        return False
    expected = torch.cat([plain, -3 * plain - 1], 1).float()
    return (
        plain.shape[1] == (layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels)
        and found.shape == expected.shape
        and bool((found - expected).abs().max() <= 8 * max(torch.finfo(found.dtype).eps, 1e-5) * expected.abs().max())
    )


@dataclass(frozen=True)
class _Rewritten(Posterior):
    layer: str
    change: Callable[[nn.Module, Tensor, Tensor], Tensor]

    stochastic = False

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        return rewritten(model, self.layer, self.change)
