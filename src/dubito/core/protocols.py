"""The seams between methods, tasks, signals and engines.

Shapes use one alphabet throughout: S draws, B batch, C classes or outputs, K channels of the model's raw output,
D channels of its features, and * any spatial axes.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from torch import Tensor, nn

from dubito.core.augmentation import Augmentation
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.evidence import Cells, Evidence, Observation
from dubito.core.links import Link
from dubito.core.maps import Maps, cropped, nearest, unpadded_size
from dubito.core.prediction import Prediction
from dubito.core.summary import Summary

if TYPE_CHECKING:
    from dubito.calibration.base import Calibration
    from dubito.engines.hooks import FeatureHook
    from dubito.tasks.judges.base import Judge
    from dubito.tasks.objectives.base import Objective
    from dubito.tasks.views.base import View

Size = Sequence[int]


class Noise(Protocol):
    """One tensor that differs from draw to draw, such as the mask at one dropout site."""

    def sample(self, draws: range) -> Tensor:
        """Its value in each of ``draws``, stacked. The same draw always gives the same value."""

    def describe(self) -> str: ...


@dataclass(frozen=True)
class Sampling:
    """The settings of one forward pass, as a posterior gets them.

    The posterior must get every random tensor from ``inject``, so that the engine can see what the noise reaches.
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
"""Lists the sites at which a posterior's noise would enter the model. Each call costs one pass."""


class Posterior:
    """A method of uncertainty: it says what varies between draws, and works for any task.

    Each is a frozen dataclass whose fields are its options, as JSON values, and ``learned``, which ``fit`` fills.
    """

    name: ClassVar[str]
    stochastic: ClassVar[bool] = True
    """Whether its draws differ at all."""
    needs_labels: ClassVar[bool] = True
    masks_values: ClassVar[bool] = False
    """Whether its noise is a mask on the features, as in dropout, so that it depends on where their batch axis is."""
    learned: Any = None

    @property
    def distinct_draws(self) -> int | None:
        """The number of different draws, if it is finite, as for an ensemble."""
        return None

    @property
    def basis(self) -> Tensor | None:
        """For a closed form, which gives a Gaussian in place of draws: the (C, R) directions along which it varies."""
        return None

    @property
    def augmentations(self) -> Sequence[Augmentation]:
        """For a method that varies the input and not the model, one for each draw. The first changes nothing."""
        return ()

    def check(self, model: nn.Module) -> None:
        """Refuse a model that this posterior cannot work on, or options that make no sense."""

    def for_model(self, model: nn.Module) -> "Posterior":
        """The form of this method that suits ``model``."""
        return self

    def learns(self, model: nn.Module) -> bool:
        """Whether it needs ``fit`` before it can predict."""
        return False

    def placed(self, model: nn.Module, find_sites: FindSites) -> "Posterior":
        """This posterior, with the modules at which its noise enters decided."""
        return self

    def fitted(self, fit: "FitContext") -> "Posterior":
        """This posterior, or a better one, after learning from data."""
        return self

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        """A context in which each call of ``model`` is one draw. ``model`` is a shadow copy, free to change."""
        raise NotImplementedError


class Task:
    """What a model's output means. Each task is a frozen dataclass of JSON values, and works with any method.

    A task that ``has_likelihood`` also defines the last group of methods, which ``fit`` needs to learn weights.
    """

    name: ClassVar[str]
    label_kind: ClassVar[str]
    """Which labels of a data set it reads: a key of ``LABEL_KINDS``, such as ``"segmentation"`` for masks."""
    has_likelihood: ClassVar[bool] = True
    finds_objects: ClassVar[bool] = False
    """Whether its results vary in number and order, so that they make no fixed graph and cannot be smoothed."""
    takes_tiles: ClassVar[bool] = False
    tiles_large_inputs: ClassVar[bool] = False
    """Whether very large inputs are tiled by default, which is safe only if a pixel needs no distant context."""
    probe_link: ClassVar[Link | None] = None
    """What an observer's probe gives for it. Without one, the observer adds only to the novelty."""

    # The parts that other packages ask for.

    def view(self) -> "View":
        """How its predictions are drawn and written to files."""
        raise NotImplementedError

    def judge(self) -> "Judge":
        """How its predictions are measured against labels."""
        raise NotImplementedError

    def objective(self) -> "Objective":
        """How a model is trained for it."""
        raise NotImplementedError

    def calibration(self) -> "Calibration":
        """The calibration that ``calibrate`` starts from. It leaves predictions as they are."""
        raise NotImplementedError

    # From the model's output to a prediction.

    def call(self, model: nn.Module, images: Tensor) -> object:
        return model(images)

    def select(self, output: object, images: Tensor) -> Tensor:
        """The tensor of interest in whatever the model returned, with the batch first."""
        raise NotImplementedError

    def after_activation(self) -> "Task":
        """This task for a model that ends in a sigmoid or softmax."""
        return self

    def check_activation(self, selected: Tensor) -> None:
        """Refuse options that make no sense for the output of a model that ends in a sigmoid or softmax."""

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        """Whether a selected tensor of this shape is a map over images of that shape."""
        raise NotImplementedError

    def decode(self, selected: Maps) -> Maps:
        """Draws in the form that this task's summary takes, such as logits for classes."""
        raise NotImplementedError

    def summary(self, decoded: Maps, variance: bool) -> Summary:
        """An empty summary for draws like these. ``variance`` asks for it where it is optional."""
        raise NotImplementedError

    def each_draw(self, decoded: Maps) -> Tensor:
        """(S, B, C, *) probabilities or means."""
        raise NotImplementedError

    def allowed(self, augmentation: Augmentation, channels: int | None) -> Augmentation:
        """The part of an augmentation that ``undone`` can reverse. ``channels`` is None unless the output is a map."""
        return augmentation

    def undone(self, decoded: Maps, flip: bool, view: Size, padded: Size, size: Size) -> Maps:
        """Map draws back to an input of ``size``, which had been resized to ``view``, maybe flipped, and ``padded``."""
        if not self.is_dense(decoded.shape[1:], (1, 1, *padded)):
            return decoded
        maps = cropped(decoded.whole(), kept := unpadded_size(decoded.shape[3:], padded, view))
        target = [round(own * new / old) for own, new, old in zip(kept, size, view, strict=True)]
        return replace(decoded, values=maps.flip(-1) if flip else maps, resizes=()).resized(target)

    def check(self, prediction: Any, class_names: Sequence[str] | None) -> None:
        """Refuse a result that cannot be what the user meant."""

    def uncalibrated(self, prediction: Any) -> Prediction:
        """The prediction that users get while there is no calibration."""
        return prediction

    # From a user's labels to targets that line up with a prediction.

    def labels(self, batch: Batch) -> Tensor:
        """The targets that it reads, as the user gave them."""
        return batch.labels()

    def checked_targets(self, batch: Batch, prediction: Any) -> Any:
        """``targets`` of the batch's ``labels``. Only those read from files may differ in size from the prediction."""
        given, expected, axes = self.labels(batch), prediction.total.shape, len(prediction.map_size)
        targets = self.targets(given.to(prediction.total.device), prediction.shape)
        resizable = batch.sources is not None and axes and targets.shape[:-axes] == expected[:-axes]
        if targets.shape != expected and not resizable:
            raise DubitoError(f"The targets have shape {tuple(given.shape)}; for these images, give {tuple(expected)}.")
        return targets

    def lined_up(self, batch: Batch, prediction: Any) -> Batch:
        """The batch with ``checked_targets``, at the size of the prediction."""
        return replace(batch, targets=nearest(self.checked_targets(batch, prediction), prediction.map_size))

    def class_map(self, batch: Batch, prediction: Any) -> Tensor | None:
        """(B, *) the one class of each pixel, by the labels or else by the model. None if pixels have no such thing."""
        return None

    def probe_targets(self, batch: Batch, prediction: Any, padded_size: Size, size: Size) -> Tensor:
        """(B, C, *size) for a probe to learn, by the labels or else by the model. Maps cover ``padded_size``."""
        raise NotImplementedError

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """Users' targets for predictions of ``shape``, (B, C, *), in the form that metrics read."""
        raise NotImplementedError

    # The likelihood.

    def nll(self, selected: Tensor, targets: Tensor) -> Tensor:
        """The loss of (B, K, *) outputs: nats for each target, and 0 where it is missing."""
        raise NotImplementedError

    def curvature_root(self, selected: Tensor, vectors: Tensor) -> Tensor:
        """For Laplace: L times ``vectors`` along axis 1, where L L^T is the Fisher information of each output."""
        raise NotImplementedError

    def predictive_nll(self, prediction: Any, targets: Tensor) -> Tensor | None:
        """Nats for each target under a whole prediction. None where that takes a fitted noise level."""
        return None

    @property
    def lacks_noise(self) -> bool:
        """Whether its likelihood needs ``with_noise_of``."""
        return False

    def with_noise_of(self, selected: Tensor, targets: Tensor) -> "Task":
        """This task with any noise level that its likelihood lacks taken from these errors."""
        return self

    def divergence(self, student: Prediction, teacher: Prediction) -> Tensor:
        """The distillation loss, in about nats. It compares everything but the epistemic uncertainty."""
        raise NotImplementedError


class Signal:
    """Evidence about an error, beside the draws. It is a frozen dataclass marked ``@record``, and so can be saved.

    Attributes:
        hooks: Where it reads the model's features.
        predicts_classes: It was learned for one task's classes, so it is dropped whenever a calibration would be.
        knows_task: It holds for any method, but is dropped if the task changes.
    """

    name: ClassVar[str]
    predicts_classes: ClassVar[bool] = False
    knows_task: ClassVar[bool] = False
    hooks: Sequence["FeatureHook"]

    def observe(self, evidence: Evidence) -> Observation | None:
        """A second opinion on the images, which becomes part of the evidence. Only the observer has one."""
        return None

    def added_to(self, prediction: Prediction, evidence: Evidence) -> Prediction:
        """With any scores of its own that users see. The maps still have their padding."""
        return prediction

    def risk_inputs(self, cells: Cells, evidence: Evidence) -> dict[str, Tensor]:
        """Named (B, D, *) maps over the cells, for the risk to learn from. The names are saved with it."""
        return {}

    def describe(self) -> str:
        return ""


class CachedBatch(Protocol):
    """A training batch whose frozen trunk has run once, so that only the trained layers run again.

    Maps and their targets are read on a sparse grid of pixels.
    """

    @property
    def targets(self) -> Tensor:
        """The labels on the grid, or in distillation the teacher's epistemic uncertainty."""

    @property
    def teacher(self) -> Prediction:
        """In distillation, the teacher's prediction on the grid."""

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
        """The task. For regression, its noise level is estimated from the held-out labels."""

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
        """The NLL of the prediction that these draws make, with one ``Maps`` for each cached batch."""

    def score(self, posterior: Posterior, *, quick: bool = False) -> Score:
        """On held-out data. ``quick`` reads only its start, and gives only the plain NLL."""

    def apart(self) -> "FitContext":
        """A copy whose training data leaves out the held-out examples, for a fair comparison of methods."""
