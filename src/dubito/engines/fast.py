"""One real pass, then only what the noise reaches for every other draw."""

import math
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from dubito.core.errors import first_line
from dubito.core.fallbacks import log_fallback
from dubito.core.maps import Maps
from dubito.core.torch_internals import quiet_vmap
from dubito.engines.agreement import agrees
from dubito.engines.forward import Forward, Observer
from dubito.engines.layout import CONVOLUTIONS, aten
from dubito.engines.plain import further_draws
from dubito.engines.recorder import Recorder
from dubito.engines.rewrite import optimised
from dubito.engines.sites import is_one_layer
from dubito.engines.tape import Diverged, Tape
from dubito.engines.tiled_maps import TiledMaps

# Draws are played together while their largest tensor stays within this many values.
_GROUP_VALUES = {"cpu": 4_000_000}
_ACCELERATOR_GROUP_VALUES = 64_000_000
# Past this many draws a group must be tiny, so that memory does not grow with the number of draws.
_GROUP_DRAWS, _TINY_GROUP_VALUES = 16, 100_000
_ENOUGH_TOGETHER = 5
_DRAWS_TRIED, _MOST_CHECKS = 8, 3
_MISMATCH = "a replayed draw did not match the model's own"
_DIVERGES = "the noise changes a branch or a shape in the model's code"


@dataclass
class _Plan:
    """Draw 0, and the tape for the rest, or the reason why there is none. ``reruns`` counts the draws that left it."""

    first: Maps | None
    tape: Tape | None
    operations: int
    obstacle: str | None
    used_generator: bool
    reruns: list[int] = field(default_factory=list)


class FastEngine:
    """Gives what the plain loop gives, and turns to that loop for any model or draw where it could not.

    Each sequence of operations is checked against the plain loop the first time that it is recorded.
    """

    def __init__(self) -> None:
        self._faults: dict[object, str | None] = {}
        self._checks: Counter[object] = Counter()

    def draws(self, forward: Forward) -> Iterator[Maps]:
        """The outputs of all draws, in order and in groups."""
        plan = self._plan(forward)
        if plan.obstacle and forward.samples > 1:
            log_fallback(f"Every draw runs the whole {type(forward.model).__name__}", plan.obstacle)
        return gathered(_as_computed(plan, forward))

    def explain(self, forward: Forward) -> str:
        """It computes the draws, and reports what they took."""
        plan = self._plan(forward)
        if plan.tape is None:
            return f"Every draw runs the whole model, because {plan.obstacle}."
        deque(_as_computed(plan, forward), maxlen=0)
        text, steps = f"One pass runs {plan.operations} operations.", len(plan.tape.steps)
        if plan.reruns:
            return (
                f"{text} {len(plan.reruns)} of the {forward.samples - 1} further draws ran the whole model, because "
                f"{_DIVERGES}; each of the others ran {steps} operations."
            )
        ending = ", and is resized inside the summary." if plan.tape.resizes else "."
        return f"{text} Each further draw repeats only {steps}{ending}"

    def _plan(self, forward: Forward) -> _Plan:
        recorder = Recorder()
        if (output := recorder.record(forward)) is None:
            output = forward(0, plain := Observer())
            return _Plan(Maps(output[None]), None, 0, recorder.obstacle, plain.used_generator)
        with torch.inference_mode():
            tape = recorder.tape and optimised(recorder.tape)
        if tape and tape.resizes and tape.output in recorder.last_resized:
            first = Maps(recorder.last_resized[tape.output][None], tape.resizes)
        else:
            first = Maps(output[None])
        del output  # at full size, it may be large
        program = tape and hash((forward.samples > 1, *(step.op for step in tape.steps)))
        fault = self._faults[program] if program in self._faults else self._check(program, first, tape, forward)
        if fault == _MISMATCH:
            first = Maps(forward(0)[None])
        obstacle = recorder.obstacle or fault
        return _Plan(first, None if fault else tape, recorder.operations, obstacle, recorder.used_generator)

    def _check(self, program: object, first: Maps, tape: Tape | None, forward: Forward) -> str | None:
        """A blank or broken input proves nothing, so then the next is checked too."""
        fault, is_conclusive = _fault(first, tape, replace(forward, captures=()))
        self._checks[program] += 1
        if is_conclusive or self._checks[program] >= _MOST_CHECKS:
            self._faults[program] = fault
        return fault


def _as_computed(plan: _Plan, forward: Forward) -> Iterator[Maps]:
    tape, first, plan.first = plan.tape, plan.first, None
    # Through a single layer, playing draw 0 again costs less than joining it to the others.
    start = int(tape is None or forward.samples < _ENOUGH_TOGETHER or not is_one_layer(tape))
    if start and first:
        yield first
    del first
    draws = range(start, forward.samples)
    yield from (
        replayed(tape, forward, draws, plan.reruns.append) if tape else further_draws(forward, plan.used_generator)
    )


def replayed(
    tape: Tape, forward: Forward, draws: range, on_rerun: Callable[[int], None] = lambda draw: None
) -> Iterator[Maps]:
    def alone(draw: int) -> Maps:
        if maps := _played(tape, forward, range(draw, draw + 1)):
            return maps
        on_rerun(draw)
        log_fallback(f"Some draws run the whole {type(forward.model).__name__}", _DIVERGES)
        return Maps(forward(draw)[None])

    for group in _groups(tape, forward, draws):
        together = [_played(tape, forward, group)] if len(group) > 1 else [None]
        if together[0]:
            yield together.pop()  # type: ignore[misc]  # so that it is gone before the next group is computed
        else:
            yield from map(alone, group)


def gathered(groups: Iterator[Maps]) -> Iterator[Maps]:
    """Joins small groups, since the summary's cost for each draw falls as more of them come together."""
    held: list[Maps] = []
    for maps in groups:
        is_enough = len(maps.values) >= _ENOUGH_TOGETHER and maps.values.numel() > _TINY_GROUP_VALUES
        if held and (is_enough or (held[0].resizes, held[0].values.shape[1:]) != (maps.resizes, maps.values.shape[1:])):
            yield _joined(held)
        held.append(maps)
        count = sum(len(each.values) for each in held)
        if is_enough or count >= _GROUP_DRAWS - 2 or (count + 1) * maps.values[0].numel() > _GROUP_VALUES["cpu"]:
            del maps
            yield _joined(held)
    if held:
        yield _joined(held)


def _joined(held: list[Maps]) -> Maps:
    """Empties ``held``."""
    joined = TiledMaps(torch.cat([maps.values for maps in held]) if len(held) > 1 else held[0].values, held[0].resizes)
    held.clear()
    return joined


def _groups(tape: Tape, forward: Forward, rest: range) -> list[range]:
    values = max(tape.largest_tensor(), 1)
    budget = _GROUP_VALUES.get(forward.images.device.type, _ACCELERATOR_GROUP_VALUES)
    most = max(min(budget // values, _GROUP_DRAWS, *_worth_stacking(tape)), _TINY_GROUP_VALUES // values, 1)
    if tape.writes_through_views or not tape.noises:
        most = 1
    size = math.ceil(len(rest) / math.ceil(len(rest) / most)) if rest else 1
    return [rest[start : start + size] for start in range(0, len(rest), size)]


def _worth_stacking(tape: Tape) -> Iterator[int]:
    """For each CPU convolution of shared features with masked weights, how many draws it gains from.

    Stacked weights that outgrow the features save no reading, and each copy of them takes fresh pages of memory.
    """
    masked = {slot for step in tape.steps if step.op is aten.mul.Tensor for slot in step.makes()}
    for features, weight in (step.args[:2] for step in tape.steps if step.op in CONVOLUTIONS):
        if weight in masked and features.constant is not None and features.constant.is_cpu:
            yield max(4, 2 * features.shape.numel() // weight.shape.numel())


def _played(tape: Tape, forward: Forward, draws: range) -> Maps | None:
    """None where the tape does not hold for these draws, or they do not fit in memory together."""
    try:
        with torch.inference_mode(), forward.precision(), quiet_vmap():
            if len(draws) == 1:
                return Maps(tape.play(lambda slot: tape.noises[slot].sample(draws)[0])[0][None], tape.resizes)
            outputs = torch.vmap(lambda *values: tape.play(dict(zip(tape.noises, values, strict=True)).__getitem__)[0])
            return Maps(outputs(*(noise.sample(draws) for noise in tape.noises.values())), tape.resizes)
    except (Diverged, RuntimeError) as error:
        if len(draws) > 1:
            reason = _DIVERGES if isinstance(error, Diverged) else f"together they failed ({first_line(error)[:80]})"
            log_fallback(f"The draws of {type(forward.model).__name__} run one at a time", reason)
        return None


def _fault(first: Maps, tape: Tape | None, forward: Forward) -> tuple[str | None, bool]:
    """Why the tape cannot stand for the model, if so, and whether this input was able to tell.

    It catches what no operation shows, such as a custom kernel or code that relies on the memory layout.
    """
    draw, found = 0, first
    if tape and forward.samples > 1:
        # As draws are really played: several together, or else one at a time.
        groups = _groups(tape, forward, range(1, min(forward.samples, 3)))
        groups += [range(each, each + 1) for each in range(1, min(forward.samples, _DRAWS_TRIED))]
        played = ((group[0], maps) for group in groups if (maps := _played(tape, forward, group)))
        if (pair := next(played, None)) is None:
            return _DIVERGES, False
        draw, found = pair
    expected = forward(draw)
    replay, other = (replace(each, values=each.values[:1]).whole()[0] for each in (found, first))
    if not (agrees(replay, expected, forward.bfloat16) or forward.task.has_likelihood):
        # Rounding can swap a detector's candidates that score nearly alike, so its table may agree in any order.
        replay, other, expected = (each.sort().values for each in (replay, other, expected))
    if not agrees(replay, expected, forward.bfloat16):
        return _MISMATCH, True
    error, effect = ((each - expected).nan_to_num(0, 0, 0).norm() for each in (replay, other))
    return None, not expected.isnan().any() and (draw == 0 or bool(effect > 2 * error))
