"""Drawing and saving classes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.labels import known
from dubito.core.opencv import cv2
from dubito.core.prediction import ClassPrediction
from dubito.core.top_class import top_class
from dubito.engines.tiled_maps import TiledMaps
from dubito.report.panels import captioned, greyed, heat, with_key
from dubito.tasks.views.base import View

_CLASSES_IN_KEY = 12
_WRONG = np.array([255, 70, 60], np.uint8)


class ClassView(View):
    """A measure that has a map for each class is drawn as the largest of them."""

    def panels(self, picture: np.ndarray, prediction: ClassPrediction) -> list[np.ndarray]:
        if prediction.novelty is None:
            most = self.most_entropy(prediction) / 4
            unknown = heat(picture, _largest(prediction.epistemic), "Epistemic uncertainty (nats)", most, root=True)
        else:
            unknown = heat(picture, _largest(prediction.novelty), "Novelty: unlike the training images", 3, low=1)
        return [self._classes(picture, prediction), self._doubt(picture, prediction), unknown]

    def truth_panels(self, picture: np.ndarray, prediction: ClassPrediction, truth: Tensor) -> list[np.ndarray]:
        wrong = _largest(((prediction.labels != truth) & known(truth)).byte()).cpu().numpy()
        marks = cv2.resize(wrong, picture.shape[1::-1])[..., None] > 0
        errors = captioned(np.where(marks, _WRONG, greyed(picture) // 2), "Wrong pixels")
        return [self._classes(picture, prediction), errors, self._doubt(picture, prediction)]

    def caption(self, prediction: ClassPrediction, truth: Tensor | None = None) -> list[str]:
        probs, labels = (each.tolist() for each in prediction.probs[0].topk(2))
        best, second = (f"{self.name(label)} {prob:.0%}" for prob, label in zip(probs, labels, strict=True))
        scores = (f"{name} {value.item():.2g}" for name, value in prediction.scores().items() if name != "aleatoric")
        return [best, f"next: {second}" if truth is None else f"truth: {self.name(int(truth))}", ", ".join(scores)]

    def thumbnail(self, picture: np.ndarray, prediction: ClassPrediction, error: float) -> tuple[np.ndarray, str]:
        if prediction.map_size:
            return self.tinted(picture, prediction), f"{error:.0%} of pixels off"
        said = self.top_label(prediction)
        return picture, f"{said['label'][:18]} at {said['confidence']:.0%}"

    def arrays(self, prediction: ClassPrediction, size: Sequence[int]) -> dict[str, Tensor]:
        if prediction.map_size:
            return super().arrays(prediction, size) | {"labels": self.labels_at(prediction, size)}
        return super().arrays(prediction, size) | {"labels": prediction.labels[0], "probs": prediction.probs[0]}

    def row(self, prediction: ClassPrediction, size: Sequence[int]) -> dict[str, Any]:
        return super().row(prediction, size) | ({} if prediction.map_size else self.top_label(prediction))

    def top_label(self, prediction: ClassPrediction) -> dict[str, Any]:
        """The ``label``, as text, and the ``confidence`` of a prediction for the whole image."""
        return {"label": self.name(int(prediction.labels)), "confidence": prediction.confidence.item()}

    def most_entropy(self, prediction: ClassPrediction) -> float:
        """The top of its colour scale."""
        return min(math.log(prediction.shape[1]), 2.0)

    def areas(self, prediction: ClassPrediction) -> Tensor:
        """The number of pixels of each class."""
        return prediction.labels.flatten().bincount()

    def tinted(self, picture: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
        labels = prediction.labels[0]
        colours = np.array([self.colour(label) for label in range(int(labels.max()) + 1)], np.uint8)
        tint = cv2.resize(colours.take(labels.cpu().numpy(), axis=0), picture.shape[1::-1])
        return cv2.addWeighted(picture, 0.5, tint, 0.55, 0)

    def labels_at(self, prediction: ClassPrediction, size: Sequence[int]) -> Tensor:
        """It works tile by tile, since a photo's probabilities at full size would take gigabytes."""
        dtype = torch.uint8 if prediction.shape[1] <= 256 else torch.int32
        if prediction.map_size == tuple(size):
            return prediction.labels[0].to(dtype)
        labels = prediction.probs.new_empty((1, 1, *size), dtype=dtype)
        for region, tile in TiledMaps(prediction.probs[None]).resized(size).tiles():
            labels[region] = top_class(tile[0])[1]
        return labels[0, 0]

    def _classes(self, picture: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
        listed: Sequence[int] = range(prediction.shape[1])
        if len(listed) > _CLASSES_IN_KEY:
            areas = self.areas(prediction)
            listed = [label for label in areas.argsort(descending=True)[:_CLASSES_IN_KEY].tolist() if areas[label]]
        return with_key(
            self.tinted(picture, prediction), tuple((self.name(each), self.colour(each)) for each in listed)
        )

    def _doubt(self, picture: np.ndarray, prediction: ClassPrediction) -> np.ndarray:
        if prediction.risk is not None:
            return heat(picture, _largest(prediction.risk), "Risk: the chance of being wrong", 0.8)
        most = self.most_entropy(prediction)
        return heat(picture, _largest(prediction.total), "Total uncertainty (entropy, nats)", most)


def _largest(maps: Tensor) -> Tensor:
    """(H, W) from (1, H, W) or (1, C, H, W)."""
    return maps[0] if maps.ndim == 3 else maps[0].amax(0)
