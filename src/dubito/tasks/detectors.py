"""Running torchvision's detectors up to their candidates, so that the noise reaches no step that picks among them.

Their own forward pass ends in a threshold and NMS, whose results differ in number from draw to draw; the whole model
would then run again for each.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.boxes import box_iou, frame_of
from dubito.core.modules import is_torchvision_detector
from dubito.core.observations import PATCH, Candidates

_CANDIDATES = 1000
_LEAST_SHARE = 0.2  # of the model's own score threshold: noise seldom lifts a proposal from below that


def own_thresholds(model: Any) -> dict[str, float]:
    """The limits inside a torchvision detector that decide its candidates."""
    if not is_torchvision_detector(model):
        return {}
    if not hasattr(model, "roi_heads"):
        return {"best anchors kept": _CANDIDATES}
    heads = model.roi_heads
    return {
        "box_score_thresh": heads.score_thresh,
        "box_nms_thresh": heads.nms_thresh,
        "rpn_post_nms_top_n_test": model.rpn._post_nms_top_n["testing"],
    }


def torchvision_candidates(model: Any, images: Tensor, with_masks: bool) -> Candidates:
    batch = model.transform(list(images))[0]
    features = model.backbone(batch.tensors)
    features = {"0": features} if isinstance(features, Tensor) else features
    if hasattr(model, "roi_heads"):
        return _two_stage(model.roi_heads, features, model.rpn(batch, features)[0], batch.image_sizes, with_masks)
    return _one_stage(model, batch, list(features.values()))


class _Chosen(NamedTuple):
    """One image's proposals that take part, with their rows of features, and its detections without noise."""

    proposals: Tensor
    rows: Tensor
    nearest_detection: Tensor
    boxes: Tensor
    labels: Tensor


def _two_stage(heads: Any, features: Any, proposals: list[Tensor], sizes: Any, with_masks: bool) -> Candidates:
    rows = heads.box_head(heads.box_roi_pool(features, proposals, sizes))
    frame = frame_of(sizes[0]).to(rows.device)
    # Calling ``forward`` goes around any dropout that was added before the layer, so this choice has no noise.
    clean = (each.split([len(own) for own in proposals]) for each in (rows, *heads.box_predictor.forward(rows)))
    chosen = [_choose(heads, frame, with_masks, *each) for each in zip(proposals, *clean, strict=True)]
    outputs = heads.box_predictor(torch.cat([each.rows for each in chosen]))
    logits, deltas = (output.split([len(each.rows) for each in chosen]) for output in outputs)
    masks, parts = _masks(heads, features, chosen, sizes) if with_masks else None, []
    for image, each in enumerate(chosen):
        boxes, probs = _refined(heads, each.proposals, logits[image], deltas[image], frame)
        parts.append(Candidates.of(boxes / frame, probs, masks=masks[image][each.nearest_detection] if masks else None))
    return stacked(parts)


def _choose(
    heads: Any, frame: Tensor, with_masks: bool, proposals: Tensor, rows: Tensor, logits: Tensor, deltas: Tensor
) -> _Chosen:
    from torchvision.ops import batched_nms

    boxes, probs = _refined(heads, proposals, logits, deltas, frame)
    scores, labels = probs.max(1)
    kept = (scores >= _LEAST_SHARE * heads.score_thresh).nonzero()[:, 0]
    best = kept[batched_nms(boxes[kept], scores[kept], labels[kept], heads.nms_thresh)]
    best = best[scores[best] >= heads.score_thresh][: heads.detections_per_img]
    # A proposal shares the mask of the detection that it is nearest to, so the mask head runs once.
    nearest = F.pad(box_iou(boxes[kept, None], boxes[best]), (0, 1), value=heads.nms_thresh - 1e-6).argmax(1)
    if with_masks:
        kept, nearest = kept[nearest < len(best)], nearest[nearest < len(best)]
    return _Chosen(proposals[kept], rows[kept], nearest, boxes[best], labels[best])


def _refined(heads: Any, proposals: Tensor, logits: Tensor, deltas: Tensor, frame: Tensor) -> tuple[Tensor, Tensor]:
    """The box of each proposal's likeliest class, and the probabilities with 0 in place of the background's."""
    probs = F.pad(logits.float().softmax(1)[:, 1:], (1, 0))
    own = deltas.float().unflatten(1, (-1, 4)).take_along_dim(probs.argmax(1)[:, None, None], 1)[:, 0]
    return heads.box_coder.decode_single(own, proposals.float()).clamp(min=0).minimum(frame), probs


def _masks(heads: Any, features: Any, chosen: list[_Chosen], sizes: Any) -> list[Tensor]:
    boxes, labels = [each.boxes for each in chosen], [each.labels for each in chosen]
    logits = heads.mask_predictor(heads.mask_head(heads.mask_roi_pool(features, boxes, sizes)))
    own = logits.take_along_dim(torch.cat(labels)[:, None, None, None], 1).float().sigmoid()
    own = own if own.shape[-1] == PATCH else F.interpolate(own, (PATCH, PATCH), mode="bilinear")
    return list(own.flatten(1).split([len(each) for each in boxes]))


def _one_stage(model: Any, batch: Any, features: list[Tensor]) -> Candidates:
    from torchvision.models.detection.ssd import SSD

    outputs, anchors = model.head(features), torch.stack(model.anchor_generator(batch, features))
    logits = outputs["cls_logits"].float()
    if isinstance(model, SSD):
        probs = F.pad(logits.softmax(2)[..., 1:], (1, 0))
    else:
        probs = logits.sigmoid()
        probs = (probs * outputs["bbox_ctrness"].sigmoid()).sqrt() if "bbox_ctrness" in outputs else probs
    best = probs.amax(2).topk(min(_CANDIDATES, probs.shape[1])).indices[..., None]
    deltas, anchors = (
        each.take_along_dim(best, 1).flatten(0, 1) for each in (outputs["bbox_regression"].float(), anchors)
    )
    decode = getattr(model.box_coder, "decode_single", model.box_coder.decode)
    boxes = decode(deltas, anchors).unflatten(0, best.shape[:2]) / frame_of(batch.image_sizes[0]).to(deltas)
    return Candidates.of(boxes, exclusive(probs.take_along_dim(best, 1)))


def exclusive(scores: Tensor) -> Tensor:
    """Independent class scores as probabilities of one object: the best stays, and the others share what is left."""
    best = scores.amax(-1, keepdim=True)
    room = ((1 - best) / (scores.sum(-1, keepdim=True) - best).clamp(min=1e-12)).clamp(max=1)
    return scores.where(scores == best, scores * room)


def stacked(images: list[Candidates]) -> Candidates:
    """With empty rows, so that all have as many and at least one."""
    rows = max(1, *(len(each.boxes) for each in images))
    parts = zip(*(vars(each).values() for each in images), strict=True)

    def filled(values: Tensor) -> Tensor:
        return torch.cat([values, values.new_zeros(rows - len(values), values.shape[1])])

    return Candidates(*(torch.stack(list(map(filled, part))) for part in parts))
