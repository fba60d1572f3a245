"""The operations that noise reaches in one pass, in a form that can be run again with other noise."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dubito.core.maps import Resize
from dubito.core.protocols import Noise
from dubito.core.torch_internals import named_arguments
from dubito.engines.layout import call


class Diverged(Exception):
    """With this noise the model's own code would have gone another way."""


@dataclass(eq=False)
class Slot:
    """A tensor on the tape. Views of one another share a ``memory``; a ``constant`` is the same in every draw."""

    shape: torch.Size
    memory: object = field(default_factory=object)
    constant: Tensor | None = None
    dtype: torch.dtype | None = None


@dataclass(eq=False)
class Step:
    """One operation, with slots in place of tensors.

    Attributes:
        results: A slot for each tensor returned, and the value itself for a number or truth value.
        writes: The memories that it changes in place.
        is_guard: The model's code may have branched on its value or shape, so it must come out the same.
    """

    op: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: list[Any]
    writes: list[object] = field(default_factory=list)
    is_guard: bool = False

    def reads(self) -> list[Slot]:
        return [leaf for leaf in leaves((*self.args, *self.kwargs.values())) if isinstance(leaf, Slot)]

    def makes(self) -> list[Slot]:
        return [result for result in self.results if isinstance(result, Slot)]

    def with_leaves(self, change: Callable[[Any], Any]) -> "Step":
        """With ``change`` applied to each argument, and then to each result."""
        args = map_leaves(change, self.args)
        kwargs = {name: map_leaves(change, value) for name, value in self.kwargs.items()}
        return replace(self, args=args, kwargs=kwargs, results=map_leaves(change, self.results))

    def named(self) -> dict[str, Any]:
        """Every argument by its name in the operation's schema."""
        return named_arguments(self.op, self.args, self.kwargs)


@dataclass
class Tape:
    """Steps from ``noises`` to ``output``, which is still to go through ``resizes``.

    ``writes_through_views`` means that the result depends on which tensors share memory, so their layout
    must stay as it was recorded. ``kept`` are wanted besides the output.
    """

    noises: dict[Slot, Noise]
    steps: list[Step]
    output: Slot
    resizes: tuple[Resize, ...] = ()
    writes_through_views: bool = False
    kept: Sequence[Slot] = ()

    def pruned(self) -> "Tape":
        """Without what neither the output nor a guard depends on, such as an auxiliary head."""
        needed, steps = {slot.memory for slot in (self.output, *self.kept)}, []
        for step in reversed(self.steps):
            if step.is_guard or not needed.isdisjoint([*step.writes, *(slot.memory for slot in step.makes())]):
                steps.append(step)
                needed.update(slot.memory for slot in step.reads())
        noises = {slot: noise for slot, noise in self.noises.items() if slot.memory in needed}
        return replace(self, noises=noises, steps=steps[::-1])

    def largest_tensor(self) -> int:
        """The most values that one draw needs in one tensor."""
        slots = [*self.noises, self.output, *(slot for step in self.steps for slot in step.makes())]
        return max(slot.shape.numel() for slot in slots)

    def play(self, noise_for: Callable[[Slot], Tensor], call: Callable[..., Any] = call) -> list[Tensor]:
        """The output, then ``kept``. Noise is fetched when it is first read, and tensors go once they are spent."""
        wanted = [self.output, *self.kept]
        last_reader = {slot: step for step in self.steps for slot in step.reads()}
        values: dict[Slot, Tensor] = {}

        def fetch(leaf: Any) -> Any:
            if not isinstance(leaf, Slot):
                return leaf
            if leaf.constant is not None:
                return leaf.constant
            if leaf not in values:
                values[leaf] = noise_for(leaf)
            return values[leaf]

        for step in self.steps:
            kwargs = {name: map_leaves(fetch, value) for name, value in step.kwargs.items()}
            _store(list(leaves(call(step.op, map_leaves(fetch, step.args), kwargs))), step, values)
            for slot in step.reads():
                if last_reader[slot] is step and slot not in wanted:
                    values.pop(slot, None)
        return [fetch(slot) for slot in wanted]


def _store(results: list[Any], step: Step, values: dict[Slot, Tensor]) -> None:
    if len(results) != len(step.results):
        raise Diverged
    for result, expected in zip(results, step.results, strict=True):
        if not isinstance(expected, Slot):
            if step.is_guard and not isinstance(result, Tensor) and result != expected:
                raise Diverged
        elif result.shape != expected.shape:
            raise Diverged
        else:
            values[expected] = result


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for part in value:
            yield from leaves(part)
    else:
        yield value


def map_leaves(change: Callable[[Any], Any], value: Any) -> Any:
    return [map_leaves(change, part) for part in value] if isinstance(value, (list, tuple)) else change(value)
