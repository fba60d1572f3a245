"""What the commands need to know to draw a task's predictions and write them to files."""

import colorsys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor

from dubito.core.prediction import Prediction, resize_maps
from dubito.core.protocols import Task
from dubito.report.panels import Colour, captioned, fitted

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor


@dataclass(frozen=True)
class View:
    """Every prediction is a batch of one, and every picture (H, W, 3) uint8. Colour scales never vary by picture."""

    task: Task
    class_names: Sequence[str] | None = None
    palette: Sequence[Sequence[int]] | None = None
    value_range: Sequence[float] | None = None

    unit: ClassVar[str] = "entropy in nats"
    answer: ClassVar[str] = "labels"
    """The attribute of a prediction, and the saved array, that targets are compared with."""

    @property
    def tables(self) -> list[str]:
        """The files that ``dubito predict`` writes beside its summary."""
        return []

    def panels(self, picture: np.ndarray, prediction: Any) -> list[np.ndarray]:
        """For a map or objects: what the model says, and then where it is unsure."""
        raise NotImplementedError

    def truth_panels(self, picture: np.ndarray, prediction: Any, truth: Any) -> list[np.ndarray]:
        """For a map or objects: what the model says, where it is wrong, and where it expected to be."""
        raise NotImplementedError

    def caption(self, prediction: Any, truth: Any = None) -> list[str]:
        """Up to three lines on a prediction for the whole image."""
        raise NotImplementedError

    def thumbnail(self, picture: np.ndarray, prediction: Any, error: float) -> tuple[np.ndarray, str]:
        """A small picture and its title, for ``dubito shift``."""
        return picture, f"mean error {error:.3g}"

    def arrays(self, prediction: Any, size: Sequence[int]) -> dict[str, Tensor]:
        """What is saved for one image, without the batch axis and with maps at ``size``."""
        return {name: at_size(values, prediction, size) for name, values in prediction.scores().items()}

    def row(self, prediction: Any, size: Sequence[int]) -> dict[str, Any]:
        """JSON values for an image of that ``size``. All but lists become columns of the summary."""
        return {name: values.item() for name, values in prediction.image_scores().items()}

    def fit_value_range(self, predictions: Iterable[Any]) -> list[float] | None:
        """A colour scale, if only the data can show one. ``predictions`` are computed as they are read."""
        return None

    def overlay(self, image: np.ndarray, prediction: Prediction, truth: Any = None) -> np.ndarray:
        picture = fitted(image)
        if not (prediction.map_size or self.task.finds_objects):
            return captioned(picture, *self.caption(prediction, truth))
        if truth is None:
            return np.hstack(self.panels(picture, prediction))
        return np.hstack(self.truth_panels(picture, prediction, truth))

    def class_id(self, label: int) -> int:
        """What files call the class."""
        return label

    def name(self, label: int) -> str:
        return self.class_names[label] if self.class_names and len(self.class_names) > 1 else str(label)

    def colour(self, label: int) -> Colour:
        if self.palette and label < len(self.palette):
            red, green, blue = self.palette[label]
            return red, green, blue
        # Steps of the golden angle keep neighbouring ids apart, however many there are.
        shade = colorsys.hsv_to_rgb(0.6 + label * 0.382, 0.85, (0.95, 0.7)[label % 2] if label else 0.3)
        return round(shade[0] * 255), round(shade[1] * 255), round(shade[2] * 255)


def view_of(predictor: "Predictor", value_range: Sequence[float] | None = None) -> View:
    """Its task's view, with its class names and colours."""
    view = predictor.task.view()
    return replace(view, class_names=predictor.class_names, palette=predictor.palette, value_range=value_range)


def at_size(values: Tensor, prediction: Prediction, size: Sequence[int]) -> Tensor:
    """One of a prediction's tensors without the batch axis, and at ``size`` if it is a map."""
    return (resize_maps(values, size) if prediction.map_size else values)[0]
