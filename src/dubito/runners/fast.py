"""One real pass, then only what the noise reaches for every other draw."""

import math
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

from dubito.core.errors import ModelError, first_line
from dubito.core.maps import Maps
from dubito.runners.forward import Forward
from dubito.runners.plain import PlainRunner
from dubito.runners.recorder import Recorder
from dubito.runners.rewrite import optimised
from dubito.runners.tape import Diverged, Tape

# Draws are played together while their largest tensor stays within this many values.
_GROUP_VALUES = {"cpu": 4_000_000}
_ACCELERATOR_GROUP_VALUES = 64_000_000
# Past this many draws a group must be tiny, so that memory does not grow with the number of draws.
_GROUP_DRAWS, _TINY_GROUP_VALUES = 16, 100_000


class FastRunner:
    """Gives what the plain loop gives, and turns to that loop for any model or draw where it could not."""

    def __init__(self) -> None:
        self._trusted: bool | None = None

    def draws(self, forward: Forward) -> Iterator[Maps]:
        """The outputs of all draws, in order and in groups."""
        output, tape, _ = self._plan(forward)
        yield Maps(output[None])
        del output
        if tape is None:
            yield from PlainRunner().draws(forward, first=1)
            return
        for group in _groups(tape, forward):
            try:
                yield _play(tape, forward, group)
            except (Diverged, RuntimeError):
                yield from (_play_or_rerun(tape, forward, draw) for draw in group)

    def explain(self, forward: Forward) -> str:
        _, tape, recorder = self._plan(forward)
        if tape is None:
            return f"Every draw runs the whole model, because {recorder.obstacle}."
        text = f"One pass runs {recorder.operations} operations. Each further draw repeats only {len(tape.steps)}"
        return text + (", and is resized inside the summary." if tape.resizes else ".")

    def _plan(self, forward: Forward) -> tuple[Tensor, Tape | None, Recorder]:
        """The output of draw 0, and the tape for the rest if there can be one."""
        recorder = Recorder()
        if self._trusted is not False:
            try:
                output = forward(0, recorder)
            except ModelError as error:
                recorder.obstacle = f"it cannot be recorded ({first_line(error.__cause__ or error)})"
            else:
                with torch.inference_mode():
                    tape = recorder.tape and optimised(recorder.tape)
                if self._trusted is None:
                    self._trusted = _agrees_with_plain_loop(output, tape, forward)
                if self._trusted:
                    return output, tape, recorder
        recorder.obstacle = recorder.obstacle or "a replayed draw did not match the model's own"
        return forward(0), None, recorder


def _groups(tape: Tape, forward: Forward) -> list[range]:
    values = max(tape.largest_tensor(), 1)
    budget = _GROUP_VALUES.get(forward.images.device.type, _ACCELERATOR_GROUP_VALUES)
    most = max(min(budget // values, _GROUP_DRAWS), _TINY_GROUP_VALUES // values, 1)
    if tape.writes_through_views or not tape.noises:
        most = 1
    rest = range(1, forward.samples)
    size = math.ceil(len(rest) / math.ceil(len(rest) / most)) if rest else 1
    return [rest[start : start + size] for start in range(0, len(rest), size)]


def _play(tape: Tape, forward: Forward, draws: range) -> Maps:
    with torch.inference_mode(), forward.precision():
        if len(draws) == 1:
            return Maps(tape.play(lambda slot: tape.noises[slot].sample(draws)[0])[None], tape.resizes)
        noises = {slot: noise.sample(draws) for slot, noise in tape.noises.items()}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")  # vmap loops over that one step
            outputs = torch.vmap(
                lambda *values: tape.play(dict(zip(noises, values, strict=True)).__getitem__)
            )
            return Maps(outputs(*noises.values()), tape.resizes)


def _play_or_rerun(tape: Tape, forward: Forward, draw: int) -> Maps:
    try:
        return _play(tape, forward, range(draw, draw + 1))
    except (Diverged, RuntimeError):
        return Maps(forward(draw)[None])


def _agrees_with_plain_loop(first_output: Tensor, tape: Tape | None, forward: Forward) -> bool:
    """Catches what no operation shows, such as a custom kernel or code that relies on the memory layout."""
    draw = 1 if tape and forward.samples > 1 else 0
    expected = forward(draw)
    found = _play_or_rerun(tape, forward, draw).whole()[0] if tape and draw else first_output
    exact = expected.is_cpu and expected.itemsize >= 4 and not forward.bfloat16
    finite = expected.nan_to_num(0, 0, 0)
    tolerance = float(torch.linalg.vector_norm(finite, math.inf)) * (1e-4 if exact else 5e-2)
    return found.shape == expected.shape and not ((found - expected).abs_() > tolerance).any()
