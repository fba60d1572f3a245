"""YOLO's text files: for each object its class, then its centre and size or its outline, as shares of the image."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import cv2
import numpy as np

from dubito.core.errors import DubitoError, first_line
from dubito.data.files import iter_images
from dubito.data.layouts.pairing import Folders, find_folders
from dubito.data.layouts.split import Layout, Options, Record, Split

if TYPE_CHECKING:
    from dubito.core.objects import Objects

_NAME_LISTS = ("classes.txt", "obj.names")
_SLACK = 0.1  # by which a coordinate may lie outside the image; more means that it is in pixels


@dataclass(frozen=True)
class TextLabels:
    """An image without a file has no objects."""

    file: Path
    classes: int | None

    def __call__(self, size: tuple[int, int]) -> "Objects":
        # Finding and opening a data set does not wait for torch.
        import torch

        from dubito.core.boxes import frame_of
        from dubito.core.objects import Objects

        lines = self.file.read_text("utf-8-sig", "replace").splitlines() if self.file.is_file() else []
        rows = [self._row(line, number) for number, line in enumerate(lines, 1) if line.strip()]
        labels = torch.tensor([label for label, _ in rows], dtype=torch.long)
        boxes = torch.tensor([[*points.min(0), *points.max(0)] for _, points in rows]).float().reshape(-1, 4)
        masks = np.zeros((len(rows), *size), np.uint8) if all(len(points) > 2 for _, points in rows) else None
        for mask, (_, points) in zip(masks, rows, strict=True) if masks is not None else ():
            cv2.fillPoly(mask, [np.round((points * size[::-1] - 0.5) * 16).astype(np.int32)], (1,), shift=4)
        as_masks = None if masks is None else torch.from_numpy(masks).bool()
        return Objects(size, boxes.clamp(0, 1) * frame_of(size), labels, labels < 0, as_masks)

    def _row(self, line: str, number: int) -> tuple[int, np.ndarray]:
        """The class, and two corners or the outline."""
        try:
            label, *values = map(float, line.split())
            points = np.array(values).reshape(-1, 2)
        except ValueError:
            label, points = -1.0, np.zeros((0, 2))
        is_class = label.is_integer() and 0 <= label < (self.classes or 2**16)
        if not (is_class and len(points) >= 2 and (np.abs(points - 0.5) <= 0.5 + _SLACK).all()) or (
            len(points) == 2 and points[1].min() < 0
        ):
            limit = f" below {self.classes}" if self.classes else ""
            raise DubitoError(
                f"{self.file}, line {number}, is {line.strip()[:60]!r}. Give a class{limit}, then x, y, width and "
                "height, or the points of an outline, all from 0 to 1."
            )
        return int(label), points if len(points) > 2 else points[0] + points[1] * [[-0.5], [0.5]]


def find(root: Path) -> dict[str | None, Folders]:
    return {name: each for name, each in find_folders(root, ("labels",)).items() if any(each.targets.rglob("*.txt"))}


def load(folders: Folders, options: Options) -> Split:
    names = _class_names(options.root, folders.targets)
    images = list(iter_images(folders.images))
    files = [folders.targets / image.relative_to(folders.images).with_suffix(".txt") for image in images]
    texts = {file for file in folders.targets.rglob("*.txt") if file.name not in _NAME_LISTS and file.name[0] != "."}
    if strays := texts - set(files):
        raise DubitoError(f"{min(strays)} has no image of the same name in {folders.images}. Add or remove it.")
    records = [
        Record(str(image), TextLabels(file, (names and len(names)) or None))
        for image, file in zip(images, files, strict=True)
    ]
    return Split(LAYOUT.name, LAYOUT.task, records, class_names=names)


def _class_names(root: Path, labels: Path) -> tuple[str, ...] | None:
    import yaml

    for file in sorted(path for path in root.glob("*.y*ml") if path.name[0] != "."):
        try:
            # Everything stays text: a class may be called "no" or "007".
            names = yaml.load(file.read_bytes(), yaml.BaseLoader).get("names")
            if names:
                return tuple(names if isinstance(names, list) else (names[str(label)] for label in range(len(names))))
        except (yaml.YAMLError, AttributeError, KeyError, TypeError) as error:
            raise DubitoError(
                f"Cannot read the class names in {file} ({first_line(error)}). List them from 0 up under 'names'."
            ) from error
    lists = (folder / name for folder in (root, labels) for name in _NAME_LISTS)
    file = next((file for file in lists if file.is_file()), root)
    return (
        tuple(filter(None, map(str.strip, file.read_text("utf-8-sig", "replace").splitlines())))
        if file.is_file()
        else None
    )


LAYOUT: Layout[Folders] = Layout("yolo", "detection", "images/ beside labels/ of text files", find, load)
