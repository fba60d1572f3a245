"""COCO's mean average precision, from pycocotools."""

import contextlib
import io
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import needs
from dubito.core.objects import ObjectPrediction, Objects
from dubito.metrics.tally import Mergeable

_USUAL_MOST = 100


class MeanAveragePrecision(Mergeable):
    """It compares masks if both sides have them, and else boxes. Classes that the truth lacks do not count."""

    def __init__(self) -> None:
        self._images: list[dict[str, Any]] = []
        self._without_masks = 0

    def update(self, found: ObjectPrediction, truth: Objects) -> None:
        self._without_masks += found.mask_patches is None or truth.crops is None
        image: dict[str, Any] = {"height": truth.size[0], "width": truth.size[1], "found": [], "truth": []}
        for index, (box, label, score) in enumerate(zip(found.boxes, found.labels, found.confidence, strict=True)):
            mask = None if self._without_masks else found.mask_of(index) >= 0.5
            image["found"].append(_entry(box, label, mask, score=float(score), iscrowd=0))
        for index, (box, label, crowd) in enumerate(zip(truth.boxes, truth.labels, truth.crowd, strict=True)):
            crop = truth.crops[index] if truth.crops and not self._without_masks else None
            mask = None if crop is None else torch.from_numpy(crop.whole(truth.size))
            image["truth"].append(_entry(box, label, mask, iscrowd=int(crowd)))
        self._images.append(image)

    def result(self) -> dict[str, float]:
        """COCO's limit of 100 detections for each image and class is lifted where images hold more objects."""
        with needs("pycocotools", "Mean average precision"):
            from pycocotools.coco import COCO
            from pycocotools.cocoeval import COCOeval
        truth, found = self._numbered("truth"), self._numbered("found")
        if all(each["iscrowd"] for each in truth):
            return {"map": np.nan, "map_50": np.nan}
        categories = [{"id": label} for label in {each["category_id"] for each in truth}]
        images = [image | {"id": number} for number, image in enumerate(self._images)]
        most = max(len(image["truth"]) for image in self._images)
        with contextlib.redirect_stdout(io.StringIO()):
            sides = COCO(), COCO()
            for side, entries in zip(sides, (truth, found), strict=True):
                side.dataset = {"images": images, "categories": categories, "annotations": entries}
                side.createIndex()
            scoring = COCOeval(*sides, "bbox" if self._without_masks else "segm")
            scoring.params.maxDets = [_USUAL_MOST if most <= _USUAL_MOST else 2 * most]
            scoring.params.areaRng, scoring.params.areaRngLbl = [[0, 1e10]], ["all"]
            scoring.evaluate()
            scoring.accumulate()
        precision = np.ma.masked_less(scoring.eval["precision"], 0)
        return {"map": float(precision.mean()), "map_50": float(precision[0].mean())}

    def _numbered(self, side: str) -> list[dict[str, Any]]:
        entries = (each | {"image_id": number} for number, image in enumerate(self._images) for each in image[side])
        return [each | {"id": number} for number, each in enumerate(entries, 1)]


def _entry(box: Tensor, label: Tensor, mask: Tensor | None, **more: float) -> dict[str, Any]:
    bbox = coco_box(box)
    entry = {"category_id": int(label), "bbox": bbox, "area": bbox[2] * bbox[3], **more}
    return entry if mask is None else entry | {"segmentation": run_lengths(mask)}


def coco_box(box: Tensor) -> list[float]:
    left, top, right, bottom = box.tolist()
    return [left, top, right - left, bottom - top]


def run_lengths(mask: Tensor) -> dict[str, Any]:
    """An (H, W) mask in COCO's compressed form, as JSON values."""
    with needs("pycocotools", "Writing masks"):
        from pycocotools.mask import encode
    encoded = encode(np.asfortranarray(mask.cpu().numpy(), np.uint8))
    return {"size": list(mask.shape), "counts": encoded["counts"].decode()}
