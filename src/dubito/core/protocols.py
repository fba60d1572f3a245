"""The seams between methods, tasks and runners.

Shapes use one alphabet throughout: S draws, B batch, C classes or outputs, * any spatial axes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import Tensor, nn

from dubito.core.maps import Maps
from dubito.core.prediction import Prediction
from dubito.core.summary import Summary

if TYPE_CHECKING:
    from dubito.tasks.judges.base import Judge
    from dubito.tasks.objectives.base import Objective
    from dubito.tasks.views.base import View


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


FindSites = Callable[["Posterior"], Sequence[Site]]
"""Costs one pass, and lists the sites of a candidate."""


class Posterior:
    """What varies between draws. It knows nothing of tasks.

    Each is a frozen dataclass whose fields are its options, as JSON values, and ``learned``, which ``fit`` fills.
    """

    name: ClassVar[str]
    stochastic: ClassVar[bool] = True
    needs_labels: ClassVar[bool] = True
    masks_values: ClassVar[bool] = False
    """Whether its noise has the shape of the model's features, and so has to find the batch in them."""
    learned: Any = None

    @property
    def distinct_draws(self) -> int | None:
        """Their number, if it is finite."""
        return None

    @property
    def basis(self) -> Tensor | None:
        """For a closed form, the ``basis`` of the maps that the model gives while it is active."""
        return None

    def check(self, model: nn.Module) -> None:
        """Refuse a model that this posterior cannot work on, or options that make no sense."""

    def for_model(self, model: nn.Module) -> "Posterior":
        """The form of this method that suits ``model``."""
        return self

    def learns(self, model: nn.Module) -> bool:
        """Whether it needs ``fit`` before it can predict."""
        return False

    def placed(self, model: nn.Module, find_sites: FindSites) -> "Posterior":
        """This posterior with its sites decided."""
        return self

    def fitted(self, context: "FitContext") -> "Posterior":
        """This posterior, or a better one, after learning from data."""
        return self

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        """A context in which one call of ``model`` is one draw. That is a shadow, which it may hook and change."""
        raise NotImplementedError


class Task:
    """What one output means. A frozen dataclass of JSON values that knows nothing of methods.

    One that ``has_likelihood`` also defines all from ``targets`` on, which the methods that learn need.
    """

    name: ClassVar[str]
    label_kind: ClassVar[str]
    """Which labels of a data set it reads, by the name of the built-in task that they were made for."""
    has_likelihood: ClassVar[bool] = True
    finds_objects: ClassVar[bool] = False
    """Whether its results vary in number and order, so that they make no fixed graph and cannot be smoothed."""

    def view(self) -> "View":
        """How its predictions are drawn and written to files."""
        raise NotImplementedError

    def judge(self) -> "Judge":
        """How its predictions are measured against labels."""
        raise NotImplementedError

    def objective(self) -> "Objective":
        """How a model is trained for it."""
        raise NotImplementedError

    def calibration(self) -> Any:
        """One that changes nothing."""
        raise NotImplementedError

    def call(self, model: nn.Module, images: Tensor) -> object:
        return model(images)

    def select(self, output: object, images: Tensor) -> Tensor:
        """The tensor of interest in whatever the model returned, with the batch first."""
        raise NotImplementedError

    def after_activation(self) -> "Task":
        """This task for a model that ends in a sigmoid or softmax."""
        return self

    def check_activation(self, selected: Tensor) -> None:
        """Refuse options that make no sense for this output of such a model."""

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        """Whether a selected tensor of this shape is a map over images of that shape."""
        raise NotImplementedError

    def decode(self, selected: Maps) -> Maps:
        """What this task's summary adds: logits for classes."""
        raise NotImplementedError

    def summary(self, decoded: Maps, variance: bool) -> Summary:
        """An empty summary for draws like these. ``variance`` asks for it where it is optional."""
        raise NotImplementedError

    def each_draw(self, decoded: Maps) -> Tensor:
        """(S, B, C, *) probabilities or means."""
        raise NotImplementedError

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """Users' targets for predictions of ``shape``, (B, C, *), in the form that metrics read."""
        raise NotImplementedError

    def nll(self, selected: Tensor, targets: Tensor) -> Tensor:
        """The loss of (B, K, *) outputs: nats for each target, and 0 where it is missing."""
        raise NotImplementedError

    def curvature_root(self, selected: Tensor, vectors: Tensor) -> Tensor:
        """L times ``vectors`` along axis 1, where L L^T is the Fisher information of each output."""
        raise NotImplementedError

    def with_noise_of(self, selected: Tensor, targets: Tensor) -> "Task":
        """This task with any noise level that its likelihood lacks taken from these errors."""
        return self

    def divergence(self, student: Prediction, teacher: Prediction) -> Tensor:
        """How far apart the two are in all but their epistemic uncertainty, in about nats."""
        raise NotImplementedError


class CachedBatch(Protocol):
    """One batch, of which only what the noise reaches is run again. Maps are read on a sparse grid of pixels."""

    @property
    def targets(self) -> Tensor:
        """On that grid. Where there is a ``teacher``, they are its epistemic uncertainty."""

    @property
    def teacher(self) -> Prediction:
        """Its prediction on that grid."""

    @property
    def pixels(self) -> int | None:
        """How many pixels each point of the grid stands for, or None where the outputs are no maps."""

    def outputs(self, value_of: Callable[[Noise], Tensor]) -> Tensor:
        """The selected (B, K, *) outputs with these values in place of the noise, with gradients."""


@dataclass(frozen=True)
class Score:
    """On held-out data: the NLL as it is and after calibration, and the time of a call for one example."""

    nll: float
    calibrated_nll: float
    seconds: float


class FitContext(Protocol):
    """What ``fit`` offers a posterior.

    Attributes:
        example: A batch that the model takes.
        is_dense: Whether the outputs are maps over the images.
        report: Told what is being done, and how far it has come.
    """

    model: nn.Module
    example: Tensor
    is_dense: bool
    report: Callable[[str, float, float], None]

    @property
    def has_labels(self) -> bool:
        """Whether the held-out batches have targets."""

    @property
    def task(self) -> Task:
        """With its noise level, once there are labels."""

    def note(self, text: str) -> None:
        """Tell the user what was chosen."""

    def find_sites(self, posterior: Posterior) -> Sequence[Site]: ...

    def selected(self, posterior: Posterior) -> Tensor:
        """The output of draw 0 for ``example``."""

    def stream(self, posterior: Posterior) -> Iterator[CachedBatch]:
        """Every training batch, for one use each."""

    def cached_batches(
        self, posterior: Posterior, model: nn.Module | None = None, *, held_out: bool = False, teacher: Any = None
    ) -> Sequence[CachedBatch]:
        """As many batches as fit in memory, for repeated use. ``model`` is a changed copy to run instead."""

    def nll(self, draws: Sequence[Maps], targets: Sequence[Tensor]) -> float:
        """Of the prediction from some lessons' stacked outputs."""

    def score(self, posterior: Posterior, *, quick: bool = False) -> Score: ...

    def apart(self) -> "FitContext":
        """The same problem, with nothing held out that is also trained on."""
