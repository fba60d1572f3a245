"""Objects on a picture: boxes with the 95% ellipses of their corners, and soft masks."""

from collections.abc import Callable

import numpy as np
from PIL import Image, ImageDraw

from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.core.opencv import cv2
from dubito.report.legend import Colour, font

_STDS_FOR_95 = 2.448
_MOST_NAMED, _LEAST_DRAWN = 15, 0.25
_FINE = 16  # OpenCV draws at sixteenths of a pixel with shift=4


def with_objects(
    picture: np.ndarray, prediction: ObjectPrediction, name: Callable[[int], str], colour: Callable[[int], Colour]
) -> np.ndarray:
    """Doubtful objects are drawn thin and unnamed, and those far below ``SURE`` not at all."""
    found = (
        prediction.only(prediction.confidence >= _LEAST_DRAWN).resized(picture.shape[:2]).map(lambda each: each.cpu())
    )
    has_masks, picture = found.mask_patches is not None, picture.copy()
    labels, scores, boxes = found.labels.tolist(), found.confidence.tolist(), found.boxes.numpy()
    is_crowded = has_masks and len(boxes) > _MOST_NAMED
    for index in reversed(range(len(boxes))):
        shade = colour(1 + (index if has_masks else labels[index]))
        if has_masks:
            share = found.mask_of(index).numpy() * 0.55 * float(found.count[index])
            where = share > 0
            picture[where] = picture[where] + share[where, None] * (np.array(shade) - picture[where])
        corners = (boxes[index].reshape(2, 2) * _FINE).round().astype(int).tolist()
        if not is_crowded:
            cv2.rectangle(picture, *corners, shade, 1 + (scores[index] >= SURE), cv2.LINE_AA, 4)  # type: ignore[call-overload]
            for corner, start in zip(corners, (0, 2), strict=True):
                _ellipse(picture, corner, found.box_covariance[index, start : start + 2, start : start + 2].numpy())
    draw = ImageDraw.Draw(image := Image.fromarray(picture))
    named = [each for each in zip(labels, scores, boxes, strict=True) if each[1] >= SURE and not is_crowded]
    for label, score, box in reversed(named[:_MOST_NAMED]):
        draw.text(
            (box[0] + 4, box[1] + 2),
            f"{name(label)} {score:.0%}",
            "white",
            font(12),
            stroke_width=2,
            stroke_fill="black",
        )
    return np.asarray(image)


def with_truth(picture: np.ndarray, truth: Objects) -> np.ndarray:
    picture, scale = picture.copy(), np.divide(picture.shape[1::-1], truth.size[::-1])
    for box, crowd in zip(truth.boxes.numpy(), truth.crowd, strict=True):
        start, end = (box.reshape(2, 2) * scale).round().astype(int).tolist()
        cv2.rectangle(picture, start, end, (160, 160, 160) if crowd else (60, 255, 90), 1)
    return picture


def _ellipse(picture: np.ndarray, centre: list[int], covariance: np.ndarray) -> None:
    variances, axes = np.linalg.eigh(covariance)
    if variances.max() > 0:
        radii = (_STDS_FOR_95 * np.sqrt(variances.clip(min=0)) * _FINE).round().astype(int).tolist()
        angle = float(np.degrees(np.arctan2(axes[1, 0], axes[0, 0])))
        cv2.ellipse(picture, centre, radii, angle, 0, 360, (255, 240, 80), 1, cv2.LINE_AA, 4)
