"""Following the noise through one real pass.

The model's own code runs on every call, so nothing is cached that could go stale. Operations that no noise
reaches simply run. The others also go on a tape, with the noise-free tensors that they read as constants.
"""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from dubito.core.errors import ModelError, first_line
from dubito.core.protocols import Noise
from dubito.core.torch_internals import arguments_of
from dubito.engines.forward import Forward, Observer
from dubito.engines.heap import release_freed_memory
from dubito.engines.layout import aten, call
from dubito.engines.rewrite import RESIZE_MODES
from dubito.engines.tape import Slot, Step, Tape, leaves, map_leaves

# Ways to read a tensor's values that no operation shows.
_EXITS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr}
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, Tensor.new_tensor}


@dataclass(eq=False)
class _NoisyMemory:
    """The slots of one storage that holds noise. ``whole`` spans it, if it began without noise."""

    views: dict[tuple[object, ...], Slot] = field(default_factory=dict)
    whole: Slot | None = None


class Recorder(Observer):
    """After a pass, ``tape`` holds what the noise reached, or ``obstacle`` says why there is none.

    ``last_resized`` keeps what went into the last resize, which is often the logits at their own size.
    """

    def __init__(self) -> None:
        self.tape: Tape | None = None
        self.obstacle: str | None = None
        self.operations = 0
        self.last_resized: dict[Slot, Tensor] = {}
        self.noises: dict[Slot, Noise] = {}
        self._steps: list[Step] = []
        self._noisy: dict[StorageWeakRef, _NoisyMemory] = {}
        self._constants: dict[StorageWeakRef, list[Slot]] = {}
        self._writes_through_views = False
        self._kept: list[Slot] = []

    def record(self, forward: Forward) -> Tensor | None:
        """The output of draw 0, or None if the model fails as it is recorded."""
        try:
            return forward(0, self)
        except ModelError as error:
            self.obstacle = f"it cannot be recorded ({first_line(error.__cause__ or error)})"
            return None

    def watching(self, model: nn.Module) -> AbstractContextManager[object]:
        return _ExitWatch(self)

    def saw_noise(self, noise: Noise, value: Tensor) -> None:
        self.noises[self._new_slot(value)] = noise

    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        slot, self.used_generator = self._slot(output), used_generator
        if used_generator:
            self.obstacle = "the model draws random numbers of its own"
        if self.obstacle is None:
            self.tape = Tape(self.noises, self._steps, slot, (), self._writes_through_views, self._kept).pruned()
        self._steps, self._constants = [], {}

    def is_noisy(self, leaf: object) -> bool:
        return isinstance(leaf, Tensor) and storage_of(leaf) in self._noisy

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.operations += 1
        release_freed_memory(result := self._followed(op, args, kwargs))
        return result

    def _followed(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._noisy or self.obstacle:
            return call(op, args, kwargs)
        written = [leaf for leaf in leaves(written_by(op, args, kwargs)) if isinstance(leaf, Tensor)]
        for tensor in written:
            self._preserve_constants(tensor)
        if not any(map(self.is_noisy, leaves((*args, *kwargs.values())))):
            return call(op, args, kwargs)
        if torch.Tag.inplace_view in op.tags:
            self.obstacle = f"the model reshapes a noisy tensor in place ({op})"
        return self._record(op, args, kwargs, [self._written_memory(tensor) for tensor in written])

    def _record(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], writes: list[object]) -> Any:
        slot_kwargs = {name: map_leaves(self._slot, value) for name, value in kwargs.items()}
        step = Step(op, map_leaves(self._slot, args), slot_kwargs, [], writes)
        known = {*step.reads()}
        if op in RESIZE_MODES:
            self.last_resized = {step.args[0]: args[0].clone()}
        result = call(op, args, kwargs)
        step.is_guard = op.namespace != "aten" or torch.Tag.dynamic_output_shape in op.tags
        for leaf in leaves(result):
            if not isinstance(leaf, Tensor):
                step.results.append(leaf)
                step.is_guard |= leaf is not None
            elif storage_of(leaf) in self._constants:
                step.results.append(None)  # a view of a noise-free argument, as from expand_as
            else:
                step.results.append(self._new_slot(leaf))
                step.is_guard |= leaf.dtype == torch.int64  # indices, whose number may depend on the values
        if writes or step.is_guard or not known.issuperset(step.makes()):
            self._steps.append(step)
        return result

    def _new_slot(self, tensor: Tensor) -> Slot:
        memory = self._noisy.setdefault(storage_of(tensor), _NoisyMemory())
        return memory.views.setdefault(_geometry(tensor), Slot(tensor.shape, memory, dtype=tensor.dtype))

    def _slot(self, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        memory = self._noisy.get(storage_of(leaf))
        if memory is None:
            constant = Slot(leaf.shape, constant=leaf)
            self._constants.setdefault(storage_of(leaf), []).append(constant)
            return constant
        if _geometry(leaf) not in memory.views:
            if memory.whole is None:
                self.obstacle = "the model reads a noisy tensor's memory directly"
            view = (memory.whole, leaf.shape, leaf.stride(), leaf.storage_offset())
            self._steps.append(Step(aten.as_strided.default, view, {}, [self._new_slot(leaf)]))
        return memory.views[_geometry(leaf)]

    def _preserve_constants(self, tensor: Tensor) -> None:
        """The tape must keep the values that it read, whatever the model writes there later."""
        for slot in self._constants.pop(storage_of(tensor), []):
            assert slot.constant is not None
            slot.constant = slot.constant.clone()

    def _written_memory(self, tensor: Tensor) -> _NoisyMemory:
        memory = self._noisy.get(storage_of(tensor))
        if memory is None:
            # Noise is written into a noise-free tensor, as in `skip += noisy`: each draw starts from a copy.
            before = tensor.as_strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0).clone()
            memory = self._noisy[storage_of(tensor)] = _NoisyMemory()
            memory.whole = memory.views[_geometry(before)] = Slot(before.shape, memory)
            self._steps.append(Step(aten.clone.default, [Slot(before.shape, constant=before)], {}, [memory.whole]))
        self._writes_through_views |= memory.whole is not None or len(memory.views) > 1
        return memory


class _ExitWatch(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EXITS or func in _CONSTRUCTORS:
            read = args[0] if func in _EXITS else [arg for arg in args if isinstance(arg, (list, tuple))]
            if any(map(self.recorder.is_noisy, leaves(read))):
                self.recorder.obstacle = f"the model reads noisy values outside PyTorch ({func.__name__})"
        return func(*args, **(kwargs or {}))


def storage_of(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype


def written_by(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in _written_arguments(op)]


@cache
def _written_arguments(op: Any) -> list[tuple[int, str]]:
    arguments = enumerate(arguments_of(op).values())
    return [(index, each.name) for index, each in arguments if each.alias_info and each.alias_info.is_write]
