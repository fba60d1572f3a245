"""What ``dubito.train`` asks a task. Each task's answers are a subclass."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import Task

if TYPE_CHECKING:
    from dubito.data.layouts import Split

Options = dict[str, Any]


@dataclass(frozen=True)
class Objective:
    """The loss, the recipe, the default model and the metrics of one task.

    Attributes:
        target: What an example's target is, which decides how augmentation moves it; see ``training/targets.py``.
        head: The prefix of its metrics in the curves, if any.
        recipe: The fields of ``Recipe`` that differ from its defaults.
        architectures: Those that ``dubito train`` can build for it. The first is the default.
        most_pixels: Larger images are scaled down to this, unless a size is given.
        metrics: The keys of ``evaluate`` that are shown after each epoch. The first picks the best epoch.
        loss_kind: What ``LearnedTaskWeights`` calls its loss.
        uses_models_loss: Whether the model brings a ``loss`` method, because the task has no likelihood to train on.
    """

    task: Task

    target: ClassVar[str]
    head: ClassVar[str] = ""
    recipe: ClassVar[Mapping[str, Any]]
    architectures: ClassVar[tuple[str, ...]]
    most_pixels: ClassVar[int] = 512 * 512
    metrics: ClassVar[tuple[str, ...]]
    loss_kind: ClassVar[str] = "classes"
    uses_models_loss: ClassVar[bool] = False

    @property
    def name(self) -> str:
        return self.task.name

    @property
    def label_kind(self) -> str | None:
        """Which labels of a data set it trains on, or None if it needs none."""
        return self.task.label_kind

    @property
    def may_be_activated(self) -> bool:
        """Whether the model may give probabilities in one mode and logits in the other."""
        return False

    def heads(self, model: nn.Module, options: Options) -> dict[str, Options]:
        """For each output that is trained, the arguments of ``wrap`` that read it."""
        return {self.head: {"task": self.task.name, **options}}

    def defaults(self, preset: Mapping[str, Any], changes: Mapping[str, Any]) -> Mapping[str, Any]:
        """The fields of the recipe before the user's ``changes``. ``preset`` is empty if none was named."""
        return preset or self.recipe

    def loss(self, selected: Tensor, targets: Tensor, class_weights: Tensor | None, is_joint: bool) -> Tensor:
        """The loss of each target, and 0 where it is missing. A joint loss is one of a multi-task model's."""
        return self.task.nll(selected, targets)

    def overlap_loss(self, decoded: Tensor, targets: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor | float:
        """One minus the soft IoU, where the outputs are regions. ``pool`` adds the sums of several processes."""
        return 0.0

    def class_weights(self, labels: Iterable[Tensor]) -> Tensor:
        raise DubitoError(f"There are no classes to balance for {self.name}; leave balance out.")

    def error(self, metrics: Mapping[str, Any]) -> float:
        """The epoch with the least is kept."""
        return 1 - metrics[self.metrics[0]]

    def usual_architecture(self, size: tuple[int, int], has_encoder: bool) -> str:
        return self.architectures[0]

    def model_for(
        self, split: "Split", classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        """The architecture's arguments for this data, and the options of ``wrap`` that go with them."""
        raise NotImplementedError

    def initialise(self, model: nn.Module, split: Any) -> None:
        """Adapt a new model's weights to the data."""
