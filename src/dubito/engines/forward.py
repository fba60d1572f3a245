"""One draw through a shadow of the user's model."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError, ModelError, first_line
from dubito.core.memory import naming_lack_of_memory
from dubito.core.protocols import Noise, Posterior, Sampling, Task
from dubito.core.seeds import RandomFunctions, run_seeded, seeded, seeded_operations
from dubito.core.shadow import Weights, shadow_of
from dubito.core.torch_internals import unintercepted
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.engines.margins import Margins


class NoNoise(DubitoError):
    """A pass met none of the posterior's sites, so all draws would be the same."""


class Observer:
    """Watches one pass. This one only notes whether the model drew random numbers of its own."""

    used_generator = False

    def watching(self, model: nn.Module) -> AbstractContextManager[object]:
        """Around the call of ``model``, which is the shadow."""
        return nullcontext()

    def run(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of one operation."""
        return run_seeded(op, args, kwargs)

    def saw_input(self, images: Tensor) -> None:
        """The pass is about to begin."""

    def saw_noise(self, noise: Noise, value: Tensor) -> None:
        """``value`` is about to enter the model."""

    def saw_output(self, output: Tensor, used_generator: bool) -> None:
        """The pass has ended."""
        self.used_generator = used_generator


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
    """Everything that decides the draws of one call.

    Attributes:
        captures: They read features in draw 0.
        margins: What the model's map lacks around its input.
        weights: Whether the shadow shares the model's weights, which is safe once it is known not to write to them.
        one_by_one: Run each image alone, where the noise would otherwise depend on its place in the batch.
    """

    model: nn.Module
    task: Task
    posterior: Posterior
    images: Tensor
    seed: int
    samples: int
    bfloat16: bool = False
    captures: Sequence[FeatureCapture] = ()
    turn: Turn | None = None
    margins: Margins | None = None
    weights: Weights = "copied"
    one_by_one: bool = False

    def __call__(self, draw: int, observer: Observer | None = None, *, intercept: bool = True) -> Tensor:
        """The (B, K, *) output of one draw. Only if its operations are intercepted can an observer see them."""
        watcher, met = observer or Observer(), []

        def inject(noise: Noise) -> Tensor:
            noise = self.in_turn(noise)
            with unintercepted():
                value = noise.sample(range(draw, draw + 1))[0]
            met.append(noise)
            watcher.saw_noise(noise, value)
            return value

        models = [shadow_of(self.model, self.weights) for _ in range(len(self.images) if self.one_by_one else 1)]
        captures, outputs, used_generator = self.captures if draw == 0 else (), [], False
        with torch.inference_mode(), self.precision():
            images = self.images.clone()  # some models normalise their input in place
            watcher.saw_input(images)
            for index, model in enumerate(models):
                with ExitStack() as stack:
                    for capture in captures:
                        stack.enter_context(capture.watching(model, self.images, joined=index > 0))
                    stack.enter_context(watcher.watching(model))
                    seeding = seeded_operations(watcher.run, self.seed, draw) if intercept else seeded(self.seed, draw)
                    generators = stack.enter_context(seeding)
                    outputs.append(self._selected(model, images[index : index + 1] if models[1:] else images, inject))
                    output = _joined(outputs) if index == len(models) - 1 else images
                used_generator |= bool(generators and generators.were_used)
            watcher.saw_output(output, used_generator)
        if self.posterior.stochastic and not met:
            raise NoNoise("The model met no noise on this input; choose other sites with where=.")
        return output

    @property
    def cycle(self) -> int:
        """The number of draws in the set that this call's are taken from."""
        return self.turn.cycle if self.turn else self.samples

    @property
    def hooks(self) -> list[FeatureHook]:
        return [hook for capture in self.captures for hook in capture.hooks.values()]

    def first_image(self) -> "Forward":
        return replace(self, images=self.images[:1])

    def in_turn(self, noise: Noise) -> Noise:
        return _InTurn(noise, self.turn) if self.turn else noise

    def differentiable(self, value_of: Callable[[Noise], Tensor]) -> Tensor:
        """The output with these values in place of the noise. Gradients flow to them, never to the model."""
        model = shadow_of(self.model, "detached" if self.weights == "shared" else self.weights)
        with RandomFunctions():
            return self._selected(model, self.images.clone(), value_of)

    def precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.images.device.type, torch.bfloat16, enabled=self.bfloat16)

    def _selected(self, model: nn.Module, images: Tensor, inject: Callable[[Noise], Tensor]) -> Tensor:
        sampling = Sampling(self.seed, self.cycle, len(images), inject)
        given = self.margins.mirrored(images) if self.margins else images
        with self.posterior.active(model, sampling):
            output = self.task.select(_call(self.task, model, given), given)
        output = output if type(output) is Tensor else output.as_subclass(Tensor)
        return self.margins.over(output, images.shape[2:]) if self.margins else output


def _call(task: Task, model: nn.Module, images: Tensor) -> object:
    try:
        with naming_lack_of_memory(images.shape):
            return task.call(model, images)
    except DubitoError:
        raise
    except Exception as error:
        raise ModelError(
            f"The model failed on a {str(images.dtype).removeprefix('torch.')} input of shape "
            f"{tuple(images.shape)} ({first_line(error)}); check the size, channels and type that it takes."
        ) from error


def _joined(outputs: Sequence[Tensor]) -> Tensor:
    """A detector's tables may differ in their number of candidates, and are filled up with empty ones."""
    if len(outputs) == 1:
        return outputs[0]
    longest = max(each.shape[-1] for each in outputs)
    return torch.cat(
        [each if each.shape[-1] == longest else F.pad(each, (0, longest - each.shape[-1])) for each in outputs]
    )
