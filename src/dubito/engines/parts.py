"""A trace cut in two: what all draws share, and what each must repeat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from dubito.core.maps import Maps
from dubito.engines.forward import Forward
from dubito.engines.layout import aten
from dubito.engines.tape import Slot, Step, Tape, map_leaves
from dubito.engines.trace import Trace, Untraceable

Values = Mapping[Slot, Tensor]


@dataclass(frozen=True)
class Part:
    inputs: list[Slot]
    steps: list[Step]
    outputs: list[Slot]

    @classmethod
    def of(cls, steps: list[Step], wanted: Sequence[Slot]) -> "Part":
        made = {slot for step in steps for slot in step.makes()}
        read = dict.fromkeys(slot for step in steps for slot in step.reads() if slot.constant is None)
        outputs = [slot for slot in dict.fromkeys(wanted) if slot in made]
        return cls([slot for slot in read if slot not in made], steps, outputs)


class SplitTrace:
    """Runs a trace. To ``share``, it must have no writes in place.

    Args:
        compile: Gives a function from values that include a part's inputs to that part's outputs.
    """

    def __init__(self, trace: Trace, compile: Callable[[Part], Callable[[Values], Values]], share: bool = True) -> None:
        tape, noisy = trace.tape, set(trace.tape.noises)
        steps: dict[bool, list[Step]] = {False: [], True: []}
        for step in tape.steps:
            is_noisy = not (share and noisy.isdisjoint(step.reads()))
            steps[is_noisy].append(step)
            noisy.update(step.makes() if is_noisy else ())
        repeated = Part.of(steps[True], [tape.output, *tape.kept])
        shared = Part.of(steps[False], [tape.output, *tape.kept, *repeated.inputs])
        self._steps, self.shares_features = repeated.steps, share and noisy.isdisjoint(tape.kept)
        self.operations = len(shared.steps), len(repeated.steps)
        self._shared, self._repeated = (compile(part) if part.outputs else lambda _: {} for part in (shared, repeated))
        self.noises, self._resizes = tape.noises, tape.resizes
        self._images, self._output = trace.images, tape.output
        self._hooks = dict(zip(trace.hooks, tape.kept, strict=True))

    def draws(self, forward: Forward, noise_for: Callable[[Slot, int], Tensor]) -> Iterator[Maps]:
        """Each draw of ``forward``, whose captures are filled. ``noise_for`` gives a slot's value in a draw."""
        shared = self._run_shared(forward)
        for draw in range(forward.samples):
            values = shared | {slot: noise_for(slot, draw) for slot in self.noises}
            values.update(self._repeated(values))
            if draw == 0:
                self._fill_captures(forward, values)
            yield Maps(values[self._output][None], self._resizes)

    def rest(self, forward: Forward) -> Tape:
        """What each draw repeats, with the shared part run and in its place. It needs ``shares_features``."""
        shared = self._run_shared(forward)
        self._fill_captures(forward, shared)
        constants = {slot: Slot(slot.shape, constant=value) for slot, value in shared.items()}

        def filled(leaf: Any) -> Any:
            return constants.get(leaf, leaf) if isinstance(leaf, Slot) else leaf

        steps = [step.with_leaves(filled) for step in self._steps]
        noises = {slot: forward.in_turn(noise) for slot, noise in self.noises.items()}
        return Tape(noises, steps, filled(self._output), self._resizes)

    def _run_shared(self, forward: Forward) -> dict[Slot, Tensor]:
        images = {self._images: forward.images}
        return images | dict(self._shared(images))

    def _fill_captures(self, forward: Forward, values: Values) -> None:
        for capture in forward.captures:
            capture.input_size = tuple(forward.images.shape[2:])
            capture.features = {
                hook: values[self._hooks[hook]] for hook in capture.hooks.values() if hook in self._hooks
            }


def without_writes(trace: Trace) -> Trace:
    """Each write in place makes a new tensor instead, so that only its reads decide when a step may run."""
    latest: dict[object, dict[Slot, Slot]] = {}

    def current(leaf: Any) -> Any:
        if not isinstance(leaf, Slot) or leaf.memory not in latest:
            return leaf
        if leaf not in latest[leaf.memory]:
            raise Untraceable("the model writes to a tensor through a view of it")
        return latest[leaf.memory][leaf]

    steps = []
    for step in trace.tape.steps:
        args = map_leaves(current, step.args)
        kwargs = {name: map_leaves(current, value) for name, value in step.kwargs.items()}
        for memory in step.writes:
            latest[memory] = {}
        for slot in step.makes():
            if slot.memory in latest:
                latest[slot.memory][slot] = replace(slot)
        op = _pure(step) if step.writes else step.op
        steps.append(Step(op, args, kwargs, map_leaves(current, step.results), is_guard=step.is_guard))
    tape = replace(
        trace.tape, steps=steps, output=current(trace.tape.output), kept=map_leaves(current, trace.tape.kept)
    )
    return replace(trace, tape=tape)


def _pure(step: Step) -> Callable[..., Any]:
    name, overload = step.op.__name__.split(".")
    twin = getattr(getattr(aten, name[:-1], None), overload, None) if name.endswith("_") else None
    if twin is None:
        raise Untraceable(f"{step.op} can only work in place")
    return twin
