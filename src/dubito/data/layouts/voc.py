"""Pascal VOC segmentation. Most of its images have no mask, so the lists or the masks say what is in."""

from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.files import iter_images
from dubito.data.layouts.pairing import Folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import VOC_COLOURS, MaskReader

CLASSES = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train"),
    "tvmonitor",
)
VOID = 255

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
    masks = list(iter_images(folders.targets))
    names = {mask.stem for mask in masks}
    if listing is not None:
        listed = set(filter(None, map(str.strip, listing.read_text("utf-8-sig", "replace").splitlines())))
        if missing := listed - names:
            raise DubitoError(f"{listing} lists {min(missing)}, which has no mask in {folders.targets}. Add it.")
        names = listed
    records = pair(
        folders,
        images=(image for image in iter_images(folders.images) if image.stem in names),
        targets=(mask for mask in masks if mask.stem in names),
    )
    palette = tuple(VOC_COLOURS)[: len(CLASSES)]
    reader = MaskReader(
        {index: index for index in range(len(CLASSES))},
        {colour: index for colour, index in VOC_COLOURS.items() if colour in palette or index == VOID},
        ignore=(VOID, options.ignore_index),
    )
    return Split(LAYOUT.name, LAYOUT.task, records, reader, CLASSES, palette)


LAYOUT: Layout[Place] = Layout("voc", "segmentation", "JPEGImages/ beside SegmentationClass/", find, load)
