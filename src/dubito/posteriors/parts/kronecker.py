"""The Fisher information of a layer's weights, as a Kronecker product (Martens and Grosse, 2015).

A layer's weights are G matrices, one for each group, of K outputs by D inputs. The bias is their last column.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DivergedError, DubitoError
from dubito.core.labels import known
from dubito.core.modules import TRANSPOSED, channel_axis
from dubito.core.protocols import CachedBatch, FitContext, Posterior, Sampling, Task
from dubito.core.records import record
from dubito.posteriors.parts.heads import applied, rewritten

WIDEST = 10_000
_EXACT_OUTPUTS, _PROBED_VALUES = 16, 200_000


@record("factors")
@dataclass(frozen=True, eq=False)
class Factors:
    """The eigenvectors, (G, K, K) and (G, D, D) in columns, and the rising eigenvalues of both factors.

    The inputs' factor is a mean over the data and the outputs' a sum, so that the size of the data enters once.
    """

    layer: str
    output_vectors: Tensor
    output_values: Tensor
    input_vectors: Tensor
    input_values: Tensor

    @cached_property
    def curvatures(self) -> Tensor:
        """(G, K, D) eigenvalues of the product."""
        return self.output_values[:, :, None] * self.input_values[:, None, :]

    def shifts(self, normals: Tensor, precisions: Tensor) -> Tensor:
        """Samples of the weights less their mean, from (..., G, K, D) standard normal values."""
        return self.output_vectors @ (normals * precisions.rsqrt()) @ self.input_vectors.mT


def as_matrices(layer: nn.Module) -> Tensor:
    weight = layer.get_parameter("weight").detach()
    matrices = weight.reshape(_groups(layer), -1, weight[0].numel())
    if isinstance(layer, TRANSPOSED):
        return matrices.mT
    bias = [layer.get_parameter("bias").detach().view(_groups(layer), -1, 1)] if has_bias(layer) else []
    return torch.cat([matrices, *bias], 2)


def as_tensors(layer: nn.Module, matrices: Tensor) -> dict[str, Tensor]:
    """The inverse of ``as_matrices``."""
    shape = layer.get_parameter("weight").shape
    if isinstance(layer, TRANSPOSED):
        return {"weight": matrices.mT.reshape(shape)}
    weight = {"weight": matrices[:, :, : shape[1:].numel()].reshape(shape)}
    return weight | ({"bias": matrices[:, :, -1].reshape(-1)} if has_bias(layer) else {})


def has_bias(layer: nn.Module) -> bool:
    """That of a transposed convolution fits no column, and stays as it is."""
    return layer.bias is not None and not isinstance(layer, TRANSPOSED)


def measure_factors(fit: FitContext, layers: Mapping[str, nn.Module]) -> list[Factors]:
    """One pass over the training data. Every labelled pixel of a map counts as an observation."""
    for name, layer in layers.items():
        if (width := max(as_matrices(layer).shape[1:])) > WIDEST:
            raise DubitoError(
                f"The layer {name!r} has a Kronecker factor {width:,} wide, and the limit is {WIDEST:,}; choose other "
                "layers with where=."
            )
    probed, sums = _Probed(tuple(layers)), {name: _Sums(layer) for name, layer in layers.items()}
    for batch in fit.stream(probed):
        selected = batch.outputs(lambda noise: noise.sample(range(1))[0])
        met = [torch.zeros((), dtype=torch.bool)] * len(probed.calls)
        for probe in _probes(fit.task, batch, selected.detach()):
            outputs = [output for _, _, output in probed.calls]
            gradients = torch.autograd.grad(selected, outputs, probe, retain_graph=True, materialize_grads=True)
            for index, ((name, features, _), gradient) in enumerate(zip(probed.calls, gradients, strict=True)):
                met[index] = met[index] | sums[name].add_gradients(gradient, features, batch.pixels or 1)
        for (name, features, _), rows in zip(probed.calls, met, strict=True):
            sums[name].add_inputs(features, rows if batch.pixels else _labelled_rows(batch, rows))
    return [each.factors(name) for name, each in sums.items()]


def _labelled_rows(batch: CachedBatch, met: Tensor) -> Tensor:
    """An example counts even where the model is so sure of it that no gradient comes back."""
    labelled = known(batch.targets).reshape(len(batch.targets), -1).any(1)
    return labelled.repeat_interleave(len(met) // len(labelled)) if len(met) % len(labelled) == 0 else met


def _probes(task: Task, batch: CachedBatch, selected: Tensor) -> Iterable[Tensor]:
    """Vectors whose outer products add up to the outputs' Fisher information: exactly for a few, else on average."""
    mask, channels = known(batch.targets), selected.shape[1]
    mask = mask[:, None] if mask.ndim < selected.ndim else torch.cat([mask] * (channels // mask.shape[1]), 1)
    count = max(1, min(_EXACT_OUTPUTS, _PROBED_VALUES // selected.numel())) if batch.pixels else _EXACT_OUTPUTS
    for number in range(min(count, channels)):
        signs = torch.randint_like(selected, 2) * 2 - 1
        if channels <= count:
            signs[:, torch.arange(channels) != number] = 0
        yield task.curvature_root(selected, signs if channels <= count else signs / math.sqrt(count)) * mask


@dataclass(frozen=True, eq=False)
class _Probed(Posterior):
    """After a pass, ``calls`` has each layer's name, its input, and a zero whose gradient is that of its output."""

    names: tuple[str, ...]
    calls: list[tuple[str, Tensor, Tensor]] = field(default_factory=list)

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        def probe(name: str, layer: nn.Module, features: Tensor, output: Tensor) -> Tensor:
            self.calls.append((name, features.detach().clone(), torch.zeros_like(output, requires_grad=True)))
            return output + self.calls[-1][2]

        self.calls.clear()
        with ExitStack() as hooks:
            for name in self.names:
                hooks.enter_context(rewritten(model, name, partial(probe, name)))
            yield


class _Sums:
    def __init__(self, layer: nn.Module) -> None:
        self.layer, self.rows = layer, 0
        groups, outputs, inputs = (matrices := as_matrices(layer)).shape
        self.device = matrices.device
        place = self.device if matrices.is_cuda else "cpu"  # Apple's devices have no float64
        self.outputs, self.inputs = (
            torch.zeros(groups, n, n, dtype=torch.float64, device=place) for n in (outputs, inputs)
        )

    def add_gradients(self, gradient: Tensor, features: Tensor, weight: float) -> Tensor:
        """Returns which rows got any: those under ignored pixels get none."""
        if isinstance(layer := self.layer, TRANSPOSED):
            convolve = (F.conv1d, F.conv2d, F.conv3d)[gradient.ndim - 3]
            geometry: Any = layer.stride, layer.padding, layer.dilation, layer.groups
            gradient = convolve(gradient, _identity(layer).to(gradient), None, *geometry)
            gradient = gradient[:, :, *(slice(length) for length in features.shape[2:])]
        rows = self._as_rows(gradient)
        met = rows.ne(0).any(1)
        self.outputs += weight * self._gram(rows[met], with_ones=False)
        return met

    def add_inputs(self, features: Tensor, met: Tensor) -> None:
        if not isinstance(self.layer, (nn.Linear, *TRANSPOSED)):
            features = applied(self.layer, features, _identity(self.layer))
        self.inputs += self._gram(self._as_rows(features)[met], has_bias(self.layer))
        self.rows += int(met.sum())

    def factors(self, name: str) -> Factors:
        if not (self.outputs.isfinite().all() and self.inputs.isfinite().all()):
            raise DivergedError(f"The curvature of {name!r} is NaN or infinite; check the data and the model's output.")
        parts = []
        for gram in (self.outputs, self.inputs / max(self.rows, 1)):
            values, vectors = torch.linalg.eigh(gram)
            parts += [vectors.float().to(self.device), values.clamp(min=0).float().to(self.device)]
        return Factors(name, *parts)

    def _as_rows(self, maps: Tensor) -> Tensor:
        maps = maps.movedim(channel_axis(self.layer), -1)
        return maps.reshape(-1, maps.shape[-1])

    def _gram(self, rows: Tensor, with_ones: bool) -> Tensor:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        rows = rows.unflatten(1, (_groups(self.layer), -1)).transpose(0, 1)
        rows = F.pad(rows, (0, int(with_ones)), value=1)
        return (rows.mT @ rows).to(self.inputs.device).double()


def _identity(layer: nn.Module) -> Tensor:
    """Weights with which a convolution gives its input's patches."""
    weight = layer.get_parameter("weight")
    return torch.eye(weight[0].numel()).repeat(_groups(layer), 1).view(-1, *weight.shape[1:])


def _groups(layer: nn.Module) -> int:
    return getattr(layer, "groups", 1)
