"""Batches, as users' loaders give them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.objects import Objects

_IMAGE_KEYS = ("image", "images", "pixel_values")
_TARGET_KEYS = ("mask", "masks", "label", "labels", "target", "targets", "depth")


@dataclass(frozen=True)
class Batch:
    """Images as the model takes them, and what is known about them.

    Attributes:
        sources: The files that they were read from. Their targets may then be at the files' own size.
        clips: For each image, the video that it is from, or None. Frames of a clip are not independent.
        times: For each frame of a clip, its time in seconds.
        objects: For detection and instances, in place of ``targets``: the truth about each image.
    """

    images: Tensor
    targets: Tensor | None = None
    sources: Sequence[str] | None = None
    clips: Sequence[object] | None = None
    times: Sequence[float | None] | None = None
    objects: Sequence[Objects] | None = None

    def copy(self) -> "Batch":
        """To keep: a loader may fill the same tensors again."""
        return replace(self, images=self.images.clone(), targets=None if self.targets is None else self.targets.clone())

    def subset(self, kept: Tensor) -> "Batch":
        """The examples that (B,) truth values pick."""
        picked = kept.nonzero()[:, 0].tolist()
        lists = (
            part and [part[index] for index in picked] for part in (self.sources, self.clips, self.times, self.objects)
        )
        return Batch(self.images[picked], None if self.targets is None else self.targets[picked], *lists)  # type: ignore[arg-type]

    def labels(self) -> Tensor:
        if self.targets is None:
            raise DubitoError("A batch holds images but no targets; give batches of (images, targets).")
        return self.targets


def batches_of(loader: Iterable[Any]) -> Iterator[Batch]:
    """Each item may be images alone, (images, targets), a dict with the usual keys, or a ``Batch``."""
    if isinstance(loader, (Tensor, str)) or not isinstance(loader, Iterable):
        raise DubitoError(
            f"Got a {type(loader).__name__}; give a loader or a list of batches, such as [(images, targets)]."
        )
    empty = True
    for item in loader:
        empty = False
        if isinstance(item, (tuple, list)) and len(item) == 2 and _is_list_of(item[0], Tensor):
            # A detector's loader gives lists, since its images differ in size.
            yield from (_as_batch((image[None], [target])) for image, target in zip(*item, strict=True))
        else:
            yield item if isinstance(item, Batch) else _as_batch(item)
    if empty:
        raise DubitoError("The loader gave no batches; check that it is not empty or already used up.")


def repeatable(loader: Iterable[Any]) -> Iterable[Any]:
    """``loader``, or its items if it can be read only once."""
    return [batch.copy() for batch in batches_of(loader)] if isinstance(loader, Iterator) else loader


def opening_of(batches: Iterator[Batch], values: int) -> list[Batch]:
    """The first batches of a stream, up to about so many image ``values``. The stream goes on from there."""
    opening = []
    for batch in batches:
        opening.append(batch.copy())
        if (values := values - batch.images.numel()) <= 0:
            break
    return opening


def _is_list_of(value: Any, kind: Any) -> bool:
    return isinstance(value, (tuple, list)) and len(value) > 0 and all(isinstance(each, kind) for each in value)


def _as_batch(item: Any) -> Batch:
    parts: list[Any]
    if isinstance(item, Mapping):
        parts = [next((item[key] for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _TARGET_KEYS)]
    else:
        parts = [*item, None] if isinstance(item, (tuple, list)) else [item, None]
    if not isinstance(parts[0], Tensor):
        raise DubitoError(
            f"A batch is a {type(item).__name__} with no image tensor; give batches of (images, targets)."
        )
    if _is_list_of(parts[1], (Mapping, Objects)):
        size = parts[0].shape[2:]
        return Batch(
            parts[0],
            objects=[each if isinstance(each, Objects) else Objects.from_dict(each, size) for each in parts[1]],
        )
    parts[1] = torch.stack(parts[1]) if _is_list_of(parts[1], Tensor) else parts[1]
    return Batch(parts[0], None if parts[1] is None else torch.as_tensor(parts[1]))
