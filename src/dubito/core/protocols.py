"""The seams between methods, tasks and runners.

Shapes use one alphabet throughout: S draws, B batch, C classes or outputs, * any spatial axes.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import ClassVar, Protocol

from torch import Tensor, nn

from dubito.core.maps import Maps
from dubito.core.summary import Summary


class Noise(Protocol):
    """One tensor that differs from draw to draw, such as the mask at one dropout site."""

    def sample(self, draws: range) -> Tensor:
        """Its value in each of ``draws``, stacked. The same draw always gives the same value."""

    def describe(self) -> str: ...


@dataclass(frozen=True)
class Sampling:
    """What a posterior is told about one forward pass.

    It must get every random tensor from ``inject``: that is how a runner learns what the noise reaches.
    """

    seed: int
    samples: int
    batch_size: int
    inject: Callable[[Noise], Tensor]


@dataclass(frozen=True)
class Site:
    """Noise that reaches the model's output, and the name of the module that it enters."""

    module: str
    noise: Noise


class Posterior(Protocol):
    """What varies between draws. A frozen dataclass of JSON values that knows nothing of tasks."""

    name: ClassVar[str]
    stochastic: ClassVar[bool]

    def check(self, model: nn.Module) -> None:
        """Refuse a model that this posterior cannot work on."""

    def placed(self, model: nn.Module, survey: "Callable[[Posterior], Sequence[Site]]") -> "Posterior":
        """This posterior with its sites decided. ``survey`` costs one pass and lists a candidate's sites."""

    def alternatives(self, placed: "Posterior") -> "Sequence[Posterior]":
        """Settings for ``fit`` to choose from on held-out data, given what ``placed`` returned."""

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        """A context in which one call of ``model`` is one draw."""


class Task(Protocol):
    """What one output means. A frozen dataclass of JSON values that knows nothing of methods."""

    name: ClassVar[str]

    def select(self, output: object, images: Tensor) -> Tensor:
        """The tensor of interest in whatever the model returned, with the batch first."""

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        """Whether a selected tensor of this shape is a map over images of that shape."""

    def decode(self, selected: Maps) -> Maps:
        """What this task's summary adds: logits for classes."""

    def summary(self, decoded: Maps, variance: bool) -> Summary:
        """An empty summary for draws like these. ``variance`` asks for it where it is optional."""

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """Users' targets for predictions of ``shape``, (B, C, *), in the form that metrics read."""

    def each_draw(self, decoded: Maps) -> Tensor:
        """(S, B, C, *) probabilities or means."""
