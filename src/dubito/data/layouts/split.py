"""What every layout turns into, and what a layout has to provide."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.images import read_header, read_image
from dubito.data.masks import Colour, align, tally

if TYPE_CHECKING:
    from dubito.core.objects import Objects

Place = TypeVar("Place")


@dataclass(frozen=True)
class Example:
    """An image as `read_image` gives it, and its target.

    `target` is a class index, (H, W) int64 ids with `IGNORE` where ignored, or (H, W) float32 metres with
    NaN where missing; `Objects`; or a dict for several tasks.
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

    A `target` that is a function gives the objects of an image of that upright (H, W) size.
    """

    source: str
    target: "int | Path | Callable[[tuple[int, int]], Objects]"
    clip: str | None = None
    time: float | None = None
    pixels: np.ndarray | None = None


@dataclass(frozen=True)
class Split:
    """Labelled examples, read on demand. It can be pickled, so data loaders may use workers."""

    layout: str
    task: str
    records: Sequence[Record] = field(repr=False)
    read_target: Callable[[Path], np.ndarray] | None = field(default=None, repr=False)
    class_names: tuple[str, ...] | None = None
    palette: tuple[Colour, ...] | None = field(default=None, repr=False)
    category_ids: tuple[int, ...] | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.records)

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        image = read_image(record.source if record.pixels is None else record.pixels)
        return Example(image, self.target_of(record), record.source, record.clip, record.time)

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
        if self.task == "regression":
            return 0
        if self.class_names is not None:
            return len(self.class_names)
        highest = max(seen_in)
        looks_like_shading = 240 <= highest < 255 or (128 <= highest < 255 and len(seen_in) <= 8)
        if self.task == "segmentation" and num_classes is None and looks_like_shading:
            raise DubitoError(
                f"{seen_in[highest].target} holds {highest}, which looks like a shade of grey, not a class. "
                "Number the classes from 0, or give the number of classes."
            )
        return max(highest + 1, 1 if self.task in ("detection", "instances") else 2)

    def target_of(self, record: Record) -> Any:
        header = read_header(Path(record.source)) if record.pixels is None else None
        if isinstance(record.target, int):
            return record.target
        assert header is not None
        if callable(record.target):
            (height, width), _ = header
            return record.target((height, width))
        assert self.read_target is not None
        return align(self.read_target(record.target), *header, image=record.source, path=record.target)

    def _labels(self, record: Record, limit: float) -> list[int]:
        """The classes in a record. Any known depth counts as class 0."""
        target = self.target_of(record)
        if self.task in ("detection", "instances"):
            return target.labels.tolist() if self.task == "detection" else [0] * bool(target.any())
        target = np.ravel(target)
        if self.task == "regression":
            return [0] if np.isfinite(target).any() else []
        if target.max() >= limit:
            if isinstance(record.target, int):
                found = f"{record.source} is in class {record.target}"
            else:
                found = f"{record.target} holds id {tally(target[target >= limit])}"
            raise DubitoError(
                f"{found}, but the {limit} classes end at {limit - 1}. "
                "Check that model and labels belong together, or give that id as the ignore index."
            )
        return np.flatnonzero(np.bincount(target[target != IGNORE])).tolist()


@dataclass(frozen=True)
class Options:
    """What the user said about a data set, beside the split."""

    root: Path
    ignore_index: int | None
    depth_scale: float | None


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
