"""Pascal VOC segmentation. Most of its images have no mask, so the lists or the masks say what is in."""

from dataclasses import replace
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.layouts.listing import images_in, read_lines
from dubito.data.layouts.mask_folders import VOID, with_classes
from dubito.data.layouts.pairing import Folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import VOC_COLOURS, MaskReader

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)

Place = tuple[Folders, Path | None]  # with the file that lists the split


def find(root: Path) -> dict[str | None, Place]:
    for base in (root, *(root / kit / year for year in ("VOC2012", "VOC2007") for kit in ("", "VOCdevkit"))):
        folders = Folders(base / "JPEGImages", base / "SegmentationClass")
        if all(folder.is_dir() for folder in folders):
            lists = base.glob("ImageSets/Segmentation/[!.]*.txt")
            return {path.stem: (folders, path) for path in lists} or {None: (folders, None)}
    return {}


def load(place: Place, options: Options) -> Split:
    folders, listing = place
    masks = {_stem(mask, folders.targets): mask for mask in images_in(folders.targets)}
    if listing is not None:
        listed = read_lines(listing)
        if missing := set(listed) - masks.keys():
            raise DubitoError(f"{listing} lists {min(missing)}, which has no mask in {folders.targets}. Add it.")
        masks = {name: masks[name] for name in listed}
    images = (image for image in images_in(folders.images) if _stem(image, folders.images) in masks)
    split = replace(with_classes(pair(folders, images=images, targets=masks.values()), folders, options), layout="voc")
    if split.class_names or split.category_ids:  # CVAT and labelme export other classes in these folders
        return split
    palette = tuple(VOC_COLOURS)[: len(CLASSES)]
    reader = MaskReader(
        {index: index for index in range(len(CLASSES))},
        {colour: index for colour, index in VOC_COLOURS.items() if colour in palette or index == VOID},
        ignore=(VOID, options.ignore_index),
    )
    return replace(split, read_target=reader, class_names=CLASSES, palette=palette, names_are_assumed=True)


def _stem(path: Path, folder: Path) -> str:
    return path.relative_to(folder).with_suffix("").as_posix()


LAYOUT: Layout[Place] = Layout("voc", "segmentation", "JPEGImages/ beside SegmentationClass/", find, load)
