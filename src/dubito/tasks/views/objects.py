"""Drawing and saving objects: boxes with the 95% ellipses of their corners, soft masks, and COCO's results form."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from torch import Tensor

from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.core.opencv import cv2
from dubito.metrics.coco import coco_box, run_lengths
from dubito.objects.proofreading import instance_map, likely_mistakes, mask_entropy
from dubito.report.panels import captioned, font, heat
from dubito.tasks.views.base import View

DETECTIONS, IDS, UNLISTED = "detections.json", "detections.ids.json", "detections.unlisted.json"
PROOFREADING = "proofreading.csv"
_SCORES = ("semantic", "spatial", "count", "hybrid", "total", "aleatoric", "epistemic", "risk", "novelty")
_STDS_FOR_95 = 2.448
_MOST_NAMED, _LEAST_DRAWN = 15, 0.25
_FINE = 16  # OpenCV draws at sixteenths of a pixel with shift=4


class ObjectView(View):
    task: Any

    @property
    def tables(self) -> list[str]:
        return [DETECTIONS, IDS, UNLISTED, *[PROOFREADING] * self.task.has_masks]

    def panels(self, picture: np.ndarray, prediction: ObjectPrediction) -> list[np.ndarray]:
        panels = [self._objects(picture, prediction)]
        if prediction.mask_patches is not None:
            doubt = mask_entropy(prediction.resized(picture.shape[:2]))
            panels.append(heat(picture, doubt, "Which instance? (entropy, nats)", 1.4))
        return panels

    def truth_panels(self, picture: np.ndarray, prediction: ObjectPrediction, truth: Objects) -> list[np.ndarray]:
        marked, scale = picture.copy(), np.divide(picture.shape[1::-1], truth.size[::-1])
        for box, crowd in zip(truth.boxes.numpy(), truth.crowd, strict=True):
            start, end = (box.reshape(2, 2) * scale).round().astype(int).tolist()
            cv2.rectangle(marked, start, end, (160, 160, 160) if crowd else (60, 255, 90), 1)
        return [self._objects(picture, prediction), captioned(marked, "The truth")]

    def arrays(self, prediction: ObjectPrediction, size: Sequence[int]) -> dict[str, Tensor]:
        found = prediction.resized(size)
        tensors = {name: getattr(found, name) for name in ("boxes", "box_covariance", "labels", "probs")}
        if found.mask_patches is not None:
            tensors |= {"instances": instance_map(found).int(), "mask_entropy": mask_entropy(found)}
        return found.scores() | tensors

    def row(self, prediction: ObjectPrediction, size: Sequence[int]) -> dict[str, Any]:
        found = prediction.resized(size)
        row = super().row(found, size) | {"objects": int((found.confidence >= SURE).sum())}
        row["detections"] = self._detections(found)
        return row if found.mask_patches is None else row | {"mistakes": list(map(asdict, likely_mistakes(found)))}

    def class_id(self, label: int) -> int:
        return self.task.category_ids[label] if self.task.category_ids else label

    def _detections(self, found: ObjectPrediction) -> list[dict[str, Any]]:
        columns = {name: values.tolist() for name in _SCORES if (values := getattr(found, name)) is not None}
        scores, stds, entries = found.confidence.tolist(), found.box_std.tolist(), []
        for index, label in enumerate(found.labels.tolist()):
            entry: dict[str, Any] = {"category_id": self.class_id(label)}
            entry |= {"name": self.class_names[label]} if self.class_names else {}
            entry |= {"bbox": coco_box(found.boxes[index]), "score": scores[index]}  # rounding would change the AP
            entry |= {"box_std": [round(each, 4) for each in stds[index]]}
            entry |= {name: round(values[index], 6) for name, values in columns.items()}
            if found.mask_patches is not None:
                entry["segmentation"] = run_lengths(found.mask_of(index) >= 0.5)
            entries.append(entry)
        return entries

    def _objects(self, picture: np.ndarray, prediction: ObjectPrediction) -> np.ndarray:
        """Doubtful objects are drawn thin and unnamed, and those far below ``SURE`` not at all."""
        found = prediction.only(prediction.confidence >= _LEAST_DRAWN).resized(picture.shape[:2]).map(Tensor.cpu)
        has_masks, picture = found.mask_patches is not None, picture.copy()
        labels, scores, boxes = found.labels.tolist(), found.confidence.tolist(), found.boxes.numpy()
        is_crowded = has_masks and len(boxes) > _MOST_NAMED
        for index in reversed(range(len(boxes))):
            shade = self.colour(1 + (index if has_masks else labels[index]))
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
            text = f"{self.name(label)} {score:.0%}"
            draw.text((box[0] + 4, box[1] + 2), text, "white", font(12), stroke_width=2, stroke_fill="black")
        count = f"Objects at {SURE:.0%} or more: {sum(score >= SURE for score in scores)}"
        return captioned(np.asarray(image), count, "An ellipse holds 95% of a corner's spread.")


def _ellipse(picture: np.ndarray, centre: list[int], covariance: np.ndarray) -> None:
    variances, axes = np.linalg.eigh(covariance)
    if variances.max() > 0:
        radii = (_STDS_FOR_95 * np.sqrt(variances.clip(min=0)) * _FINE).round().astype(int).tolist()
        angle = float(np.degrees(np.arctan2(axes[1, 0], axes[0, 0])))
        cv2.ellipse(picture, centre, radii, angle, 0, 360, (255, 240, 80), 1, cv2.LINE_AA, 4)
