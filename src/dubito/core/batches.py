"""Batches, as users' loaders give them."""

import math
import mimetypes
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line
from dubito.core.objects import Objects

_IMAGE_KEYS = ("image", "images", "pixel_values")
_TARGET_KEYS = ("mask", "masks", "label", "labels", "target", "targets")
_CLIP_KEYS = tuple(f"{word}{end}" for word in ("clip", "video", "sequence") for end in ("_id", "_ids", "", "s"))


@dataclass(frozen=True)
class Batch:
    """Images as the model takes them, and what is known about them.

    Attributes:
        sources: The files that they were read from. Their targets may then be at the files' own size.
        clips: For each image, the video that it is from, or None. Frames of a clip are not independent. Ids in any
            form, or one id for the whole batch, become a list of plain values.
        times: For each frame of a clip, its time in seconds.
        objects: For detection and instances, in place of ``targets``: the truth about each image.
        depth: What a regression takes in place of ``targets``, where a batch has both.
        label_names: What the files call each class, so that an error can say how to renumber them.
        defines_classes: That the labels are right however the model answers, as in training. Otherwise labels are
            refused if the model clearly numbers their classes in another way.
        is_provoked: The images were changed, to make the model err.
    """

    images: Tensor
    targets: Tensor | None = None
    sources: Sequence[str] | None = None
    clips: Sequence[Hashable] | None = None
    times: Sequence[float | None] | None = None
    objects: Sequence[Objects] | None = None
    depth: Tensor | None = None
    label_names: Sequence[str] | None = field(default=None, repr=False)
    defines_classes: bool = field(default=False, repr=False)
    is_provoked: bool = field(default=False, repr=False)

    def __post_init__(self) -> None:
        for name in ("images", "targets", "depth"):
            # A subclass, such as MONAI's, would carry its own rules into every later step.
            if isinstance(given := getattr(self, name), Tensor) and type(given) is not Tensor:
                object.__setattr__(self, name, given.as_subclass(Tensor))
        for name in ("clips", "times"):
            if (given := getattr(self, name)) is not None:
                object.__setattr__(self, name, _for_each(name, given, len(self.images)))

    def copy(self) -> "Batch":
        """To keep: a loader may fill the same tensors again."""
        return self.map(torch.clone)

    def map(self, change: Callable[[Tensor], Tensor], **others: Any) -> "Batch":
        """With ``change`` applied to the images and the targets, and with ``others`` replaced."""
        tensors: dict[str, Any] = {"images": self.images, "targets": self.targets, "depth": self.depth}
        tensors = {name: change(each) for name, each in tensors.items() if each is not None and name not in others}
        return replace(self, **tensors, **others)

    def subset(self, kept: Tensor | Sequence[int]) -> "Batch":
        """The examples that (B,) truth values, or a list of indices, pick."""
        picked = kept.nonzero()[:, 0].tolist() if isinstance(kept, Tensor) else list(kept)
        lists = {name: getattr(self, name) for name in ("sources", "clips", "times", "objects")}
        lists = {name: [each[index] for index in picked] for name, each in lists.items() if each is not None}
        return self.map(lambda values: values[picked], **lists)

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
    empty, names = True, set[str]()
    for item in loader:
        empty = False
        if isinstance(item, Batch):
            yield item
        elif isinstance(item, Mapping):
            yield _from_mapping(item)
        elif not set(getattr(item, "_fields", ())).isdisjoint(_IMAGE_KEYS) and len(item) > 2:
            yield _from_mapping(item._asdict())
        else:
            yield from _from_parts(item if isinstance(item, (tuple, list)) else [item], names)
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


def _for_each(name: str, given: Any, count: int) -> list[Any]:
    plain = _plain(given)
    values = list(plain) if isinstance(plain, tuple) else [plain] * count
    if len(values) != count:
        raise DubitoError(f"A batch has {count} images and {len(values)} {name}; give one for each image.")
    return values


def _plain(value: Any) -> Any:
    """Tensors are told apart by identity and not by value, so equal ids would count as different clips."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, (str, bytes)):
        return tuple(map(_plain, value))
    if isinstance(value, float) and math.isnan(value):
        return None
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _from_mapping(item: Mapping[str, Any]) -> Batch:
    images = next((item[key] for key in _IMAGE_KEYS if key in item), None)
    keys = [key for key in _TARGET_KEYS if item.get(key) is not None]
    # Beside a mask, one label for the whole image is no rival.
    alike = [key for key in keys if (getattr(item[key], "ndim", 0) > 2) == (getattr(item[keys[0]], "ndim", 0) > 2)]
    if rivals := [key for key in alike if not _are_same(item[key], item[keys[0]])]:
        raise DubitoError(
            f"A batch has both {keys[0]!r} and {rivals[0]!r}, and either could be the targets; give batches of "
            "(images, targets)."
        )
    depth = item.get("depth")
    batch = _as_batch(images, item[keys[0]] if keys else depth)
    clips = next((item[key] for key in _CLIP_KEYS if key in item and ("_id" in key or _is_flat(item[key]))), None)
    return replace(batch, clips=clips, depth=_as_tensor(depth) if keys else None)


def _is_flat(values: Any) -> bool:
    """As ids are, and the frames that some loaders keep under the same keys are not."""
    return getattr(values[0], "ndim", 0) == 0 if _is_list_of(values, object) else getattr(values, "ndim", 0) <= 1


def _are_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first is second or first.equal(second)
    return first is second or _is_list_of(first, str)  # the labels once more, as words


def _from_parts(parts: Sequence[Any], names: set[str]) -> Iterator[Batch]:
    padded: list[Any] = [*parts, None, None]
    images, targets = padded[:2]
    if not all(part is None or _names_images(part, names) for part in parts[2:]):
        raise DubitoError(
            f"A batch has {len(parts)} parts, and dubito cannot tell what each is; give batches of (images, targets), "
            "or dubito.Batch(images, targets, clips=ids) for frames of clips. A model may take only one input."
        )
    if not _is_list_of(images, Tensor):
        yield _as_batch(images, targets)
    elif _are_single_images(images, targets):  # a detector's loader gives lists, since its images differ in size
        yield from (_as_batch(image[None], [target]) for image, target in zip(images, targets, strict=True))
    else:
        raise DubitoError(
            f"A batch has inputs of shapes {', '.join(str(tuple(each.shape)) for each in images[:3])}, but a model "
            "may take only one; join them into one tensor that the model takes apart, and give (images, targets)."
        )


def _names_images(part: Any, seen: set[str]) -> bool:
    """Whether a part only says what each image is called. Other text that repeats may be the ids of clips."""
    if not _is_list_of(part, (str, os.PathLike)):
        return False
    others = [str(each) for each in part if not (mimetypes.guess_type(each)[0] or "").startswith("image/")]
    expected = len(seen) + len(others)
    seen.update(others)
    return len(seen) == expected


def _are_single_images(tensors: Sequence[Tensor], targets: Any) -> bool:
    """As against several inputs, each of which is a whole batch."""
    if not isinstance(targets, Sized) or len(targets) != len(tensors) or len({each.ndim for each in tensors}) > 1:
        return False
    could_be_batches = len(tensors) > 1 and all(each.shape[:1] == (len(targets),) for each in tensors)
    return tensors[0].ndim == 3 or not could_be_batches


def _as_batch(images: Any, targets: Any) -> Batch:
    if not isinstance(images, Tensor):
        raise DubitoError(
            f"A batch has no image tensor, but a {type(images).__name__}; give batches of (images, targets), with "
            "the model's only input as the images."
        )
    if _is_list_of(targets, (Mapping, Objects)):
        size = images.shape[2:]
        return Batch(
            images, objects=[one if isinstance(one, Objects) else Objects.from_dict(one, size) for one in targets]
        )
    return Batch(images, _as_tensor(targets))


def _as_tensor(targets: Any) -> Tensor | None:
    if targets is None:
        return None
    try:
        return torch.stack(list(targets)) if _is_list_of(targets, Tensor) else torch.as_tensor(targets)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DubitoError(
            f"A batch's targets are a {type(targets).__name__} that makes no tensor ({first_line(error)}); give "
            "one tensor of class ids or values, or for each image a dict of boxes and labels."
        ) from error
