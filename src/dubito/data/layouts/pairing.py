"""Finding a folder of images beside a folder of targets, and matching their files by name."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dubito.core.errors import DubitoError
from dubito.data.files import suffix_of
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.split import Record

SPLIT_NAMES = frozenset(
    {"train", "training", "trainval", "val", "valid", "validation", "dev", "eval", "test", "testing"}
)
# Where several of these folders lie side by side, the earlier name wins.
IMAGE_FOLDERS = ("images", "image", "imgs", "img", "img_dir", "jpegimages", "rgb", "frames", "color", "imagestr")
MASK_FOLDERS = (
    *("masks", "mask", "labels", "label", "annotations", "annotation", "annot", "ann_dir"),
    *("segmentations", "segmentation", "seg", "gt", "ground_truth", "groundtruth", "targets", "labelstr"),
)


def _affix(*words: str) -> re.Pattern[str]:
    choice = "|".join(words)
    return re.compile(rf"[_.\- ](?:{choice})$|^(?:{choice})[_.\- ]?(?=\d)", re.IGNORECASE)


_IMAGE_AFFIX = _affix("image", "img", "rgb", "colors?", "sat", "leftImg8bit", "0000")
_TARGET_AFFIX = _affix(
    *(
        "masks?",
        "labels?",
        "gt",
        "seg",
        "segmentation",
        "annot",
        "annotation",
        "L",
        "depth",
        "gtFine_labelIds",
    )
)


class Folders(NamedTuple):
    images: Path
    targets: Path


def has_split_names(names: Iterable[str]) -> bool:
    return any(name.lower() in SPLIT_NAMES for name in names)


def find_folders(
    root: Path, target_names: Sequence[str], image_names: Sequence[str] = IMAGE_FOLDERS
) -> dict[str | None, Folders]:
    """The folders of each split: `train/images`, `images/train`, `train_images`, or `images` alone."""

    def side_by_side(parent: Path, prefix: str = "") -> Folders | None:
        present = {name.lower(): path for name, path in folders_in(parent).items()}

        def first(words: Sequence[str]) -> Path | None:
            names = ((prefix + joint + word).lower() for word in words for joint in ("", "_", "-"))
            return next((present[name] for name in names if name in present), None)

        images, targets = first([*image_names, ""]), first(target_names)
        return Folders(images, targets) if images and targets else None

    splits: dict[str | None, Folders] = {}
    if whole := side_by_side(root):
        below = folders_in(whole.images)
        for name, images in below.items():
            if (whole.targets / name).is_dir():
                splits[name] = Folders(images, whole.targets / name)
        if not has_split_names(below):
            splits[None] = whole
    children = folders_in(root)
    for name, child in children.items():
        if folders := side_by_side(child):
            splits[name] = folders
    beside = re.compile(rf"(.+?)[_-]?(?:{'|'.join(map(re.escape, target_names))})", re.IGNORECASE)
    for match in filter(None, map(beside.fullmatch, children)):
        if folders := side_by_side(root, match[1]):
            splits[match[1]] = folders
    return splits


def pair(
    folders: Folders, *, images: Iterable[Path] | None = None, targets: Iterable[Path] | None = None
) -> list[Record]:
    """Each image with the target of its name, give or take words like `_mask`. Leftovers are refused.

    `images` and `targets` narrow the folders down to some of their files.
    """
    images = list(images_in(folders.images) if images is None else images)
    target_of = targets_by_image(folders, images, targets)
    if lonely := [image for image in images if image not in target_of]:
        raise DubitoError(
            f"{lonely[0]} has no mask or depth map of the same name in {folders.targets} "
            f"({len(lonely)} of {len(images)} images have none). Add it, or move the image away."
        )
    return [Record(str(image), target_of[image]) for image in images]


def targets_by_image(
    folders: Folders, images: Sequence[Path], targets: Iterable[Path] | None = None
) -> dict[Path, Path]:
    """For those of the images that have a target."""
    by_name = {_name(image, folders.images, _IMAGE_AFFIX): image for image in images}
    by_name |= {_name(image, folders.images): image for image in images}
    target_of: dict[Path, Path] = {}
    for target in images_in(folders.targets) if targets is None else targets:
        image = by_name.get(_name(target, folders.targets))
        image = image or by_name.get(_name(target, folders.targets, _TARGET_AFFIX))
        if image is None:
            raise DubitoError(f"{target} has no image of the same name in {folders.images}. Add or remove it.")
        if image in target_of:
            raise DubitoError(f"{target_of[image]} and {target} both belong to {image}. Keep one of them.")
        target_of[image] = target
    return target_of


def bare_name(path: Path, folder: Path) -> tuple[str, ...]:
    """What an image and its target have in common, whichever this is."""
    *above, stem = _name(path, folder, _IMAGE_AFFIX)
    return *above, _TARGET_AFFIX.sub("", stem)


def _name(path: Path, folder: Path, affix: re.Pattern[str] | None = None) -> tuple[str, ...]:
    stem = path.name.removesuffix(suffix_of(path))
    return *path.parts[len(folder.parts) : -1], affix.sub("", stem) if affix else stem
