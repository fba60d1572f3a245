"""Cityscapes: the fine `labelIds` masks, reduced to the 19 classes of its benchmark."""

from pathlib import Path

from dubito.core.labels import IGNORE
from dubito.data.layouts.listing import images_in
from dubito.data.layouts.pairing import Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import Colour, MaskReader

# In train id order, each with its label id and colour.
CLASSES: dict[str, tuple[int, Colour]] = {
    "road": (7, (128, 64, 128)),
    "sidewalk": (8, (244, 35, 232)),
    "building": (11, (70, 70, 70)),
    "wall": (12, (102, 102, 156)),
    "fence": (13, (190, 153, 153)),
    "pole": (17, (153, 153, 153)),
    "traffic light": (19, (250, 170, 30)),
    "traffic sign": (20, (220, 220, 0)),
    "vegetation": (21, (107, 142, 35)),
    "terrain": (22, (152, 251, 152)),
    "sky": (23, (70, 130, 180)),
    "person": (24, (220, 20, 60)),
    "rider": (25, (255, 0, 0)),
    "car": (26, (0, 0, 142)),
    "truck": (27, (0, 0, 70)),
    "bus": (28, (0, 60, 100)),
    "train": (31, (0, 80, 100)),
    "motorcycle": (32, (0, 0, 230)),
    "bicycle": (33, (119, 11, 32)),
}
NUM_LABEL_IDS = 34


def find(root: Path) -> dict[str | None, Folders]:
    return find_folders(root, ["gtfine"], ["leftimg8bit"])


def load(folders: Folders, options: Options) -> Split:
    label_ids, palette = zip(*CLASSES.values(), strict=True)
    reader = MaskReader(
        dict.fromkeys(range(NUM_LABEL_IDS), IGNORE) | {label: index for index, label in enumerate(label_ids)},
        dict(zip(palette, label_ids, strict=True)) | {(0, 0, 0): 0},
        ignore=[options.ignore_index],
    )
    masks = (path for path in images_in(folders.targets) if path.stem.endswith("_labelIds"))
    records = pair(folders, targets=masks)
    return Split(LAYOUT.name, LAYOUT.task, records, reader, tuple(CLASSES), palette, names_are_assumed=True)


LAYOUT: Layout[Folders] = Layout("cityscapes", "segmentation", "leftImg8bit/ beside gtFine/", find, load)
