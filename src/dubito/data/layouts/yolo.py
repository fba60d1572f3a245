"""YOLO's text files: for each object its class, then its centre and size or its outline, as shares of the image."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from dubito.core.crops import Crop
from dubito.core.errors import DubitoError
from dubito.core.opencv import cv2
from dubito.data.layouts.class_tables import find_table, read_table
from dubito.data.layouts.listing import images_in, read_lines, read_text
from dubito.data.layouts.pairing import Folders, find_folders
from dubito.data.layouts.split import Layout, Options, Record, Split
from dubito.data.layouts.yolo_yaml import Description, find_description

if TYPE_CHECKING:
    from dubito.core.objects import Objects

_NAME_LISTS = ("classes.txt", "obj.names", "classes.names")
_SLACK = 0.1  # by which a coordinate may lie outside the image; more means that it is in pixels
_SHIFT = 4  # binary places of an outline's coordinates


class Place(NamedTuple):
    """Folders of images beside their labels, or else the folders and list files that a description names."""

    sources: tuple[Folders | Path, ...]
    description: Description | None


@dataclass(frozen=True)
class TextLabels:
    """An image without a file has no objects."""

    file: Path
    classes: int | None
    keypoint_values: int = 0

    def __call__(self, size: tuple[int, int]) -> "Objects":
        # Finding and opening a data set does not wait for torch.
        import torch

        from dubito.core.boxes import frame_of
        from dubito.core.objects import Objects

        lines = read_text(self.file).splitlines() if self.file.is_file() else []
        rows = [self._row(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        labels = torch.tensor([label for label, _ in rows], dtype=torch.long)
        boxes = torch.tensor([[*points.min(0), *points.max(0)] for _, points in rows]).float().reshape(-1, 4)
        crops = [_drawn(points, size) for _, points in rows] if all(len(points) > 2 for _, points in rows) else None
        return Objects(size, boxes.clamp(0, 1) * frame_of(size), labels, labels < 0, crops=crops)

    def _row(self, line: str, number: int) -> tuple[int, np.ndarray]:
        """The class, and two corners or the outline."""
        try:
            label, *values = map(float, line.split())
            if self.keypoint_values:
                values = values[:4] if len(values) in (4, 4 + self.keypoint_values) else []
            points = np.array(values).reshape(-1, 2)
        except ValueError:
            label, points = -1.0, np.zeros((0, 2))
        is_class = label.is_integer() and 0 <= label < (self.classes or 2**16)
        if not (is_class and len(points) >= 2 and (np.abs(points - 0.5) <= 0.5 + _SLACK).all()) or (
            len(points) == 2 and points[1].min() < 0
        ):
            limit = f" below {self.classes}" if self.classes else ""
            shape = "or the points of an outline (key points need kpt_shape in data.yaml)"
            shape = f"and the {self.keypoint_values} values that kpt_shape asks for" if self.keypoint_values else shape
            raise DubitoError(
                f"{self.file}, line {number}, is {line.strip()[:60]!r}. Give a class{limit}, then x, y, width and "
                f"height from 0 to 1, {shape}."
            )
        return int(label), points if len(points) > 2 else points[0] + points[1] * [[-0.5], [0.5]]


def _drawn(outline: np.ndarray, size: tuple[int, int]) -> Crop:
    points = outline * size[::-1] - 0.5
    start = np.floor(points.min(0) - 1).clip(0, np.subtract(size[::-1], 1)).astype(int)
    end = np.ceil(points.max(0) + 2).clip(start + 1, size[::-1]).astype(int)
    mask = np.zeros((end - start)[::-1], np.uint8)
    cv2.fillPoly(mask, [np.round((points - start) * 2**_SHIFT).astype(np.int32)], (1,), shift=_SHIFT)
    return Crop.of(mask, int(start[1]), int(start[0]))


def find(root: Path) -> dict[str | None, Place]:
    try:
        description = find_description(root)
    except DubitoError:
        if root.is_file() or any(root.rglob("labels")):
            raise
        return {}  # it is some other data's file
    folders = find_folders(root if root.is_dir() else root.parent, ("labels",))
    beside = {name: Place((each,), description) for name, each in folders.items() if any(each.targets.rglob("*.txt"))}
    stated: dict[str | None, Place] = {}
    for name in description.splits if description else ():
        assert description
        sources = tuple(_with_labels(each, folders.values()) for each in description.sources(name))
        if _has_labels(place := Place(sources, description)):
            stated[name] = place
    # Folders that lists divide into splits are no split themselves.
    if any(place != beside.get(None) for place in stated.values()):
        beside.pop(None, None)
    return stated | {name: place for name, place in beside.items() if name not in stated}


def load(place: Place, options: Options) -> Split:
    labelled = dict(_labelled(place))
    for folders in (each for each in place.sources if isinstance(each, Folders)):
        texts = {file for file in folders.targets.rglob("[!.]*.txt") if file.name not in _NAME_LISTS}
        if strays := texts - set(labelled.values()):
            raise DubitoError(f"{min(strays)} has no image of the same name in {folders.images}. Add or remove it.")
    stated = place.description
    names = (stated and stated.names) or _listed_names(options.root, next(iter(labelled.values()), options.root))
    classes = len(names) if names else stated.classes if stated else None
    keypoint_values = stated.keypoint_values if stated else 0
    records = [Record(str(image), TextLabels(file, classes, keypoint_values)) for image, file in labelled.items()]
    return Split(LAYOUT.name, LAYOUT.task, records, class_names=names)


def _with_labels(source: Path, known: Iterable[Folders]) -> Folders | Path:
    return next((each for each in known if each.images.samefile(source)), source)


def _in_labels(image: Path) -> Path:
    """As in Ultralytics, the last `images` of a path becomes `labels`. Without one, labels lie beside the images."""
    folder = next((each for each in image.parents if each.name == "images"), None)
    if folder is None or not (labels := folder.with_name("labels")).is_dir():
        return image
    return labels / image.relative_to(folder)


def _labelled(place: Place) -> Iterator[tuple[Path, Path]]:
    """Each image with its text file."""
    for source in place.sources:
        if isinstance(source, Folders):
            images = images_in(source.images)
            pairs = ((image, source.targets / image.relative_to(source.images)) for image in images)
        else:
            assert place.description
            pairs = ((image, _in_labels(image)) for image in place.description.images(source))
        yield from ((image, file.with_suffix(".txt")) for image, file in pairs)


def _has_labels(place: Place) -> bool:
    """Ultralytics describes class folders, and test images without labels, in the same way."""
    try:
        return any(file.is_file() for _, file in _labelled(place))
    except DubitoError:
        return True  # it is raised again if this split is opened


def _listed_names(root: Path, label: Path) -> tuple[str, ...] | None:
    file = find_table((root, *(folder for folder in label.parents if root in folder.parents)), _NAME_LISTS)
    if file is None:
        return None
    rows = read_table(file)
    # YOLO counts the lines, so any other number is part of a name.
    are_names = all(row.id in (None, label) for label, row in enumerate(rows))
    return tuple([row.name for row in rows] if are_names else read_lines(file)) or None


LAYOUT: Layout[Place] = Layout("yolo", "detection", "images/ beside labels/ of text files", find, load)
