"""Boxes, and instance masks, for each object in an image."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.calibration.objects import AS_MEASURED, ObjectCalibration, with_usual_spread
from dubito.core.batches import Batch
from dubito.core.boxes import box_sides, corners_of, coverage_of, frame_of, moved_patches
from dubito.core.errors import DubitoError
from dubito.core.float64 import near_float64
from dubito.core.links import Link, Sigmoid
from dubito.core.maps import Maps
from dubito.core.modules import is_torchvision_detector
from dubito.core.objects import SURE, ObjectPrediction, Objects
from dubito.core.observations import PATCH, Candidates, ObjectSummary
from dubito.core.protocols import Size, Task
from dubito.metrics.matching import check_labels
from dubito.nn.model_list import ModelList
from dubito.tasks.clustering import CLASSES, clustered
from dubito.tasks.detectors import exclusive, stacked, torchvision_candidates
from dubito.tasks.judges.objects import ObjectJudge
from dubito.tasks.objectives.objects import InstanceObjective, ObjectObjective
from dubito.tasks.outputs import check_names, named_tensors, pick_tensor
from dubito.tasks.views.objects import ObjectView

_OUTPUTS = ("logits", "sigmoid_logits", "embeddings")
_ROUNDING = 0.01


@dataclass(frozen=True)
class ObjectTask(Task):
    """Reads torchvision's detectors, and any model whose output has one of these forms.

    - ``logits`` (B, N, ·) and ``pred_boxes``, as in transformers.
    - ``boxes`` (B, N, 4) in pixels, ``probs`` (B, N, C), and maybe ``box_stds`` of centre and size.
    - For each image a dict of ``boxes``, ``scores``, ``labels`` and maybe ``masks``. Give ``classes`` then.

    Attributes:
        outputs: ``"logits"`` whose last class is "no object", ``"sigmoid_logits"``, or for instances ``"embeddings"``:
            a map of three class logits (background, foreground, overlap) and then an embedding, for mean shift at
            ``bandwidth``.
        min_score: Weaker detections are dropped, in each draw and in the result.
        nms_iou: In each draw, a detection is dropped if a better one of its class overlaps it by more. 1 keeps all.
        match_iou: A detection joins an observation of earlier draws if box and mask overlap it by this much.
        category_ids: What each class is called in ``detections.json``, if not its index.
    """

    outputs: str = "logits"
    classes: int | None = None
    min_score: float = 0.05
    nms_iou: float = 0.5
    match_iou: float = 0.5
    max_objects: int = 1000
    bandwidth: float = 1.0
    category_ids: Sequence[int] | None = None

    has_masks: ClassVar[bool]
    has_likelihood: ClassVar[bool] = False
    finds_objects: ClassVar[bool] = True
    probe_link: ClassVar[Link] = Sigmoid()

    def __post_init__(self) -> None:
        if self.outputs not in _OUTPUTS[: 2 + self.has_masks]:
            raise DubitoError(
                f"outputs is {self.outputs!r}; for {self.name}, use {' or '.join(_OUTPUTS[: 2 + self.has_masks])}."
            )
        for name in ("min_score", "nms_iou", "match_iou"):
            if not 0 < getattr(self, name) <= 1:
                raise DubitoError(f"{name} is {getattr(self, name)}; give a share above 0 and at most 1.")

    def view(self) -> ObjectView:
        return ObjectView(self)

    def judge(self) -> ObjectJudge:
        return ObjectJudge(self)

    def objective(self) -> ObjectObjective:
        return ObjectObjective(self)

    def calibration(self) -> ObjectCalibration:
        return AS_MEASURED

    def call(self, model: nn.Module, images: Tensor) -> object:
        model = model[model.chosen] if isinstance(model, ModelList) else model
        if not is_torchvision_detector(model):
            return model(images)
        if self.has_masks and not (hasattr(model, "roi_heads") and model.roi_heads.has_mask()):  # type: ignore[union-attr,operator]
            raise DubitoError(f"{type(model).__name__} gives no masks; use task 'detection'.")
        return torchvision_candidates(model, images, self.has_masks)

    def select(self, output: object, images: Tensor) -> Tensor:
        if self.outputs == "embeddings":
            wanted = f"embeddings need (B, {CLASSES} + E, H, W)"
            return pick_tensor(output, None, len(images), lambda t: t.ndim == 4 and t.shape[1] > CLASSES, wanted)
        candidates = self._candidates(output, frame_of(images.shape[2:]).to(images.device))
        if self.has_masks and not candidates.masks.shape[-1]:
            raise DubitoError("The model gives no masks; use task 'detection'.")
        return candidates.table()

    def _candidates(self, output: Any, frame: Tensor) -> Candidates:
        if isinstance(output, Candidates):
            return output
        if isinstance(output, list) and all(isinstance(each, Mapping) and "scores" in each for each in output):
            return stacked([self._from_detections(each, frame) for each in output])
        parts = {name: each.to(frame.device).float() for name, each in named_tensors(output).items()}
        if {"logits", "pred_boxes"} <= parts.keys():
            logits = parts["logits"]
            if self.outputs == "logits" and logits.shape[2] == 1:
                raise DubitoError(
                    "The model gives one logit for each box, which leaves none for 'no object'; give "
                    "outputs='sigmoid_logits', or --outputs sigmoid_logits."
                )
            probs = logits.softmax(2)[..., :-1] if self.outputs == "logits" else exclusive(logits.sigmoid())
            return Candidates.of(corners_of(parts["pred_boxes"]), probs)
        if {"boxes", "probs"} <= parts.keys():
            stds = parts["box_stds"] / frame if "box_stds" in parts else None
            return Candidates.of(parts["boxes"] / frame, exclusive(parts["probs"]), stds)
        raise DubitoError(
            f"The model returned a {type(output).__name__} with {list(parts)}, but {self.name} needs logits and "
            "pred_boxes, boxes and probs, or for each image a dict of boxes, scores and labels."
        )

    def _from_detections(self, found: Mapping[str, Tensor], frame: Tensor) -> Candidates:
        labels = found["labels"].long()
        if (labels < 0).any():
            raise DubitoError("The model gives negative labels; number its classes from 0, and leave out any padding.")
        if self.classes is None or (labels >= self.classes).any():
            raise DubitoError(
                "The model gives labels, not probabilities; give classes= or --classes, one above its highest label."
            )
        boxes, patches = found["boxes"].float(), None
        if self.has_masks and "masks" in found:
            masks = found["masks"].float().flatten(1, -2)
            whole = (frame * frame.new_tensor([0, 0, 1, 1])).expand(len(boxes), 4)
            patches = moved_patches(masks, whole, boxes, (PATCH, PATCH)).flatten(1)
            _check_masks_cover_image(masks, patches, boxes, frame)
        probs = F.one_hot(labels, self.classes) * found["scores"].float()[:, None]
        return Candidates.of(boxes / frame, probs, masks=patches)

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return False

    def decode(self, selected: Maps) -> Maps:
        if not selected.values.isfinite().all():
            raise DubitoError("The model's output holds NaN or infinity; check its weights and the input.")
        if self.outputs != "embeddings":
            _check_candidates(Candidates.from_table(selected.values, self.has_masks))
            return selected
        draws = [clustered(maps, self.bandwidth) for maps in selected.whole().flatten(0, 1)]
        return Maps(stacked(draws).table().unflatten(0, selected.shape[:2]).to(selected.values.device))

    def summary(self, decoded: Maps, variance: bool) -> ObjectSummary:
        return ObjectSummary(decoded, self.has_masks, self.match_iou, self.min_score, self._detections)

    def _detections(self, candidates: Candidates) -> Tensor:
        from torchvision.ops import batched_nms

        scores, labels = candidates.probs.max(1)
        boxes = candidates.boxes.clamp(0, 1)
        kept = ((scores >= self.min_score) & (boxes[:, 2:] > boxes[:, :2]).all(1)).nonzero()[:, 0]
        most_overlap = 1.0 if self.outputs == "embeddings" else self.nms_iou
        boxes, scores, labels = (near_float64(each[kept]) for each in (boxes, scores, labels))
        return kept[batched_nms(boxes.double(), scores.double(), labels, most_overlap)[: self.max_objects]]

    def undone(self, decoded: Maps, flip: bool, view: Size, padded: Size, size: Size) -> Maps:
        found = Candidates.from_table(decoded.values, self.has_masks)
        scale = (frame_of(padded) / frame_of(view)).to(found.boxes)
        boxes, masks = found.boxes * scale, found.masks
        if flip:
            left, top, right, bottom = boxes.unbind(-1)
            boxes = torch.stack([1 - right, top, 1 - left, bottom], -1)
            masks = masks.unflatten(-1, (PATCH, -1)).flip(-1).flatten(-2) if self.has_masks else masks
        return Maps(Candidates(boxes, found.stds * scale, found.probs, masks).table())

    def check(self, prediction: ObjectPrediction, class_names: Sequence[str] | None) -> None:
        prediction.check_pixels()
        check_names(class_names, prediction.shape[1])

    def uncalibrated(self, prediction: ObjectPrediction) -> ObjectPrediction:
        return with_usual_spread(prediction)

    def checked_targets(self, batch: Batch, prediction: ObjectPrediction) -> Sequence[Objects]:
        """A map of instance ids stands for objects of the only class."""
        truths, classes = batch.objects, prediction.shape[1]
        if truths is None:
            ids = batch.labels()
            if ids.ndim != 3 or ids.is_floating_point() or classes > 2:
                raise DubitoError(
                    f"The targets are a tensor of shape {tuple(ids.shape)}; give each image a dict of boxes and "
                    "labels, or for a model with one class (B, H, W) instance ids."
                )
            truths = [Objects.from_ids(each.cpu(), classes - 1) for each in ids]  # of two, the first is the background
        if len(truths) != (images := prediction.batch_size):
            raise DubitoError(f"A batch has {images} images and {len(truths)} targets; give one for each.")
        return truths

    def probe_targets(self, batch: Batch, prediction: ObjectPrediction, padded_size: Size, size: Size) -> Tensor:
        """How much of each cell lies in a box of each class."""
        truths: Sequence[Any] = [prediction[index] for index in range(prediction.batch_size)]
        truths = [(each.only(each.confidence >= SURE), each.image_size) for each in truths]
        if batch.objects is not None or batch.targets is not None:
            truths = [(each, each.size) for each in self.checked_targets(batch, prediction)]
        targets = torch.zeros(len(truths), prediction.shape[1], *size)
        for maps, (truth, image_size) in zip(targets, truths, strict=True):
            check_labels(truth.labels, len(maps))
            down, across = coverage_of(truth.boxes.cpu() / frame_of(image_size), size)
            for label, rows, columns in zip(truth.labels.tolist(), down, across, strict=True):
                maps[label] = maps[label].maximum(rows.outer(columns))
        return targets

    def lined_up(self, batch: Batch, prediction: ObjectPrediction) -> Batch:
        return replace(batch, objects=self.checked_targets(batch, prediction))

    def each_draw(self, decoded: Maps) -> Tensor:
        raise DubitoError("Draws of objects differ in number, so they cannot be kept; leave draws=True out.")


def _check_candidates(found: Candidates) -> None:
    """What is not as the task reads it would otherwise be dropped or clipped without a word."""
    for name, values in (("scores", found.probs), ("masks", found.masks)):
        low, high = map(float, values.aminmax()) if values.numel() else (0, 1)
        if low < -_ROUNDING or high > 1 + _ROUNDING:
            raise DubitoError(
                f"The detector's {name} run from {low:.3g} to {high:.3g}; have it return probabilities from 0 to 1."
            )
    sure = found.boxes[found.probs.amax(-1) >= SURE]
    is_lost = (sure[:, 2:] < sure[:, :2]).any(1) | (sure[:, :2] > 1).all(1)
    if is_lost.any() and 2 * is_lost.sum() >= len(sure):
        raise DubitoError(
            "Most of the detector's boxes end before they begin, or lie outside the image; have it return boxes as "
            "x1, y1, x2, y2 in pixels, or pred_boxes as centre and size in shares of the image."
        )


def _check_masks_cover_image(masks: Tensor, patches: Tensor, boxes: Tensor, frame: Tensor) -> None:
    """A small mask may be a coarse one of the image, or one of its box alone. Only the first lies in that box."""
    if not len(masks) or list(masks.shape[1:]) == frame[:2].flip(0).tolist():
        return
    inside = patches.mean(1) * box_sides(boxes / frame)[:, :2].prod(1)
    if inside.sum() < masks.mean((1, 2)).sum() / 2:
        raise DubitoError(
            f"The model's masks of {masks.shape[1]}x{masks.shape[2]} lie mostly outside their boxes; have it paste "
            "each into a map of the whole image, or use task 'detection'."
        )


class Detection(ObjectTask):
    name: ClassVar[str] = "detection"
    label_kind: ClassVar[str] = "detection"
    has_masks: ClassVar[bool] = False


class Instances(ObjectTask):
    name: ClassVar[str] = "instances"
    label_kind: ClassVar[str] = "instances"
    has_masks: ClassVar[bool] = True

    def objective(self) -> InstanceObjective:
        return InstanceObjective(self)
