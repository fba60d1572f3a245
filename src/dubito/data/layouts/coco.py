"""COCO's instances file, beside a folder of images."""

import json
import math
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dubito.core.crops import Crop
from dubito.core.errors import DubitoError, first_line, needs
from dubito.data.layouts.listing import read_text
from dubito.data.layouts.split import Layout, Options, Record, Split

if TYPE_CHECKING:
    from dubito.core.objects import Objects

_PATTERNS = ("annotations/*.json", "*.json", "*/*.json")
_OTHER_KINDS = ("captions", "person_keypoints", "stuff", "panoptic", "image_info", "dubito", "detections")
_WHOLE_NUMBERS = {"id", "image_id", "category_id", "height", "width", "iscrowd"}
_GENERIC_NAMES = ("", "annotations", "annotation", "labels", "coco", "default", "result")


class Place(NamedTuple):
    file: Path
    folders: list[Path]


@dataclass(frozen=True)
class Annotated:
    """The annotations of one image. Masks are drawn when it is read."""

    file: Path
    image: dict[str, Any]
    annotations: list[dict[str, Any]]

    def __call__(self, size: tuple[int, int]) -> "Objects":
        # Finding and opening a data set does not wait for torch.
        import torch

        from dubito.core.objects import Objects

        stated = self.image.get("height") or size[0], self.image.get("width") or size[1]
        if stated != size:
            raise DubitoError(
                f"{self.file}: image {self.image['id']} is given as {stated[0]}x{stated[1]}, but it is "
                f"{size[0]}x{size[1]} upright (height x width). Annotate {self.image['file_name']} as it is shown."
            )
        boxes = torch.tensor([each["bbox"] for each in self.annotations], dtype=torch.float32).reshape(-1, 4)
        labels, crowd = (
            torch.tensor([each[key] for each in self.annotations], dtype=torch.long) for key in ("label", "iscrowd")
        )
        has_masks = all(each.get("segmentation") for each in self.annotations)
        crops = [Crop.of(self._mask(each, size)) for each in self.annotations] if has_masks else None
        corners = torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1)
        return Objects(size, corners, labels, crowd.bool(), crops=crops)

    def _mask(self, annotation: dict[str, Any], size: tuple[int, int]) -> np.ndarray:
        with needs("pycocotools", "Reading COCO masks"):
            from pycocotools import mask as runs
        shape = annotation["segmentation"]
        try:
            if isinstance(shape, list):
                if any(len(polygon) % 2 or not np.isfinite(polygon).all() for polygon in shape):
                    raise ValueError("a polygon is no list of x, y pairs")
                polygons = [polygon for polygon in shape if len(polygon) >= 6]
                return runs.decode(runs.merge(runs.frPyObjects(polygons, *size))) if polygons else np.zeros((0, 0))
            if tuple(shape["size"]) != size or (
                isinstance(shape["counts"], list) and sum(shape["counts"]) != math.prod(size)
            ):
                raise ValueError("its run lengths are not those of the image")
            return runs.decode(runs.frPyObjects(shape, *size) if isinstance(shape["counts"], list) else shape)
        except (ValueError, TypeError, KeyError) as error:
            raise _malformed(
                self.file, annotation, f"has a segmentation that cannot be read ({first_line(error)})"
            ) from error


def find(root: Path) -> dict[str | None, Place]:
    splits: dict[str | None, Place] = {}
    for file in (file for pattern in _PATTERNS for file in sorted(root.glob(pattern))):
        if file.name.startswith((".", *_OTHER_KINDS)) or not _looks_like_coco(file):
            continue
        name = file.name.partition(".")[0].removeprefix("instances").strip("_-")
        if name in _GENERIC_NAMES:
            name = "" if file.parent in (root, root / "annotations") else file.parent.name
        folders = [
            root / name,
            root / "images" / name,
            root / name / "images",
            file.parent,
            root / "images",
            root / "data",
        ]
        splits.setdefault(name or None, Place(file, folders))
    return splits


def _looks_like_coco(file: Path) -> bool:
    with file.open("rb") as opened:
        opening = opened.read(1 << 16).replace(b"\0", b"")  # as in UTF-16
    return b'"file_name"' in opening or b'"category_id"' in opening or b'"categories"' in opening


def load(place: Place, options: Options) -> Split:
    split = read(place.file)
    return replace(split, records=[replace(each, source=str(_image_path(place, each))) for each in split.records])


def read(file: Path) -> Split:
    """With each image's `file_name` as its source, wherever it may be."""
    text = read_text(file)
    try:
        content = json.loads(text, object_hook=_with_whole_numbers)
        categories = sorted(content["categories"], key=lambda each: each["id"])
        names = {each["id"]: str(each["name"] or each["id"]).strip() for each in categories}
        images = {each["id"]: each | {"file_name": each["file_name"].replace("\\", "/")} for each in content["images"]}
        annotations = list(content.get("annotations", ()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise DubitoError(f"Cannot read {file} as COCO annotations ({cause}). Export it again.") from error
    if len(images) < len(content["images"]) or len(names) < len(categories):
        raise DubitoError(f"{file} gives one id to two images or categories. Number them anew.")
    labels, by_image = {category: label for label, category in enumerate(names)}, defaultdict(list)
    for annotation in annotations:
        checked = _checked(file, annotation, images, labels)
        by_image[annotation["image_id"]].append(checked)
    records = [
        Record(image["file_name"], Annotated(file, image, by_image[key]), _clip(image)) for key, image in images.items()
    ]
    ids = tuple(names) if all(isinstance(each, int) for each in names) else None
    parents = _parents(categories) - {labels[annotation["category_id"]] for annotation in annotations}
    return Split(
        LAYOUT.name, LAYOUT.task, records, class_names=tuple(names.values()), category_ids=ids, parent_classes=parents
    )


def _clip(image: dict[str, Any]) -> str | None:
    return None if image.get("video_id") is None else str(image["video_id"])


def _parents(categories: list[dict[str, Any]]) -> frozenset[int]:
    """Those that others name as their supercategory, and that have none themselves."""
    above = [str(each.get("supercategory") or "none") for each in categories]
    return frozenset(
        label for label, each in enumerate(categories) if above[label] == "none" and str(each["name"]) in above
    )


def _with_whole_numbers(entry: dict[str, Any]) -> dict[str, Any]:
    """Some tools write an id or a size as 3.0 or "3"."""
    texts = {key: str(entry[key]).removesuffix(".0") for key in entry.keys() & _WHOLE_NUMBERS}
    return entry | {key: int(text) for key, text in texts.items() if text.isdecimal()}


def _checked(file: Path, annotation: Any, images: dict[Any, Any], labels: dict[Any, int]) -> dict[str, Any]:
    if not isinstance(annotation, dict):
        raise DubitoError(f"{file} has {annotation!r:.40} among its annotations. Export it again.")
    for key, known in (("image_id", images), ("category_id", labels)):
        if not isinstance(annotation.get(key), (int, float, str)) or annotation[key] not in known:
            raise _malformed(file, annotation, f"has {key} {annotation.get(key)!r}, which the file does not list")
    try:
        left, top, width, height = (float(each) for each in annotation.get("bbox"))  # type: ignore[union-attr]
    except (TypeError, ValueError):
        left = top = width = height = math.nan
    if not (math.isfinite(left + top + width + height) and width >= 0 and height >= 0):
        raise _malformed(file, annotation, f"has bbox {annotation.get('bbox')!r}, which is no x, y, width, height")
    read = {"bbox": [left, top, width, height], "iscrowd": annotation.get("iscrowd") == 1}
    return annotation | read | {"label": labels[annotation["category_id"]]}


def _malformed(file: Path, annotation: dict[str, Any], problem: str) -> DubitoError:
    return DubitoError(f"{file}: annotation {annotation.get('id', 'without an id')} {problem}. Correct or remove it.")


def _image_path(place: Place, record: Record) -> Path:
    if path := next(filter(Path.is_file, (folder / record.source for folder in place.folders)), None):
        return path
    assert isinstance(record.target, Annotated)
    raise DubitoError(
        f"{place.file}: image {record.target.image['id']}, {record.source}, is not in {place.folders[0]}. Add it, or "
        "remove it from the file."
    )


LAYOUT: Layout[Place] = Layout("coco", "detection", "annotations/instances_val.json beside val/", find, load)
