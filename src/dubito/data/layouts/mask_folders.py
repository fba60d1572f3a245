"""Images and masks in two folders, paired by name. A `class_dict.csv` may give names and colours."""

import csv
from itertools import dropwhile
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.files import iter_images
from dubito.data.layouts.pairing import MASK_FOLDERS, Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import VOC_COLOURS, Colour, MaskReader, is_black_and_white

VOID = 255


def find(root: Path) -> dict[str | None, Folders]:
    return {name: each for name, each in find_folders(root, MASK_FOLDERS).items() if not _holds_objects(each.targets)}


def _holds_objects(folder: Path) -> bool:
    """COCO's and YOLO's annotations lie in folders of the same names."""
    return not any(iter_images(folder)) and any(path.suffix in (".json", ".txt") for path in folder.rglob("*"))


def load(folders: Folders, options: Options) -> Split:
    records = pair(folders)
    names, palette = _read_classes(options.root / "class_dict.csv")
    colours = {colour: index for index, colour in enumerate(palette)} if palette else VOC_COLOURS
    # Only a data set with more classes than that needs 255 for one of them.
    void = max(VOID, options.ignore_index or 0)
    classes = {index: index for index in range(len(names))} if names else None
    reader = MaskReader(classes, colours, ignore=(void, options.ignore_index))
    may_be_binary = names is None or len(names) == 2
    if may_be_binary and is_black_and_white(map(reader.stored_ids, iter_images(folders.targets))):
        reader = MaskReader({0: 0, 255: 1, 65535: 1}, colours, ignore=[options.ignore_index])
    return Split(LAYOUT.name, LAYOUT.task, records, reader, names, palette)


def _read_classes(path: Path) -> tuple[tuple[str, ...], tuple[Colour, ...]] | tuple[None, None]:
    if not path.is_file():
        return None, None
    try:
        lines = path.read_text("utf-8-sig").splitlines()
        delimiter = max(",;\t", key="".join(lines).count)
        rows = [
            cells for row in csv.reader(lines, delimiter=delimiter) if (cells := [c.strip() for c in row if c.strip()])
        ]
        # A header, or a title above it, has no colour in it. Without one, the first line is class 0.
        rows = list(dropwhile(lambda row: not any(cell[0].isdigit() for cell in row[1:]), rows))
        names, palette = zip(*((name, (int(r), int(g), int(b))) for name, r, g, b in rows), strict=True)
    except (ValueError, csv.Error) as error:
        raise DubitoError(
            f"Cannot read {path}. Save it as UTF-8, with one line of name,r,g,b for each class."
        ) from error
    return names, palette


LAYOUT: Layout[Folders] = Layout("mask_folders", "segmentation", "images/ beside masks/", find, load)
