"""One picture for one prediction: what the model says, beside where it is unsure."""

import colorsys
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from dubito.core.labels import IGNORE
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.core.opencv import cv2
from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction
from dubito.data.images import to_uint8
from dubito.data.volumes import Pixels, Volume
from dubito.objects.proofreading import mask_entropy
from dubito.report import legend
from dubito.report.objects import with_objects, with_truth

_PANEL_SIDE = (480, 640)
_NARROWEST = 320
_CLASSES_IN_KEY = 12
_WRONG = (255, 70, 60)


@dataclass(frozen=True)
class Painter:
    """Draws predictions of a batch of one. Its colour scales never change from one picture to the next.

    Attributes:
        value_range: For regression, whose units only the data shows: the ends of the scale of values, and the
            top of that of standard deviations.
    """

    class_names: Sequence[str] | None = None
    palette: Sequence[Sequence[int]] | None = None
    value_range: Sequence[float] | None = None

    def __call__(self, image: Pixels, prediction: Prediction) -> np.ndarray:
        if isinstance(image, Volume):
            index, prediction = _least_sure_slice(image, prediction)
            return _captioned(self(image.picture(index), prediction), f"Slice {index} of 0 to {len(image) - 1}")
        picture = _fitted(to_uint8(image))
        if isinstance(prediction, ObjectPrediction):
            return np.hstack(self._objects(picture, prediction))
        if not prediction.map_size:
            return _captioned(picture, *self._words(prediction))
        if isinstance(prediction, ClassPrediction):
            return np.hstack([self._classes(picture, prediction), *_class_doubts(_grey(picture), prediction)])
        assert isinstance(prediction, RegressionPrediction)
        return np.hstack([_captioned(picture, "Input"), *self._values(_grey(picture), prediction)])

    def name(self, label: int) -> str:
        return self.class_names[label] if self.class_names and len(self.class_names) > 1 else str(label)

    def colour(self, label: int) -> legend.Colour:
        if self.palette and label < len(self.palette):
            red, green, blue = self.palette[label]
            return red, green, blue
        # Steps of the golden angle keep neighbouring ids apart, however many there are.
        shade = colorsys.hsv_to_rgb(0.6 + label * 0.382, 0.85, (0.95, 0.7)[label % 2] if label else 0.3)
        return round(shade[0] * 255), round(shade[1] * 255), round(shade[2] * 255)

    def judged(self, image: np.ndarray, prediction: Prediction, targets: Tensor) -> np.ndarray:
        """The prediction, where it is wrong, and where it expected to be."""
        if not prediction.map_size:
            is_class = isinstance(prediction, ClassPrediction)
            truth = f"truth: {self.name(int(targets)) if is_class else _numbers(targets)}"
            first, _, *rest = (words := self._words(prediction))
            return _captioned(_fitted(to_uint8(image)), *([first, truth, *rest] if is_class else [*words, truth]))
        picture = _fitted(to_uint8(image))
        if isinstance(prediction, ClassPrediction):
            wrong = ((prediction.labels[0] != targets) & (targets != IGNORE)).byte().cpu().numpy()
            marks = cv2.resize(wrong, picture.shape[1::-1])[..., None] > 0
            errors = _captioned(np.where(marks, np.array(_WRONG, np.uint8), _grey(picture) // 2), "Wrong pixels")
            return np.hstack([self._classes(picture, prediction), errors, _class_doubts(_grey(picture), prediction)[0]])
        assert isinstance(prediction, RegressionPrediction)
        mean, spread = self._values(_grey(picture), prediction)
        error = self._spread(_grey(picture), (prediction.mean[0, 0] - targets[0]).abs().nan_to_num(0), "Absolute error")
        return np.hstack([mean, error, spread])

    def beside_objects(self, image: np.ndarray, prediction: ObjectPrediction, truth: Objects) -> np.ndarray:
        picture = _fitted(to_uint8(image))
        return np.hstack([self._objects(picture, prediction)[0], _captioned(with_truth(picture, truth), "The truth")])

    def _objects(self, picture: np.ndarray, prediction: ObjectPrediction) -> list[np.ndarray]:
        count = f"Objects at {SURE:.0%} or more: {int((prediction.confidence >= SURE).sum())}"
        drawn = with_objects(picture, prediction, self.name, self.colour)
        panels = [_captioned(drawn, count, "An ellipse holds 95% of a corner's spread.")]
        if prediction.mask_patches is not None:
            doubt = mask_entropy(prediction.resized(picture.shape[:2]))
            panels.append(_heat(_grey(picture), doubt, "Which instance? (entropy, nats)", 1.4))
        return panels

    def tinted(self, picture: np.ndarray, labels: Tensor) -> np.ndarray:
        colours = np.array([self.colour(label) for label in range(int(labels.max()) + 1)], np.uint8)
        tint = cv2.resize(colours.take(labels.cpu().numpy(), axis=0), picture.shape[1::-1])
        return cv2.addWeighted(picture, 0.5, tint, 0.55, 0)

    def _classes(self, picture: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
        listed: Sequence[int] = range(prediction.shape[1])
        if len(listed) > _CLASSES_IN_KEY:
            areas = prediction.labels.flatten().bincount()
            listed = [label for label in areas.argsort(descending=True)[:_CLASSES_IN_KEY].tolist() if areas[label]]
        key = tuple((self.name(label), self.colour(label)) for label in listed)
        return _panel(self.tinted(picture, prediction.labels[0]), legend.class_key(_width(picture), key))

    def _values(self, grey: np.ndarray, prediction: RegressionPrediction) -> list[np.ndarray]:
        assert self.value_range
        mean = _heat(grey, prediction.mean[0, 0], "Predicted value", self.value_range[1], low=self.value_range[0])
        return [mean, self._spread(grey, prediction.total[0, 0].sqrt(), "Standard deviation")]

    def _spread(self, grey: np.ndarray, values: Tensor, title: str) -> np.ndarray:
        assert self.value_range
        return _heat(grey, values, title, self.value_range[2], root=True)

    def _words(self, prediction: Prediction) -> list[str]:
        if isinstance(prediction, ClassPrediction):
            probs, labels = prediction.probs[0].topk(2)
            best, second = (
                f"{self.name(label)} {prob:.0%}" for prob, label in zip(probs.tolist(), labels.tolist(), strict=True)
            )
            scores = [
                f"{name} {value.item():.2g}" for name, value in prediction.scores().items() if name != "aleatoric"
            ]
            return [best, f"next: {second}", ", ".join(scores)]
        assert isinstance(prediction, RegressionPrediction)
        return [f"mean {_numbers(prediction.mean)}", f"std {_numbers(prediction.total.sqrt())}"]


def value_range(prediction: Prediction) -> list[float] | None:
    """A ``Painter.value_range`` that suits this prediction, with room for others like it."""
    if not (isinstance(prediction, RegressionPrediction) and prediction.map_size):
        return None
    low, high = np.percentile(prediction.mean[0, 0].cpu().numpy(), (1, 99)).tolist()
    room = (high - low) / 4 or 1.0
    return [
        max(low - room, 0.0) if low >= 0 else low - room,
        high + room,
        max(room, 2 * float(prediction.total.median().sqrt())),
    ]


def _least_sure_slice(volume: Volume, prediction: Prediction) -> tuple[int, Prediction]:
    if not prediction.map_size:
        return len(volume) // 2, prediction
    axis = volume.slice_axis - 3
    doubts = prediction.total.movedim(axis, 0).flatten(1).mean(1)
    index = int(doubts.argmax())
    return int((index + 0.5) * len(volume) / len(doubts)), prediction.map(lambda maps: maps.select(axis, index))


def _class_doubts(grey: np.ndarray, prediction: ClassPrediction) -> list[np.ndarray]:
    most = min(math.log(prediction.probs.shape[1]), 2.0)
    if prediction.risk is None:
        wrong = _heat(grey, prediction.total[0], "Total uncertainty (entropy, nats)", most)
    else:
        wrong = _heat(grey, prediction.risk[0], "Risk: the chance of being wrong", 0.8)
    if prediction.novelty is None:
        return [wrong, _heat(grey, prediction.epistemic[0], "Epistemic uncertainty (nats)", most / 4, root=True)]
    return [wrong, _heat(grey, prediction.novelty[0], "Novelty: unlike the training images", 3, low=1)]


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
        legend.colour_bar(_width(grey), title, ticks),
    )


def _fitted(image: np.ndarray) -> np.ndarray:
    longest = max(image.shape[:2])
    scale = np.clip(longest, *_PANEL_SIDE) / longest
    size = [max(1, round(length * scale)) for length in image.shape[1::-1]]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if scale < 0.5 else cv2.INTER_LINEAR)


def _grey(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def _numbers(values: Tensor) -> str:
    return ", ".join(f"{value:.4g}" for value in values.flatten()[:5].tolist())


def _width(picture: np.ndarray) -> int:
    return max(picture.shape[1], _NARROWEST)


def _captioned(picture: np.ndarray, *lines: str) -> np.ndarray:
    return _panel(picture, legend.caption(_width(picture), *lines))


def _panel(picture: np.ndarray, strip: np.ndarray) -> np.ndarray:
    return np.vstack(
        [cv2.copyMakeBorder(picture, 0, 0, 0, strip.shape[1] - picture.shape[1], cv2.BORDER_CONSTANT), strip]
    )
