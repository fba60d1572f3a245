"""COCO's mean average precision, from pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import needs
from dubito.core.objects import ObjectPrediction, Objects

_USUAL_MOST = 100


class MeanAveragePrecision:
    """Of masks where both sides have them, else of boxes. Classes that the truth lacks do not count."""

    def __init__(self) -> None:
        self._images: list[dict[str, int]] = []
        self._found: list[dict[str, Any]] = []
        self._truth: list[dict[str, Any]] = []
        self._by_masks, self._most_objects = True, 0

    def update(self, found: ObjectPrediction, truth: Objects) -> None:
        self._images.append({"id": len(self._images), "height": truth.size[0], "width": truth.size[1]})
        self._by_masks &= found.mask_patches is not None and truth.crops is not None
        self._most_objects = max(self._most_objects, len(truth.boxes))
        for index, (box, label, score) in enumerate(zip(found.boxes, found.labels, found.confidence, strict=True)):
            mask = found.mask_of(index) >= 0.5 if self._by_masks else None
            self._found.append(self._entry(len(self._found), box, label, mask) | {"score": float(score)})
        for index, (box, label, crowd) in enumerate(zip(truth.boxes, truth.labels, truth.crowd, strict=True)):
            mask = torch.from_numpy(truth.crops[index].whole(truth.size)) if self._by_masks and truth.crops else None
            self._truth.append(self._entry(len(self._truth), box, label, mask) | {"iscrowd": int(crowd)})

    def merge(self, other: "MeanAveragePrecision") -> None:
        images = len(self._images)
        self._images += [each | {"id": each["id"] + images} for each in other._images]
        for ours, theirs in ((self._found, other._found), (self._truth, other._truth)):
            ours += [each | {"id": each["id"] + len(ours), "image_id": each["image_id"] + images} for each in theirs]
        self._by_masks &= other._by_masks
        self._most_objects = max(self._most_objects, other._most_objects)

    def result(self) -> dict[str, float]:
        """COCO's limit of 100 detections for each image and class is lifted where images hold more objects."""
        with needs("pycocotools", "Mean average precision"):
            from pycocotools.coco import COCO
            from pycocotools.cocoeval import COCOeval
        if all(each["iscrowd"] for each in self._truth):
            return {"map": np.nan, "map_50": np.nan}
        categories = [{"id": label} for label in {each["category_id"] for each in self._truth}]
        with contextlib.redirect_stdout(io.StringIO()):
            sides = COCO(), COCO()
            for side, entries in zip(sides, (self._truth, self._found), strict=True):
                side.dataset = {"images": self._images, "categories": categories, "annotations": entries}
                side.createIndex()
            scoring = COCOeval(*sides, "segm" if self._by_masks else "bbox")
            scoring.params.maxDets = [_USUAL_MOST if self._most_objects <= _USUAL_MOST else 2 * self._most_objects]
            scoring.params.areaRng, scoring.params.areaRngLbl = [[0, 1e10]], ["all"]
            scoring.evaluate()
            scoring.accumulate()
        precision = np.ma.masked_less(scoring.eval["precision"], 0)
        return {"map": float(precision.mean()), "map_50": float(precision[0].mean())}

    def _entry(self, number: int, box: Tensor, label: Tensor, mask: Tensor | None) -> dict[str, Any]:
        bbox = coco_box(box)
        entry = {"id": number + 1, "image_id": len(self._images) - 1, "category_id": int(label), "iscrowd": 0}
        return (
            entry
            | {"bbox": bbox, "area": bbox[2] * bbox[3]}
            | ({} if mask is None else {"segmentation": run_lengths(mask)})
        )


def coco_box(box: Tensor) -> list[float]:
    left, top, right, bottom = box.tolist()
    return [left, top, right - left, bottom - top]


def run_lengths(mask: Tensor) -> dict[str, Any]:
    """An (H, W) mask in COCO's compressed form, as JSON values."""
    with needs("pycocotools", "Writing masks"):
        from pycocotools.mask import encode
    encoded = encode(np.asfortranarray(mask.cpu().numpy(), np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}
