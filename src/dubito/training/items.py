"""The forms in which users' data sets give one example."""

import os
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor
from torch.utils.data import Subset, default_collate

from dubito.core.batches import batches_of
from dubito.core.errors import DubitoError, first_line
from dubito.data.layouts import Example
from dubito.tasks import TASKS

Item = Example | Callable[[np.random.Generator], Example] | tuple[Tensor, Any] | Mapping[str, Any]
"""An example, a function that makes a fresh one each epoch, or the model's own input with its target."""


class Items(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Item: ...


Pair = tuple[Tensor, Any, Hashable]
"""The model's own input, its target and its clip, which are taken as they are."""


def as_pair(item: Any, index: int, label_kind: str | None) -> Pair:
    """Without a ``label_kind``, no target is needed."""
    if isinstance(item, Mapping) or (hasattr(item, "_asdict") and len(item) > 2):
        return _from_mapping(item if isinstance(item, Mapping) else item._asdict(), index, label_kind)
    if isinstance(item, Tensor) and label_kind is None:
        return item, 0, None
    if not (isinstance(item, (tuple, list)) and len(item) > 1 and isinstance(item[0], Tensor)):
        found = f"starts with a {type(item[0]).__name__}" if isinstance(item, (tuple, list)) and item else "is no pair"
        raise DubitoError(
            f"Example {index} {found}; give (image, target) with the model's only input as one tensor, or a split."
        )
    names = [os.fspath(part) for part in item[2:] if isinstance(part, (str, os.PathLike))]
    others = [part for part in item[2:] if not isinstance(part, (str, os.PathLike))]
    if not all(part is None or (type(part) is int and part == index) for part in others):
        raise DubitoError(
            f"Example {index} has {len(item)} parts, and dubito cannot tell what each is; give (image, target), or for "
            "frames of clips {'image': image, 'target': target, 'clip_id': clip}. A model may take only one input."
        )
    # A name that no other example has is a clip of one frame, so this is right for names and for clips alike.
    return item[0], item[1], Name(names[0]) if names else None


class Name(str):
    """Text beside an example: its name, or its clip's if other examples have it too."""


def _from_mapping(item: Mapping[str, Any], index: int, label_kind: str | None) -> Pair:
    try:
        collated = default_collate([{key: value for key, value in item.items() if value is not None}])
    except TypeError as error:
        raise DubitoError(
            f"Example {index} makes no batch ({first_line(error)[:80]}); give (image, target)."
        ) from error
    batch = next(batches_of([collated]))
    target = TASKS[label_kind]().labels(batch)[0] if label_kind else 0
    return batch.images[0], target, batch.clips[0] if batch.clips else None


def origin_of(items: Items, index: int) -> tuple[int, int]:
    """Equal for one item of one data set, even if that changes it at random."""
    return origin_of(items.dataset, int(items.indices[index])) if isinstance(items, Subset) else (id(items), index)  # type: ignore[arg-type]
