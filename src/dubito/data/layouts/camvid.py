"""CamVid's 11 classes, from SegNet's id masks (`trainannot`) or the original 32-colour `_L.png` masks."""

import re
from dataclasses import replace
from pathlib import Path

from dubito.data.layouts.listing import images_in
from dubito.data.layouts.mask_folders import BLACK, class_table, with_classes
from dubito.data.layouts.pairing import IMAGE_FOLDERS, MASK_FOLDERS, Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Record, Split
from dubito.data.masks import Colour, MaskReader

# Each class has its own colour first, then those of the original classes merged into it.
CLASSES: dict[str, list[Colour]] = {
    "sky": [(128, 128, 128)],
    "building": [(128, 0, 0), (64, 192, 0), (0, 128, 64), (64, 0, 64), (192, 0, 128)],
    "pole": [(192, 192, 128), (0, 0, 64)],
    "road": [(128, 64, 128), (128, 0, 192), (192, 0, 64)],
    "sidewalk": [(0, 0, 192), (64, 192, 128), (128, 128, 192)],
    "tree": [(128, 128, 0), (192, 192, 0)],
    "sign": [(192, 128, 128), (128, 128, 64), (0, 64, 64)],
    "fence": [(64, 64, 128)],
    "car": [(64, 0, 128), (64, 128, 192), (192, 128, 192), (192, 64, 128), (128, 64, 64)],
    "pedestrian": [(64, 64, 0), (192, 128, 64), (64, 0, 192), (64, 128, 64)],
    "bicyclist": [(0, 128, 192), (192, 0, 192)],
}
VOID = 11
FRAMES_PER_SECOND = 30


def find(root: Path) -> dict[str | None, Folders]:
    splits = find_folders(root, (*MASK_FOLDERS, "labeledapproved_full"), (*IMAGE_FOLDERS, "701_stillsraw_full"))
    is_camvid = any(
        folders.targets.name == f"{name}annot" or _has_colour_masks(folders) for name, folders in splits.items()
    )
    return splits if is_camvid else {}


def load(folders: Folders, options: Options) -> Split:
    colours = {colour: index for index, group in enumerate(CLASSES.values()) for colour in group}
    records, table = [_with_time(record) for record in pair(folders)], class_table(folders, options)
    is_other_data = any(row.colour not in (None, BLACK, *colours) for row in table)
    if _has_colour_masks(folders) and (is_other_data or len(CLASSES) + 1 < len(table) == options.num_classes):
        return with_classes(records, folders, options)
    reader = MaskReader(
        {index: index for index in range(len(CLASSES))},
        colours | {BLACK: VOID},
        ignore=(VOID, options.ignore_index),
        by_colour=_has_colour_masks(folders),
    )
    palette = tuple(group[0] for group in CLASSES.values())
    return Split(LAYOUT.name, LAYOUT.task, records, reader, tuple(CLASSES), palette, names_are_assumed=True)


def _has_colour_masks(folders: Folders) -> bool:
    """Whether `_L` marks the masks. If it ends an image's name too, it means something else, such as left."""
    mask = next(images_in(folders.targets), None)
    if mask is None or not mask.stem.endswith("_L"):
        return False
    return not any(image.stem.endswith("_L") for image in images_in(folders.images))


def _with_time(record: Record) -> Record:
    match = re.fullmatch(r"(.*?)(?:_f?)?(\d+)", Path(record.source).stem)
    if match is None:
        return record
    return replace(record, clip=match[1] or "clip", time=int(match[2]) / FRAMES_PER_SECOND)


LAYOUT: Layout[Folders] = Layout("camvid", "segmentation", "train/ beside trainannot/, or _L.png", find, load)
