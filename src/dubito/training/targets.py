"""An example's targets, in the forms that augmentation moves and that losses read."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from dubito.core.boxes import frame_of
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE, OVERLAP
from dubito.core.maps import has_aspect
from dubito.core.objects import Objects
from dubito.core.opencv import cv2
from dubito.data.loader import as_objects
from dubito.models.votes import centroid_offsets

Targets = dict[str, np.ndarray]
"""``labels`` and ``instances`` are ids, or for multi-label a channel of 0 and 1 for each class.
``depth`` is (H, W) metres, and ``boxes`` are (N, 5): corners and class.

Any other name is of values whose meaning is unknown: a map, with any channels first, or numbers for the whole image.
"""

SOURCES = {"logits": "labels", "offsets": "instances", "inverse_depth": "depth"}


def named(target: Any, heads: Sequence[str], kind: str) -> Targets:
    """``kind`` is the name of a lone target. The task decides it, since a target's type says nothing of its meaning."""
    if kind == "images":
        return {}
    if kind == "boxes":
        objects = as_objects(target)
        return {"boxes": torch.cat([objects.boxes, objects.labels[:, None]], 1)[~objects.crowd].numpy()}
    if kind == "instances":
        return {"instances": _painted(target) if isinstance(target, Objects) else _as_array(target, "instances")}
    if not isinstance(target, Mapping):
        return {kind: _as_array(target, kind)}
    if heads != [""]:
        return {name: _as_array(each, name) for name, each in target.items()}
    wanted = [name for name in target if len(target) == 1 or name == ("labels" if kind == "labels" else "depth")]
    if not wanted:
        raise DubitoError(f"An example has the targets {list(target)}, and any could be meant; give it only one.")
    return named(target[wanted[0]], heads, "depth" if (wanted[0], kind) == ("depth", "values") else kind)


def resized_targets(targets: Targets, size: Sequence[int], new_size: Sequence[int]) -> Targets:
    def resized(name: str, target: np.ndarray) -> np.ndarray:
        if name == "boxes":
            return target * np.append(frame_of(new_size) / frame_of(size), np.float32(1))
        if target.ndim == 3 and target.shape[:2] == tuple(size):  # laid out as the image is
            target = np.moveaxis(target, 2, 0)
        if target.ndim not in (2, 3) or (name == "values" and not has_aspect(target.shape[-2:], size)):
            return target
        target = target[0] if target.shape[:-2] == (1,) else target
        return by_plane(lambda plane: cv2.resize(plane, new_size[::-1], interpolation=cv2.INTER_NEAREST_EXACT), target)

    return {name: resized(name, target) for name, target in targets.items()}


def by_plane(change: Callable[[np.ndarray], np.ndarray], maps: np.ndarray) -> np.ndarray:
    return change(maps) if maps.ndim == 2 else np.stack([change(plane) for plane in maps])


def target_of(head: str, targets: Targets) -> np.ndarray:
    source = SOURCES.get(head, head or next(iter(targets)))
    if source not in targets:
        raise DubitoError(f"The model has the head {head!r}, but an example has no {source!r} among {list(targets)}.")
    if head == "offsets":
        return centroid_offsets(targets[source])
    return 1 / targets[source] if head == "inverse_depth" else targets[source]


def _as_array(target: Any, name: str) -> np.ndarray:
    values = np.asarray(target.detach().cpu() if isinstance(target, torch.Tensor) else target)
    if values.dtype.kind not in "biuf":
        raise DubitoError(f"A target is a {type(target).__name__} that holds no numbers; give class ids or values.")
    is_ids = name in ("labels", "instances") and (values.dtype.kind != "f" or (values == values.round()).all())
    return values.astype(np.int32 if is_ids else np.float32)  # fractions among ids are refused by the task


def _painted(objects: Objects) -> np.ndarray:
    if objects.crops is None:
        raise DubitoError("An image has boxes but no masks; train for detection, or give outlines.")
    ids = np.zeros(objects.size, np.int32)
    for number, (crop, crowd) in enumerate(zip(objects.crops, objects.crowd, strict=True), 1):
        under = ids[crop.window][crop.pixels]
        ids[crop.window][crop.pixels] = (
            np.where(under == 0, IGNORE, under) if crowd else np.where(np.isin(under, (0, IGNORE)), number, OVERLAP)
        )
    return ids
