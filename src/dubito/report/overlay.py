"""One picture for one prediction: what the model says, beside where it is unsure."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from torch import Tensor

from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from dubito.data.images import to_uint8
from dubito.report import legend

_PANEL_SIDE = (480, 640)
_NARROWEST = 320
_CLASSES_IN_KEY = 12


@dataclass(frozen=True)
class Painter:
    """Draws predictions of a batch of one. Its colour scales never change from one picture to the next.

    Attributes:
        value_range: For regression, whose units only the data shows: the values at the ends of the scale.
    """

    class_names: Sequence[str] | None = None
    palette: Sequence[Sequence[int]] | None = None
    value_range: Sequence[float] | None = None

    def __call__(self, image: np.ndarray, prediction: Prediction) -> np.ndarray:
        picture = _fitted(to_uint8(image))
        if not prediction.is_map:
            return _panel(picture, legend.caption(max(picture.shape[1], _NARROWEST), *self._words(prediction)))
        grey = cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        if isinstance(prediction, ClassPrediction):
            return np.hstack([self.classes(picture, prediction), *_class_doubts(grey, prediction)])
        assert isinstance(prediction, RegressionPrediction) and self.value_range
        low, high = self.value_range
        mean = _heat(grey, prediction.mean[0, 0], "Predicted value", high, low=low)
        spread = _heat(grey, prediction.total[0, 0].sqrt(), "Standard deviation", (high - low) / 4, root=True)
        return np.hstack([_panel(picture, legend.caption(mean.shape[1], "Input")), mean, spread])

    def name(self, label: int) -> str:
        return self.class_names[label] if label < len(self.class_names or ()) and self.class_names else str(label)

    def colour(self, label: int) -> legend.Colour:
        if self.palette and label < len(self.palette):
            red, green, blue = self.palette[label]
            return red, green, blue
        # Steps of the golden angle keep neighbouring ids apart, however many there are.
        shade = colorsys.hsv_to_rgb(0.6 + label * 0.382, 0.85, (0.95, 0.7)[label % 2] if label else 0.3)
        return round(shade[0] * 255), round(shade[1] * 255), round(shade[2] * 255)

    def classes(self, picture: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
        count, labels = prediction.probs.shape[1], prediction.labels[0].cpu().numpy()
        colours = np.array([self.colour(label) for label in range(count)], np.uint8)
        tint = cv2.resize(colours.take(labels, axis=0), picture.shape[1::-1])
        listed: Sequence[int] = range(count)
        if count > _CLASSES_IN_KEY:
            areas = np.bincount(labels.ravel())
            listed = [label for label in np.argsort(-areas)[:_CLASSES_IN_KEY].tolist() if areas[label]]
        key = tuple((self.name(label), self.colour(label)) for label in listed)
        return _panel(
            cv2.addWeighted(picture, 0.5, tint, 0.55, 0),
            legend.class_key(max(picture.shape[1], _NARROWEST), key),
        )

    def _words(self, prediction: Prediction) -> list[str]:
        if isinstance(prediction, ClassPrediction):
            probs, labels = prediction.probs[0].topk(2)
            best, second = (
                f"{self.name(label)} {prob:.0%}" for prob, label in zip(probs.tolist(), labels.tolist(), strict=True)
            )
            return [
                best,
                f"next: {second}",
                f"entropy {prediction.total.item():.2f} nats, epistemic {prediction.epistemic.item():.3f}",
            ]
        assert isinstance(prediction, RegressionPrediction)
        rows = (("mean", prediction.mean), ("std", prediction.total.sqrt()))
        return [
            f"{name} " + ", ".join(f"{value:.4g}" for value in values.flatten()[:5].tolist()) for name, values in rows
        ]


def value_range(prediction: Prediction) -> list[float] | None:
    """A ``Painter.value_range`` that suits this prediction, with room for others like it."""
    if not (isinstance(prediction, RegressionPrediction) and prediction.is_map):
        return None
    low, high = np.percentile(prediction.mean[0, 0].cpu().numpy(), (1, 99)).tolist()
    room = (high - low) / 4 or 1.0
    return [max(low - room, 0.0) if low >= 0 else low - room, high + room]


def _class_doubts(grey: np.ndarray, prediction: ClassPrediction) -> list[np.ndarray]:
    most = min(math.log(prediction.probs.shape[1]), 2.0)
    return [
        _heat(grey, prediction.total[0], "Total uncertainty (entropy, nats)", most),
        _heat(grey, prediction.epistemic[0], "Epistemic uncertainty (nats)", most / 4, root=True),
    ]


def _heat(
    grey: np.ndarray, values: Tensor, title: str, high: float, *, low: float = 0, root: bool = False
) -> np.ndarray:
    """``values`` in colour over a dim image. ``root`` spreads the small ones out."""
    levels = ((values - low) / (high - low)).clamp_(0, 1)
    shades = ((levels.sqrt_() if root else levels) * 255).byte().cpu().numpy()
    heat = cv2.applyColorMap(cv2.resize(shades, grey.shape[1::-1]), legend.HEAT)
    ticks = tuple(f"{low + (high - low) * (step / 4) ** (2 if root else 1):.2g}" for step in range(5))
    return _panel(
        cv2.addWeighted(heat, 0.9, grey, 0.2, 0),
        legend.colour_bar(max(grey.shape[1], _NARROWEST), title, ticks),
    )


def _fitted(image: np.ndarray) -> np.ndarray:
    longest = max(image.shape[:2])
    scale = np.clip(longest, *_PANEL_SIDE) / longest
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def _panel(picture: np.ndarray, strip: np.ndarray) -> np.ndarray:
    return np.vstack(
        [cv2.copyMakeBorder(picture, 0, 0, 0, strip.shape[1] - picture.shape[1], cv2.BORDER_CONSTANT), strip]
    )
