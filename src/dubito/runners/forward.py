"""One draw through the user's model, which is left as it was."""

import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError, ModelError, first_line
from dubito.core.modules import swapped
from dubito.core.protocols import Noise, Posterior, Sampling, Task
from dubito.core.seeds import borrowed_generators
from dubito.runners.taps import Capture

_LOCKS: "WeakKeyDictionary[nn.Module, threading.RLock]" = WeakKeyDictionary()


class NoNoise(DubitoError):
    """A pass met none of the posterior's sites, so all draws would be the same."""


class Observer:
    """Watches one pass. This one sees nothing."""

    def watching(self) -> AbstractContextManager[object]:
        return nullcontext()

    def saw_input(self, images: Tensor) -> None:
        """The pass is about to begin."""

    def saw_noise(self, noise: Noise, value: Tensor) -> None:
        """``value`` is about to enter the model."""

    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        """The pass has ended; ``used_generator`` if the model drew random numbers of its own."""


@dataclass(frozen=True)
class Turn:
    """For video: a call's draws are those from ``first`` on, of a set of ``cycle`` that frames take in turn."""

    first: int
    cycle: int


@dataclass(frozen=True)
class _InTurn:
    noise: Noise
    turn: Turn

    def sample(self, draws: range) -> Tensor:
        places = ((self.turn.first + draw) % self.turn.cycle for draw in draws)
        return torch.cat([self.noise.sample(range(place, place + 1)) for place in places])

    def describe(self) -> str:
        return self.noise.describe()


@dataclass(frozen=True)
class Forward:
    """Everything that decides the draws of one call. ``captures`` read features in draw 0."""

    model: nn.Module
    task: Task
    posterior: Posterior
    images: Tensor
    seed: int
    samples: int
    bfloat16: bool = False
    captures: Sequence[Capture] = ()
    turn: Turn | None = None

    def __call__(self, draw: int, observer: Observer | None = None) -> Tensor:
        """The (B, K, *) output of one draw."""
        watcher, met = observer or Observer(), []

        def inject(noise: Noise) -> Tensor:
            noise = self.in_turn(noise)
            with torch._C._DisableTorchDispatch():
                value = noise.sample(range(draw, draw + 1))[0]
            met.append(noise)
            watcher.saw_noise(noise, value)
            return value

        with (
            self.lock(),
            _evaluating(self.model),
            borrowed_generators(self.images.device, self.seed, draw) as used_generator,
            torch.inference_mode(),
            self.precision(),
            ExitStack() as hooks,
        ):
            for capture in self.captures if draw == 0 else ():
                hooks.enter_context(capture.watching(self.model, self.images))
            images = self.images.clone()  # some models normalise their input in place
            watcher.saw_input(images)
            with watcher.watching(), self._active(inject):
                output = self.task.select(_call(self.task, self.model, images), images)
            watcher.saw_output(output, used_generator())
        if self.posterior.stochastic and not met:
            raise NoNoise("The model met no noise on this input; choose other sites with where=.")
        return output

    def in_turn(self, noise: Noise) -> Noise:
        return _InTurn(noise, self.turn) if self.turn else noise

    def differentiable(self, value_of: Callable[[Noise], Tensor]) -> Tensor:
        """The output with these values in place of the noise. Gradients flow to them, never to the model."""
        constants = {name: each.detach() for name, each in self.model.named_parameters()}
        with self.lock(), _evaluating(self.model), swapped(self.model, constants), self._active(value_of):
            return self.task.select(_call(self.task, self.model, self.images.clone()), self.images)

    def _active(self, inject: Callable[[Noise], Tensor]) -> AbstractContextManager[object]:
        samples = self.turn.cycle if self.turn else self.samples
        return self.posterior.active(self.model, Sampling(self.seed, samples, len(self.images), inject))

    def lock(self) -> AbstractContextManager[object]:
        """Held while hooks or flags are on the model, so that threads may share it."""
        return _LOCKS.setdefault(self.model, threading.RLock())

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.images.device.type, torch.bfloat16, enabled=self.bfloat16)


def _call(task: Task, model: nn.Module, images: Tensor) -> object:
    try:
        return task.call(model, images)
    except DubitoError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model failed on a {str(images.dtype).removeprefix('torch.')} input of shape "
            f"{tuple(images.shape)} ({first_line(error)}); check the size, channels and type that it takes."
        ) from error


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for a while. Tensors that the model caches meanwhile are dropped: they could not train."""
    modules = list(model.modules())
    training = [module for module in modules if module.training]
    stores = [store for module in modules for store in (vars(module), module._buffers) if isinstance(store, dict)]
    saved = [store.copy() for store in stores]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
        for store, before in zip(stores, saved, strict=True):
            if len(store) == len(before) and all(map(operator.is_, store.values(), before.values())):
                continue
            for name in [name for name, value in store.items() if value is not before.get(name)]:
                if isinstance(store[name], Tensor):
                    del store[name]
                    store.update({name: before[name]} if name in before else {})
