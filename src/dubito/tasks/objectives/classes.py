"""Training for one class in each image, or in each pixel."""

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

from dubito.core.labels import IGNORE
from dubito.nn.losses import median_frequency_weights, overlap_loss
from dubito.tasks.objectives.base import Objective, Options

if TYPE_CHECKING:
    from dubito.data.layouts import Split
    from dubito.tasks.classes import ClassTask

_TINY_SIDE = 40


class ClassObjective(Objective):
    task: "ClassTask"

    target = "labels"
    # A mirrored digit or word is another class, or none.
    recipe: ClassVar[Mapping[str, Any]] = {"batch_size": 32, "zoom": (0.85, 1.2), "flip": False}
    architectures: ClassVar[tuple[str, ...]] = ("classifier", "small_cnn")
    most_pixels = 224 * 224
    metrics = ("accuracy", "nll")

    @property
    def may_be_activated(self) -> bool:
        return self.task.outputs != "logits_log_var"

    def loss(self, selected: Tensor, targets: Tensor, class_weights: Tensor | None, is_joint: bool) -> Tensor:
        each = self.task.nll(selected, targets)
        return each if class_weights is None else each * class_weights[targets]

    def class_weights(self, labels: Iterable[Tensor]) -> Tensor:
        return median_frequency_weights(each.masked_fill(each == self.task.ignore_index, IGNORE) for each in labels)

    def usual_architecture(self, size: tuple[int, int], has_encoder: bool) -> str:
        is_tiny = max(size) <= _TINY_SIDE and not has_encoder
        return "small_cnn" if is_tiny and "small_cnn" in self.architectures else self.architectures[0]

    def model_for(
        self, split: "Split", classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        if aleatoric:
            return {"num_classes": 2 * classes}, {"outputs": "logits_log_var"}
        return {"num_classes": classes}, {}


class SegmentationObjective(ClassObjective):
    recipe: ClassVar = {"crop": (256, 288), "zoom": (0.75, 1.55), "focus": 0.5, "overlap": 1.0, "settle": 0.1}
    architectures = ("light_fpn", "segnet", "segnet_basic", "unet")
    most_pixels = Objective.most_pixels
    metrics = ("miou", "nll")

    def overlap_loss(self, decoded: Tensor, targets: Tensor, pool: Callable[[Tensor], Tensor]) -> Tensor:
        return overlap_loss(decoded, targets, pool)
