"""Images and masks in two folders, paired by name. A class table may give names, ids and colours."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.class_names import is_background, is_void
from dubito.data.layouts.class_tables import Row, find_table, read_table
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.pairing import MASK_FOLDERS, Folders, find_folders, has_split_names, pair
from dubito.data.layouts.split import Layout, Options, Record, Split
from dubito.data.masks import MAX_ID, VOC_COLOURS, Colour, MaskReader

VOID, BLACK = 255, (0, 0, 0)
_WHITES = (VOID, MAX_ID)
_TABLES = (
    *("class_dict.csv", "label_class_dict.csv", "labels_class_dict.csv", "classes.csv", "_classes.csv"),
    *("labelmap.txt", "label_colors.txt", "class_names.txt", "classes.txt"),
)


def find(root: Path) -> dict[str | None, Folders]:
    found = find_folders(root, MASK_FOLDERS).items()
    return {name: each for name, each in found if not (_holds_objects(each.targets) or holds_classes(each))}


def holds_classes(folders: Folders) -> bool:
    """Whether the masks lie in a folder for each class, and not in folders like those of the images."""
    below, first = folders_in(folders.targets), next(images_in(folders.targets), None)
    if first is None or has_split_names(below) or not below.keys().isdisjoint(folders_in(folders.images)):
        return False
    return all(mask.parent != folders.targets for mask in images_in(folders.targets))


def _holds_objects(folder: Path) -> bool:
    """COCO's and YOLO's annotations lie in folders of the same names."""
    return not any(images_in(folder)) and any(path.suffix in (".json", ".txt") for path in folder.rglob("*"))


def load(folders: Folders, options: Options) -> Split:
    return with_classes(pair(folders), folders, options)


def with_classes(records: list[Record], folders: Folders, options: Options) -> Split:
    """The split, read as its class table says, or as plain ids if there is none."""
    split, masks = Split(LAYOUT.name, LAYOUT.task, records), [Path(str(record.target)) for record in records]
    if rows := _classes(folders, options):
        return (
            _with_stated_ids(split, rows, options) if rows[0].id is not None else _by_rows(split, rows, masks, options)
        )
    # Only a data set with more classes than that needs 255 for one of them.
    reader = MaskReader(None, VOC_COLOURS, ignore=(max(VOID, options.ignore_index or 0), options.ignore_index))
    if _white_is_the_object(reader, masks, options.ignore_index):
        return replace(split, read_target=_black_and_white(0, VOC_COLOURS, options), category_ids=(0, VOID))
    return replace(split, read_target=reader)


def class_table(folders: Folders, options: Options) -> list[Row]:
    path = find_table((options.root, folders.targets.parent, folders.targets), _TABLES)
    return read_table(path) if path else []


def _classes(folders: Folders, options: Options) -> list[Row]:
    """The class table, with the background if it leaves that out."""
    rows = class_table(folders, options)
    if not rows or rows[0].id is not None or any(is_background(row.name) for row in rows) or is_void(rows[0].name):
        return rows
    colours = [row.colour for row in rows]
    if len(rows) == 1 or options.label_numbering == "reduced":
        return [Row("background", None, None if BLACK in colours or None in colours else BLACK), *rows]
    if any(colours) or len(rows) in (options.ignore_index, VOID):
        return rows
    # One id more than there are names is a background before them or a void after them, so they name no id for sure.
    reader = MaskReader(None, VOC_COLOURS)
    splits = {folders, *find(options.root).values()}
    return [] if any(len(rows) in reader.ids_in(mask) for each in splits for mask in images_in(each.targets)) else rows


def _with_stated_ids(split: Split, rows: list[Row], options: Options) -> Split:
    ids = [row.id or 0 for row in rows]
    kept = [row for row in rows if row.id != IGNORE and not (row.id in _WHITES and is_void(row.name))]
    classes = dict.fromkeys([VOID, *ids], IGNORE) | {row.id or 0: index for index, row in enumerate(kept)}
    if options.ignore_index is not None and 0 <= options.ignore_index <= MAX_ID:
        classes[options.ignore_index] = IGNORE
    classes.pop(IGNORE, None)
    reader = MaskReader(classes, _colours(rows, ids), prefer_colours=any(row.colour for row in rows))
    return replace(_named(split, kept, reader), category_ids=tuple(row.id or 0 for row in kept))


def _by_rows(split: Split, rows: list[Row], masks: list[Path], options: Options) -> Split:
    """Without ids in the table, a mask holds the colour of a class, or the number of its row."""
    has_colours, labels = any(row.colour for row in rows), range(len(rows))
    ignore = (VOID if len(rows) <= VOID else None, options.ignore_index)
    shades = [row.colour[0] for row in rows if row.colour and len(set(row.colour)) == 1]
    if len(set(shades)) == len(rows):
        classes = dict(zip(shades, labels, strict=True))
        reader = MaskReader(classes, _colours(rows, shades), ignore=ignore, prefer_colours=True)
        if all(reader.ids_in(mask) <= {*shades, *ignore} for mask in masks):
            return _named(split, rows, reader)
    classes = dict(zip(labels, labels, strict=True))
    reader = MaskReader(classes, _colours(rows, labels), ignore=ignore, prefer_colours=has_colours)
    if len(rows) == 2:
        black = int(is_background(rows[1].name) or (rows[1].colour == BLACK and not is_background(rows[0].name)))
        colours = _colours(rows, (VOID, 0) if black else (0, VOID))
        # Masks in the table's colours are read alike either way.
        greys = MaskReader(None, _colours(rows, (0, 0)), prefer_colours=has_colours)
        if _white_is_the_object(greys, masks, options.ignore_index):
            reader = _black_and_white(black, colours, options)
    return _named(split, rows, reader)


def _named(split: Split, rows: list[Row], reader: MaskReader) -> Split:
    palette = tuple(row.colour for row in rows if row.colour)
    names = tuple(row.name for row in rows)
    return replace(split, read_target=reader, class_names=names, palette=palette if len(palette) == len(rows) else None)


def _colours(rows: Sequence[Row], ids: Iterable[int]) -> dict[Colour, int]:
    """A colour that two classes share stands for neither."""
    listed = [row.colour for row in rows]
    own = {colour: number for colour, number in zip(listed, ids, strict=True) if colour and listed.count(colour) == 1}
    return own or VOC_COLOURS


def binary_reader(masks: list[Path], options: Options) -> MaskReader:
    """For the masks of one class: black and white, or else 0 and 1 with 255 for unlabelled."""
    if _white_is_the_object(MaskReader(None, VOC_COLOURS), masks, options.ignore_index):
        return _black_and_white(0, VOC_COLOURS, options)
    return MaskReader({0: 0, 1: 1}, VOC_COLOURS, ignore=(VOID, options.ignore_index))


def _black_and_white(black: int, colours: dict[Colour, int], options: Options) -> MaskReader:
    classes = {0: black} | dict.fromkeys(_WHITES, 1 - black)
    return MaskReader(classes, colours, ignore=[options.ignore_index], prefer_colours=colours is not VOC_COLOURS)


def _white_is_the_object(reader: MaskReader, masks: list[Path], ignore_index: int | None) -> bool:
    """Whether masks hold only black and white, so that white cannot be the void."""
    with_one, with_white, has_void = None, None, False
    void = {ignore_index} - {0, 1, *_WHITES}
    for mask in masks:
        ids = reader.ids_in(mask)
        marks, has_void = ids - void - {0}, has_void or not void.isdisjoint(ids)
        if len(marks) > 1 or not marks <= {1, *_WHITES}:
            return False
        if marks == {1}:
            with_one = with_one or mask
        elif marks and 0 in ids:
            with_white = with_white or mask
    if with_one and with_white and not has_void and ignore_index not in _WHITES:
        raise DubitoError(
            f"{with_one} holds 0 and 1, but {with_white} holds 0 and white (255), and no mask has both. If white is "
            "the object, save all masks in one way; if it is unlabelled, say so in a class_dict.csv with the header "
            "id,name, a line for each class and the line 255,void."
        )
    return with_one is None


LAYOUT: Layout[Folders] = Layout("mask_folders", "segmentation", "images/ beside masks/", find, load)
