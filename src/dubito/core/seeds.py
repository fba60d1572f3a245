"""Randomness that is passed in. torch's global generators are the caller's, whose threads may be using them."""

import re
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dubito.core.torch_internals import Intercepted, Run, arguments_of, named_arguments, without_function_mode

aten = torch.ops.aten

# The functions that may lead to a random operation.
_RANDOM_NAMES = re.compile(
    "rand|normal|uniform|bernoulli|nomial|poisson|gamma|dirichlet|exponential|geometric|cauchy|gumbel|dropout|"
    "attention|rrelu|lstm|gru|rnn|fractional|orthogonal|sparse_$"
)
_FILLS = {"rand_like": aten.uniform_.default, "randn_like": aten.normal_.default}
_SWAP_LOCK = threading.RLock()


def generator(*key: int) -> np.random.Generator:
    """A generator that depends on ``key`` alone, so it is the same for every device."""
    return np.random.default_rng([len(key), *(part % 2**64 for part in key)])


def torch_generator(device: torch.device | str, *key: int) -> torch.Generator:
    return torch.Generator(device).manual_seed(int(generator(*key).integers(2**63)))


@dataclass
class Generators:
    """One for each device, made when it is first needed."""

    key: tuple[int, ...]
    intercepts_all: bool = False
    uses: int = 0
    _made: dict[torch.device, torch.Generator] = field(default_factory=dict)

    @property
    def were_used(self) -> bool:
        return self.uses > 0

    def on(self, device: torch.device) -> torch.Generator:
        self.uses += 1
        if device not in self._made:
            self._made[device] = torch_generator(device, *self.key)
        return self._made[device]


_CURRENT: ContextVar[Generators] = ContextVar("generators")


@contextmanager
def seeded(*key: int) -> Iterator[None]:
    """For a while, this thread's random numbers come from generators that depend on ``key`` alone, on every device."""
    with _drawing_from(Generators(key)), RandomFunctions():
        yield


@contextmanager
def seeded_operations(run: Run, *key: int) -> Iterator[Generators]:
    """``seeded``, for a caller that intercepts every operation anyway. ``run`` hands random ones to ``run_seeded``."""
    with _drawing_from(Generators(key, intercepts_all=True)) as generators, Intercepted(run):
        yield generators


@contextmanager
def _drawing_from(generators: Generators) -> Iterator[Generators]:
    token = _CURRENT.set(generators)
    try:
        yield generators
    finally:
        _CURRENT.reset(token)


def unwatched() -> AbstractContextManager[object]:
    """Inside ``seeded``, for a hot loop: only ``run_seeded`` and ``RandomFunctions`` then reach its generators."""
    return without_function_mode(RandomFunctions)


class RandomFunctions(TorchFunctionMode):
    """Hands them this thread's generators. Intercepting operations is slow, so it is done only inside those functions.

    Attributes:
        was_needed: Some function drew from them.
    """

    was_needed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        generators = _CURRENT.get(None) if _may_draw(getattr(func, "__name__", "")) else None
        if generators is None or generators.intercepts_all or _is_recomputed_later():
            return func(*args, **(kwargs or {}))
        uses = generators.uses
        with Intercepted(run_seeded):
            result = func(*args, **(kwargs or {}))
        self.was_needed |= generators.uses > uses
        return result


@cache
def _may_draw(name: str) -> bool:
    return bool(_RANDOM_NAMES.search(name))


def _is_recomputed_later() -> bool:
    """Activation checkpointing gets the same dropout again by rewinding the global generator, and no other."""
    return any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame, _ in traceback.walk_stack(None))


@cache
def is_random(op: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in op.tags


def run_seeded(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The result of an operation. Unless it was given a generator, it draws from this thread's."""
    if not is_random(op) or (generators := _CURRENT.get(None)) is None:
        return op(*args, **kwargs)
    named = named_arguments(op, args, kwargs)
    device = torch.device(
        named.get("device") or next((each.device for each in args if isinstance(each, Tensor)), "cpu")
    )
    if named.get("generator") is not None or device.type == "meta" or _is_switched_off(op, named):
        return op(*args, **kwargs)
    if twin := _taking_generator(op):
        place = list(arguments_of(twin)).index("generator")
        if place < len(args):
            return twin(*args[:place], generators.on(device), *args[place + 1 :], **kwargs)
        return twin(*args, **kwargs | {"generator": generators.on(device)})
    with Intercepted(run_seeded):
        result = _from_simpler_operations(op, args, kwargs)
    return _on_swapped_state(lambda: op(*args, **kwargs), generators.on(device)) if result is NotImplemented else result


def _is_switched_off(op: Any, named: dict[str, Any]) -> bool:
    """Dropout, attention and recurrent layers count as random, whatever their rate and mode."""
    rates = [named[name] for name in ("dropout", "dropout_p", *["p"] * ("dropout" in op.__name__)) if name in named]
    return False in (named.get("train"), named.get("training")) or 0 in rates


@cache
def _taking_generator(op: Any) -> Any:
    """The form of ``op`` that does, if there is one."""

    def others(form: Any) -> list[tuple[str, str]]:
        return [(name, str(each.type)) for name, each in arguments_of(form).items() if name != "generator"]

    forms = (getattr(op.overloadpacket, name) for name in op.overloadpacket.overloads())
    return next((each for each in forms if "generator" in arguments_of(each) and others(each) == others(op)), None)


def _from_simpler_operations(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    if name in _FILLS:
        return _FILLS[name](aten.empty_like(*args, **kwargs))
    if name == "randint_like":
        return aten.random_(aten.empty_like(args[0], **kwargs), *map(int, args[1:]))
    if name == "native_dropout":
        kept = torch.empty_like(args[0]).bernoulli_(1 - args[1])
        return args[0] * kept / (1 - args[1]), kept.bool()
    return op.decompose(*args, **kwargs)


def _on_swapped_state(work: Callable[[], Any], own: torch.Generator) -> Any:
    """An accelerator's fused attention and recurrent kernels read the device's generator, and take no other."""
    if own.device.type == "cpu":
        return work()
    module = torch.get_device_module(own.device)
    with _SWAP_LOCK:
        before = module.get_rng_state(own.device)
        module.set_rng_state(own.get_state(), own.device)
        try:
            return work()
        finally:
            own.set_state(module.get_rng_state(own.device))
            module.set_rng_state(before, own.device)


@contextmanager
def forked_global_generator() -> Iterator[None]:
    """For a user's script, which may call ``torch.manual_seed`` and must then build what it builds anywhere else."""
    with _SWAP_LOCK, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(torch_generator("cpu").initial_seed())
        yield
