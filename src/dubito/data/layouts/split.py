"""What every layout turns into, and what a layout has to provide."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.files import is_nifti
from dubito.data.images import PixelRange, read_header
from dubito.data.label_kinds import LABEL_KINDS, LabelKind
from dubito.data.masks import Colour, align, tally
from dubito.data.multilabel import Channels
from dubito.data.volumes import Volume, is_volume, laid_like, read_pixels, slice_axis_of, volume_size

Place = TypeVar("Place")


@dataclass(frozen=True)
class Example:
    """An image as `read_image` gives it, or the voxels of a volume or of one slice, and its target.

    `target` is a class index, (H, W) int64 ids with `IGNORE` where ignored, or (H, W) float32 metres with
    NaN where missing; `Objects`; a dict for several tasks; or for multi-label (C,) or (C, H, W) of 0, 1 and `IGNORE`.
    Frames of one video share a `clip`, and `time` is in seconds.
    """

    image: np.ndarray
    target: Any
    source: str
    clip: str | None = None
    time: float | None = None


@dataclass(frozen=True, slots=True)
class Record:
    """An example before it is read. `source` is the image's path, unless `pixels` are already at hand.

    A `target` that is a function gives the objects or regions of an image of that upright (H, W) size, and a tuple
    has a mark for each class. `layer` picks one slice of a volume.
    """

    source: str
    target: int | tuple[int, ...] | Path | Callable[[Any], Any]
    clip: str | None = None
    time: float | None = None
    pixels: np.ndarray | None = None
    layer: int | None = None


@dataclass(frozen=True)
class Split:
    """Labelled examples, read on demand. It can be pickled, so data loaders may use workers.

    Attributes:
        task: The kind of its labels, by the name of the built-in task that reads them.
        category_ids: The id that the files give each class, where they have their own.
        parent_classes: COCO categories that only group others, as Roboflow adds one.
        names_are_assumed: Whether the names are only those that this layout usually has.
        is_depth: Whether a regression's targets are metres from the camera, and not values of another kind.
        class_mapping: Once it is matched to a model, each of the data's classes beside the model's.
        label_names: Likewise, what the data calls each of the model's classes.
        channels: For multi-label, what turns each target into a channel for each class.
    """

    layout: str
    task: str
    records: Sequence[Record] = field(repr=False)
    read_target: Callable[[Path], np.ndarray] | None = field(default=None, repr=False)
    class_names: tuple[str, ...] | None = None
    palette: tuple[Colour, ...] | None = field(default=None, repr=False)
    category_ids: tuple[int, ...] | None = field(default=None, repr=False)
    pixel_range: PixelRange = None
    parent_classes: frozenset[int] = field(default=frozenset(), repr=False)
    names_are_assumed: bool = False
    is_depth: bool = False
    class_mapping: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    label_names: tuple[str, ...] | None = field(default=None, repr=False)
    channels: Channels | None = field(default=None, repr=False)
    _last_volume: dict[str, tuple[Volume, Any]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def kind(self) -> LabelKind:
        return LABEL_KINDS[self.task]

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        if record.layer is not None:
            volume, target = self._volume_of(record)
            image, target = volume[record.layer], target.take(record.layer, volume.slice_axis - 3)
        else:
            pixels = read_pixels(record.source if record.pixels is None else record.pixels, self.pixel_range)
            image, target = pixels.voxels if isinstance(pixels, Volume) else pixels, self.target_of(record)
        return Example(image, target, record.source, record.clip, record.time)

    def sliced(self) -> "Split":
        """With each volume as its slices, for a 2-D model. They count as one clip, since they are not independent."""

        def slices(record: Record) -> list[Record]:
            is_map = isinstance(record.target, Path) or self.kind.is_per_pixel
            if record.pixels is not None or not is_map or not is_volume(record.source):
                return [record]
            count = volume_size(record.source)[slice_axis_of(record.source)]
            return [replace(record, clip=record.source, layer=layer) for layer in range(count)]

        return replace(self, records=[each for record in self.records for each in slices(record)])

    def subset(self, indices: Iterable[int]) -> "Split":
        return replace(self, records=[self.records[index] for index in indices])

    def check(self, num_classes: int | None = None) -> int:
        """Read every header and target, and return the number of classes, named or found (0 for depth).

        `num_classes` is the model's; one sigmoid channel counts as two classes.
        """
        limit = np.inf if num_classes is None else max(num_classes, 2)
        # Decoding and table look-ups release the interpreter lock.
        with ThreadPoolExecutor(4) as pool:
            found = pool.map(partial(self._labels, limit=limit), self.records)
            seen_in = {label: record for record, labels in zip(self.records, found, strict=True) for label in labels}
        if not seen_in:
            raise DubitoError(
                f"Every pixel is ignored or unlabelled in {self.records[0].source} and the rest of its split. "
                "Check the ignore index, or choose a split that has labels."
            )
        if not self.kind.fewest_classes:
            return 0
        if self.class_names is not None:
            return len(self.class_names)
        highest = max(seen_in)
        looks_like_shading = 240 <= highest < 255 or (128 <= highest < 255 and len(seen_in) <= 8)
        if self.kind.is_per_pixel and num_classes is None and looks_like_shading:
            raise DubitoError(
                f"{seen_in[highest].target} holds {highest}, which looks like a shade of grey, not a class. "
                "Number the classes from 0, or give the number of classes."
            )
        return max(highest + 1, self.kind.fewest_classes)

    def target_of(self, record: Record) -> Any:
        if isinstance(record.target, Path):
            assert self.read_target is not None
            target: Any = read_aligned(self.read_target, record.target, record.source)
        else:
            # The header is read even where the size is not needed, so that `check` finds a damaged image.
            size = _header(record.source)[0] if record.pixels is None else None
            target = record.target(size) if callable(record.target) else record.target
        return self.channels(target) if self.channels else target

    def _volume_of(self, record: Record) -> tuple[Volume, Any]:
        if record.source not in self._last_volume:
            self._last_volume.clear()
            volume = read_pixels(record.source, self.pixel_range)
            assert isinstance(volume, Volume)
            self._last_volume[record.source] = volume, self.target_of(record)
        return self._last_volume[record.source]

    def _labels(self, record: Record, limit: float) -> list[int]:
        """The classes in a record."""
        ids = self.kind.ids_in(self.target_of(record))
        if ids.max(initial=0) >= limit and not self.kind.has_objects:
            if isinstance(record.target, int):
                found = f"{record.source} is in class {record.target}"
            else:
                found = f"{record.target} holds id {tally(ids[ids >= limit])}"
            from_one = "if they count from 1, give --label-numbering reduced (label_numbering= in Python); "
            raise DubitoError(
                f"{found}, but the {limit} classes end at {limit - 1}. Check that model and labels belong together; "
                f"{from_one * int(ids.max() == limit)}if that id means unlabelled, give it as the ignore index."
            )
        return np.flatnonzero(np.bincount(ids)).tolist()


def read_aligned(read: Callable[[Path], np.ndarray], path: Path, source: str) -> np.ndarray:
    """The map in a file, lying as the image or volume `source` does."""
    header, target = _header(source), read(path)
    if is_nifti(source) and is_nifti(path):
        target = laid_like(target, path, source)
    return align(target, *header, image=source, path=path)


def _header(source: str) -> tuple[tuple[int, ...], int]:
    return (volume_size(source), 1) if is_volume(source) else read_header(Path(source))


@dataclass(frozen=True)
class Options:
    """What the user said about a data set, beside the split."""

    root: Path
    ignore_index: int | None
    depth_scale: float | None
    label_numbering: str | None = None
    num_classes: int | None = None


@dataclass(frozen=True)
class Layout(Generic[Place]):
    """One way of arranging labelled data.

    `find` looks at a root and says where each split is, with None for data that has no splits; it gives
    nothing if the root is laid out another way. `load` opens one of those places. `looks_like` is shown to
    users whose data was not recognised.
    """

    name: str
    task: str
    looks_like: str
    find: Callable[[Path], Mapping[str | None, Place]]
    load: Callable[[Place, Options], Split]
