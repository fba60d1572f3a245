"""Multi-label targets: (C,) or (C, H, W) int8, with 1 or 0 for each class, and ``IGNORE`` where it is unlabelled."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE

if TYPE_CHECKING:
    from dubito.core.objects import Objects
    from dubito.data.layouts import Split


@dataclass(frozen=True)
class Channels:
    """Makes a multi-label target from one that a layout has read.

    Attributes:
        of_class: From that target and one of its classes to the truth about that class.
        classes: The data's class for each channel, or None for a channel that is unlabelled.
    """

    of_class: Callable[[Any, int], Any]
    classes: Sequence[int | None]

    def __call__(self, target: Any) -> np.ndarray:
        channels = np.array([self.of_class(target, label or 0) for label in self.classes], np.int8)
        channels[[label is None for label in self.classes]] = IGNORE
        return channels


def as_multilabel(split: "Split", kind: str) -> "Split":
    """A split of class folders, masks or objects, with a channel for each of its classes."""
    of_objects = _covered if kind == "multilabel_segmentation" else _present
    of_class = _channel if split.task == kind else of_objects if split.kind.has_objects else _one_hot
    count = len(split.class_names) if split.class_names else split.check()
    classes = [label for label in range(count) if label not in split.parent_classes]
    names = split.class_names and tuple(split.class_names[label] for label in classes)
    channels = Channels(of_class, classes)
    return replace(
        split, task=kind, channels=channels, class_names=names, category_ids=None, parent_classes=frozenset()
    )


def _channel(target: np.ndarray, label: int) -> Any:
    return target[label]


def _one_hot(ids: np.ndarray | int, label: int) -> np.ndarray:
    return np.where(ids == IGNORE, IGNORE, ids == label).astype(np.int8)


def _present(objects: "Objects", label: int) -> bool:
    return label in objects.labels


def _covered(objects: "Objects", label: int) -> np.ndarray:
    if objects.crops is None:
        raise DubitoError("An image has boxes but no masks; give outlines, or use the data for classification.")
    region = np.zeros(objects.size, bool)
    for crop, own in zip(objects.crops, objects.labels.tolist(), strict=True):
        if own == label:
            region[crop.window] |= crop.pixels
    return region
