"""An example's targets, in the forms that augmentation moves and that losses read."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import torch

from dubito.core.boxes import frame_of
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE, OVERLAP
from dubito.core.objects import Objects
from dubito.models.votes import centroid_offsets

Targets = dict[str, np.ndarray]
"""``labels`` and ``instances`` are ids, ``depth`` is (H, W) metres, and ``boxes`` are (N, 5): corners and class."""

OBJECT_HEADS = {"detection": "boxes", "instances": "instances"}
SOURCES = {"logits": "labels", "offsets": "instances", "inverse_depth": "depth"}


def as_objects(target: Objects | np.ndarray) -> Objects:
    return target if isinstance(target, Objects) else Objects.from_ids(torch.as_tensor(target))


def named(target: Any, heads: Sequence[str]) -> Targets:
    if heads == ["boxes"]:
        objects = as_objects(target)
        return {"boxes": torch.cat([objects.boxes, objects.labels[:, None]], 1)[~objects.crowd].numpy()}
    if heads == ["instances"]:
        return {"instances": _painted(target) if isinstance(target, Objects) else np.asarray(target, np.int32)}
    if isinstance(target, Mapping):
        return {name: _as_array(each) for name, each in target.items()}
    return {"depth" if (values := _as_array(target)).dtype.kind == "f" else "labels": values}


def resized_targets(targets: Targets, size: Sequence[int], new_size: Sequence[int]) -> Targets:
    def resized(name: str, target: np.ndarray) -> np.ndarray:
        if name == "boxes":
            return target * np.append(frame_of(new_size) / frame_of(size), np.float32(1))
        return cv2.resize(target, new_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT) if target.ndim else target

    return {name: resized(name, target) for name, target in targets.items()}


def target_of(head: str, targets: Targets) -> np.ndarray:
    source = SOURCES.get(head, head or next(iter(targets)))
    if source not in targets:
        raise DubitoError(f"The model has the head {head!r}, but an example has no {source!r} among {list(targets)}.")
    if head == "offsets":
        return centroid_offsets(targets[source])
    return 1 / targets[source] if head == "inverse_depth" else targets[source]


def _as_array(target: Any) -> np.ndarray:
    values = np.asarray(target)
    return values.astype(np.float32 if values.dtype.kind == "f" else np.int32)


def _painted(objects: Objects) -> np.ndarray:
    if objects.masks is None:
        raise DubitoError("An image has boxes but no masks; train for detection, or give outlines.")
    ids = np.zeros(objects.size, np.int32)
    for number, (mask, crowd) in enumerate(zip(objects.masks.numpy(), objects.crowd, strict=True), 1):
        ids[mask] = (
            np.where(ids[mask] == 0, IGNORE, ids[mask])
            if crowd
            else np.where(np.isin(ids[mask], (0, IGNORE)), number, OVERLAP)
        )
    return ids
