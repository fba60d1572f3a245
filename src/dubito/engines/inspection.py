"""What one pass shows about a model: whether it ends in probabilities, and what care it needs."""

import math
from contextlib import AbstractContextManager, nullcontext
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from dubito.core.seeds import run_seeded
from dubito.core.torch_internals import has_storage, named_arguments
from dubito.engines.forward import Observer
from dubito.engines.recorder import storage_of, written_by
from dubito.engines.tape import leaves, map_leaves


class _Kind(IntEnum):
    """What a tensor holds. Mixing several gives the highest."""

    CONSTANT = 0
    PROBS = 1
    LOG_PROBS = 2
    SCORES = 3


_GIVES = dict.fromkeys(("sigmoid", "special_expit", "hardsigmoid", "softmax", "special_softmax"), _Kind.PROBS)
_GIVES |= dict.fromkeys(("log_softmax", "special_log_softmax", "log_sigmoid", "log_sigmoid_forward"), _Kind.LOG_PROBS)
_GIVES |= dict.fromkeys(("log", "log1p", "log2", "log10", "logit", "special_logit"), _Kind.SCORES)
# Their other tensors only lend a shape, a type or places.
_READ_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as", "grid_sampler", "grid_sampler_2d"}
_LAYERS = ("conv", "linear", "matmul", "mm", "addmm", "bmm", "einsum")


class Inspection(Observer):
    """It follows operations, and never looks at the output's values.

    Attributes:
        gives_probs: The output comes from a sigmoid or softmax, with no more than reshaping, clamping, resizing or
            averaging after it.
        writes_weights: The model writes to its weights as it runs. Here it was given a copy to write to.
        draws_numbers: It draws random numbers of its own, even in evaluation mode.
        has_unpadded_layers: Some convolution gives a map that lacks the rim of its input.
    """

    def __init__(self) -> None:
        self.gives_probs = self.writes_weights = self.draws_numbers = self.has_unpadded_layers = False
        self._kinds: dict[StorageWeakRef | None, _Kind] = {None: _Kind.SCORES}
        self._weights: set[StorageWeakRef | None] = set()
        self._padded: set[StorageWeakRef | None] = set()

    def saw_input(self, images: Tensor) -> None:
        self._kinds[_place(images)] = _Kind.SCORES

    def watching(self, model: nn.Module) -> AbstractContextManager[object]:
        self._model, self._weights = model, set(map(_place, model.parameters())) - {None}
        self._kinds |= dict.fromkeys(self._weights, _Kind.SCORES)
        return nullcontext()

    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        self.gives_probs, self.draws_numbers = self._kind(output) is _Kind.PROBS, used_generator
        self.writes_weights |= not self._weights.issubset(map(_place, self._model.parameters()))  # as by `.data = `

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        written = [each for each in leaves(written_by(op, args, kwargs)) if isinstance(each, Tensor)]
        if any(_place(each) in self._weights for each in written):
            self.writes_weights = True
            args, kwargs = map_leaves(self._spared, args), {name: self._spared(each) for name, each in kwargs.items()}
        name = op.overloadpacket.__name__.strip("_")
        inputs = [each for each in leaves((*args, *kwargs.values())) if isinstance(each, Tensor)]
        kind, result = self._kind_of_result(op, name, inputs), run_seeded(op, args, kwargs)
        is_view = not written and name not in _GIVES
        for tensor in [*(each for each in leaves(result) if isinstance(each, Tensor)), *written]:
            if not (is_view and any(_place(tensor) == _place(each) for each in inputs)):
                self._kinds[_place(tensor)] = kind
            if "pad" in name:
                self._padded.add(_place(tensor))
        if name.startswith("conv") and "transpose" not in name and _place(inputs[0]) not in self._padded:
            self.has_unpadded_layers |= _loses_rim(op, args, inputs[0], result)
        return result

    def _spared(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or _place(leaf) not in self._weights:
            return leaf
        self._kinds[_place(copy := leaf.clone())] = _Kind.SCORES
        return copy

    def _kind(self, tensor: Tensor) -> _Kind:
        return self._kinds.get(_place(tensor), _Kind.CONSTANT) if tensor.is_floating_point() else _Kind.CONSTANT

    def _kind_of_result(self, op: Any, name: str, inputs: list[Tensor]) -> _Kind:
        if name.startswith("new_") or name.endswith("_like"):
            return _Kind.CONSTANT
        if op.namespace != "aten" or name == "dequantize":
            return _Kind.SCORES
        if name in _GIVES:
            return _GIVES[name]
        kinds = [self._kind(each) for each in (inputs[:1] if name in _READ_FIRST_ONLY else inputs)]
        kind = max(kinds, default=_Kind.CONSTANT)
        if name == "exp" and kind is _Kind.LOG_PROBS:
            return _Kind.PROBS
        if kind is _Kind.PROBS and name.startswith(_LAYERS):  # a fixed filter averages only if no weight is negative
            constants = (each for each, own in zip(inputs, kinds, strict=True) if own is _Kind.CONSTANT)
            return _Kind.SCORES if any((each < 0).any() for each in constants) else kind
        # Bytes that become numbers, as an image's do, are no constant.
        return _Kind.SCORES if kind is _Kind.CONSTANT and any(each.dtype == torch.uint8 for each in inputs) else kind


def _place(tensor: Tensor) -> StorageWeakRef | None:
    return storage_of(tensor) if has_storage(tensor) else None


def _loses_rim(op: Any, args: tuple[Any, ...], features: Tensor, result: Tensor) -> bool:
    strides = list(named_arguments(op, args, {}).get("stride") or [1])
    sides = zip(features.shape[2:], result.shape[2:], strides * 3, strict=False)
    return any(1 < new < math.floor(old / stride) for old, new, stride in sides)
