"""One real pass, then only what the noise reaches for every other draw."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, ModelError, first_line
from dubito.core.maps import Maps
from dubito.runners.forward import Forward
from dubito.runners.heap import keep_freed_memory
from dubito.runners.plain import PlainRunner
from dubito.runners.recorder import Recorder
from dubito.runners.rewrite import optimised
from dubito.runners.survey import is_one_layer
from dubito.runners.tape import Diverged, Tape

# Draws are played together while their largest tensor stays within this many values.
_GROUP_VALUES = {"cpu": 4_000_000}
_ACCELERATOR_GROUP_VALUES = 64_000_000
# Past this many draws a group must be tiny, so that memory does not grow with the number of draws.
_GROUP_DRAWS, _TINY_GROUP_VALUES = 16, 100_000
_ENOUGH_TOGETHER = 5
_CHECKED_SIDE = 512


class FastRunner:
    """Gives what the plain loop gives, and turns to that loop for any model or draw where it could not."""

    def __init__(self) -> None:
        self._trusted: bool | None = None
        keep_freed_memory()
        # Where vmap has no rule for a step it loops over the draws, and would print a warning each time.
        torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]

    def draws(self, forward: Forward) -> Iterator[Maps]:
        """The outputs of all draws, in order and in groups."""
        return gathered(self._as_computed(forward))

    def _as_computed(self, forward: Forward) -> Iterator[Maps]:
        first, tape = self._plan(forward)[:2]
        # Through a single layer, playing draw 0 again costs less than joining it to the others.
        start = int(tape is None or forward.samples < _ENOUGH_TOGETHER or not is_one_layer(tape))
        if start:
            yield first
        del first
        yield from replayed(tape, forward, range(start, forward.samples)) if tape else PlainRunner().draws(forward, 1)

    def explain(self, forward: Forward) -> str:
        _, tape, recorder = self._plan(forward)
        if tape is None:
            return f"Every draw runs the whole model, because {recorder.obstacle}."
        text = f"One pass runs {recorder.operations} operations. Each further draw repeats only {len(tape.steps)}"
        return text + (", and is resized inside the summary." if tape.resizes else ".")

    def _plan(self, forward: Forward) -> tuple[Maps, Tape | None, Recorder]:
        """Draw 0, and the tape for the rest if there can be one."""
        recorder = Recorder()
        try:
            if self._trusted is None:
                self._trusted = _passes_check(forward)
            if self._trusted:
                return *_record(forward, recorder), recorder
            recorder.obstacle = "a replayed draw did not match the model's own"
        except ModelError as error:
            recorder.obstacle = f"it cannot be recorded ({first_line(error.__cause__ or error)})"
        return Maps(forward(0)[None]), None, recorder


def _record(forward: Forward, recorder: Recorder) -> tuple[Maps, Tape | None]:
    output = forward(0, recorder)
    with torch.inference_mode():
        tape = recorder.tape and optimised(recorder.tape)
    if tape and tape.resizes and tape.output in recorder.last_resized:
        return Maps(recorder.last_resized[tape.output][None], tape.resizes), tape
    return Maps(output[None]), tape


def replayed(tape: Tape, forward: Forward, draws: range) -> Iterator[Maps]:
    for group in _groups(tape, forward, draws):
        try:
            yield _play(tape, forward, group)
        except (Diverged, RuntimeError):
            yield from (_play_or_rerun(tape, forward, draw) for draw in group)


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
    joined = Maps(torch.cat([maps.values for maps in held]), held[0].resizes) if len(held) > 1 else held[0]
    held.clear()
    return joined


def _groups(tape: Tape, forward: Forward, rest: range) -> list[range]:
    values = max(tape.largest_tensor(), 1)
    budget = _GROUP_VALUES.get(forward.images.device.type, _ACCELERATOR_GROUP_VALUES)
    most = max(min(budget // values, _GROUP_DRAWS), _TINY_GROUP_VALUES // values, 1)
    if tape.writes_through_views or not tape.noises:
        most = 1
    size = math.ceil(len(rest) / math.ceil(len(rest) / most)) if rest else 1
    return [rest[start : start + size] for start in range(0, len(rest), size)]


def _play(tape: Tape, forward: Forward, draws: range) -> Maps:
    with torch.inference_mode(), forward.precision():
        if len(draws) == 1:
            return Maps(tape.play(lambda slot: tape.noises[slot].sample(draws)[0])[None], tape.resizes)
        noises = {slot: noise.sample(draws) for slot, noise in tape.noises.items()}
        outputs = torch.vmap(lambda *values: tape.play(dict(zip(noises, values, strict=True)).__getitem__))
        return Maps(outputs(*noises.values()), tape.resizes)


def _play_or_rerun(tape: Tape, forward: Forward, draw: int) -> Maps:
    try:
        return _play(tape, forward, range(draw, draw + 1))
    except (Diverged, RuntimeError):
        return Maps(forward(draw)[None])


def _passes_check(forward: Forward) -> bool:
    """Catches what no operation shows, such as a custom kernel or code that relies on the memory layout."""
    corner = forward.images[:2, ..., :_CHECKED_SIDE, :_CHECKED_SIDE] if forward.images.ndim > 3 else None
    if corner is not None and corner.shape != forward.images.shape:
        with suppress(DubitoError):
            return _agrees_with_plain_loop(replace(forward, images=corner))
    return _agrees_with_plain_loop(forward)


def _agrees_with_plain_loop(forward: Forward) -> bool:
    forward = replace(forward, samples=max(2, forward.samples), captures=())
    first, tape = _record(forward, Recorder())
    if tape and tape.steps:
        forward.task.see_last_step(tape.steps[-1].op.__name__.partition(".")[0].strip("_"))
    found = (_play_or_rerun(tape, forward, 1) if tape else first).whole()[0]
    expected = forward(1 if tape else 0)
    # Rounding can swap a detector's candidates that score nearly alike, so a table may agree in any order.
    in_any_order = found.ndim == 3 and agrees(found.sort().values, expected.sort().values, forward.bfloat16)
    return in_any_order or agrees(found, expected, forward.bfloat16)


def agrees(found: Tensor, expected: Tensor, bfloat16: bool = False) -> bool:
    """Whether two results differ by no more than rounding."""
    if found.shape != expected.shape:
        return False
    exact = expected.is_cpu and expected.itemsize >= 4 and not bfloat16
    tolerance = expected.nan_to_num(0, 0, 0).abs().max() * (1e-4 if exact else 5e-2)
    return not ((found - expected).abs() > tolerance).any()
