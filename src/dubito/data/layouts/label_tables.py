"""A CSV file that gives each image any number of labels: a column of 0 and 1 for each class, or one of label names."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple, cast

from dubito.core.errors import DubitoError, first_line
from dubito.core.labels import IGNORE
from dubito.data.class_names import plain
from dubito.data.files import suffix_of
from dubito.data.layouts.label_cells import split_cells
from dubito.data.layouts.listing import images_in, read_text
from dubito.data.layouts.pairing import has_split_names
from dubito.data.layouts.split import Layout, Options, Record, Split

# The titles of the column of files. Where a header has several, the earlier wins.
_FILE_TITLES = (
    *("filename", "filepath", "imagepath", "imagename", "imagefile", "imagefilename", "imgname", "imgpath", "fname"),
    *("file", "path", "image", "img", "filenames", "images", "imageid", "imageindex", "imgid", "id", "name"),
)
_LABEL_TITLES = ("labels", "label", "tags", "tag", "classes", "class", "categories", "category", "findinglabels")
_SPLIT_TITLES = ("split", "set", "subset")
_BOOKKEEPING = ("", "unnamed:0", "index", "id", "imageid", "fold", "kfold", "isvalid", "isval", "istrain", "istest")
_WORDS = dict.fromkeys(("true", "yes", "y", "x"), 1) | dict.fromkeys(("false", "no", "n"), 0)
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")


class Row(NamedTuple):
    line: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    """The rows below the header, each with a cell for every title."""

    path: Path
    titles: list[str]
    rows: list[Row]

    def column_called(self, titles: Sequence[str]) -> int | None:
        own = [plain(title) for title in self.titles]
        return next((own.index(title) for title in titles if title in own), None)

    def cells(self, column: int) -> list[str]:
        return [row.cells[column] for row in self.rows]

    @cached_property
    def split_column(self) -> int | None:
        column = self.column_called(_SPLIT_TITLES)
        return column if column is not None and has_split_names(self.cells(column)) else None

    @cached_property
    def other_columns(self) -> list[int]:
        """Those that may hold labels."""
        taken = (self.column_called(_FILE_TITLES), self.split_column)
        return [
            column
            for column, title in enumerate(self.titles)
            if column not in taken and plain(title) not in _BOOKKEEPING
        ]

    @cached_property
    def class_columns(self) -> list[int]:
        """Those that mostly hold 0 or 1. A column with a typing error thus counts, and the error is reported."""
        return [column for column in self.other_columns if self._share_of_marks(column) >= 0.5]

    @cached_property
    def names_column(self) -> int | None:
        """The column of label names, if there is one. The names may be numbers, and many of those 0 or 1."""
        column = self.column_called(_LABEL_TITLES)
        if column is None:
            return self.other_columns[0] if len(self.other_columns) == 1 and not self.class_columns else None
        is_a_class = column in self.class_columns and (len(self.class_columns) > 1 or self._share_of_marks(column) == 1)
        return None if is_a_class else column

    def _share_of_marks(self, column: int) -> float:
        filled = [cell for cell in self.cells(column) if cell.lower() not in _MISSING]
        return sum(_mark(cell) is not None for cell in filled) / max(len(filled), 1)


class Place(NamedTuple):
    """The tables that claim to be one split, and the value of their split column if they have one."""

    name: str | None
    tables: list[Table]
    part: str | None = None


def find(root: Path) -> dict[str | None, Place]:
    files = [root] if root.is_file() else sorted([*root.glob("[!.]*.csv"), *root.glob("[!.]*/[!.]*.csv")])
    splits: dict[str | None, Place] = {}
    for table in filter(None, (_read(file) for file in files if "submission" not in file.name)):
        column = table.split_column
        for part in [None] if column is None else dict.fromkeys(table.cells(column)):
            words = [*re.split(r"[\W_]+", table.path.stem), table.path.parent.name * (table.path.parent != root)]
            name = part or next((word for word in words if has_split_names([word])), None)
            splits.setdefault(name, Place(name, [], part)).tables.append(table)
    return splits


def load(place: Place, options: Options) -> Split:
    table, *rivals = place.tables
    if rivals:
        raise DubitoError(
            f"{table.path} and {rivals[0].path} both hold labels. Give one of them in place of the folder."
        )
    is_listed, splits = table.names_column is not None, find(options.root)
    others = {name: each.tables[0] for name, each in splits.items() if each.tables[0].path != table.path}
    names, targets = _listed(table, others.values()) if is_listed else _marked(table, others.get("train", table))
    if not names:
        raise DubitoError(f"{table.path} gives no image a label. Give a table of labelled images.")
    part, images = table.split_column, _Images(table, options.root, place.name)
    labels: dict[Path, tuple[int, ...]] = {}
    for row, target in zip(table.rows, targets, strict=True):
        if part is not None and row.cells[part] != place.part:
            continue
        earlier = labels.get(image := images.of(row), target)
        if earlier != target and not is_listed:
            raise DubitoError(f"{table.path}, line {row.line}, gives {image.name} other labels than before. Keep one.")
        labels[image] = tuple(map(max, earlier, target))  # label names may stand one to a row
    records = [Record(str(image), target) for image, target in labels.items()]
    return Split(LAYOUT.name, LAYOUT.task, records, class_names=tuple(names))


def _read(path: Path) -> Table | None:
    """None for a table of anything else. Lines above the header are passed over."""
    lines = read_text(path).splitlines(keepends=True)
    for delimiter in ",;\t|":
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [Row(reader.line_num, cells) for row in reader if any(cells := [cell.strip() for cell in row])]
        except csv.Error as error:
            raise DubitoError(
                f"Cannot read {path}, line {reader.line_num} ({first_line(error)}). Export it again."
            ) from error
        for number, (_, titles) in enumerate(rows):
            if sum(map(bool, titles)) > 1 and any(plain(title) in _FILE_TITLES for title in titles):
                body = [Row(line, cells + [""] * (len(titles) - len(cells))) for line, cells in rows[number + 1 :]]
                table = Table(path, titles, body)
                return table if table.class_columns or table.names_column is not None else None
    return None


def _mark(cell: str) -> int | None:
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return _WORDS.get(cell.lower())
    return int(number) if number in (0, 1, -1) else None


def _marked(table: Table, training: Table) -> tuple[list[str], list[tuple[int, ...]]]:
    """From a column for each class. An empty cell or -1 is unlabelled, unless the table has no other way to say no."""
    columns, order = table.class_columns, [plain(title) for title in training.titles]
    if all(plain(table.titles[column]) in order for column in columns):  # a model without names learned that order
        columns = sorted(columns, key=lambda column: order.index(plain(table.titles[column])))
    names = [table.titles[column] for column in columns]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DubitoError(f"{table.path} has two columns called {repeated[0]!r}. Rename or remove one.")
    for row in table.rows:
        for column in columns:
            if _mark(cell := row.cells[column]) is None and cell.lower() not in _MISSING:
                raise DubitoError(
                    f"{table.path}, line {row.line}, has {cell!r} under {table.titles[column]!r}. Give 1, 0, or -1 for "
                    "unlabelled; if that column is no class, remove it."
                )
    marks = [[_mark(row.cells[column]) for column in columns] for row in table.rows]
    used = {mark for row in marks for mark in row}
    absent = next((mark for mark in (0, None, -1) if mark in used), 0)
    return names, [tuple(1 if mark == 1 else 0 if mark == absent else IGNORE for mark in row) for row in marks]


def _listed(table: Table, others: Iterable[Table]) -> tuple[list[str], list[tuple[int, ...]]]:
    """From a column of label names. The classes are those of all splits, since one may lack a rare class."""
    column, files = table.names_column or 0, table.cells(table.column_called(_FILE_TITLES) or 0)
    cells = [cell for each in (table, *others) if each.titles == table.titles for cell in each.cells(column)]
    lists = split_cells(cells, len(set(files)) < len(files) and table.split_column is None, table.path)
    marks = [tuple(map(_mark, each)) for each in lists]
    if len({len(each) for each in marks}) == 1 and len(marks[0]) > 1 and not any(None in each for each in marks):
        return list(map(str, range(len(marks[0])))), cast(list[tuple[int, ...]], marks[: len(files)])
    if (flags := [each for each in table.class_columns if each != column]) and max(map(len, lists)) == 1:
        raise DubitoError(
            f"{table.path} has one label in each row, and 0 or 1 under {table.titles[flags[0]]!r}, which may say "
            "whether it applies. Remove that column, and first any rows whose label does not apply."
        )
    names = sorted({name for each in lists for name in each if name.lower() not in _MISSING})
    if names and all(name.isdecimal() for name in names):
        names.sort(key=int)
    return names, [tuple(int(name in own) for name in names) for own in lists[: len(files)]]


class _Images:
    """Finds each row's image, which a table may name with or without its folders and its suffix."""

    def __init__(self, table: Table, root: Path, split: str | None) -> None:
        self.table, self.split, self.column = table, split, table.column_called(_FILE_TITLES) or 0
        self.folder = table.path.parent if any(images_in(table.path.parent)) else root
        self.by_name = defaultdict[str, list[Path]](list)
        for path in images_in(self.folder):
            for name in (path.name, path.name.removesuffix(suffix_of(path))):
                self.by_name[name].append(path)

    def of(self, row: Row) -> Path:
        place, titles = f"{self.table.path}, line {row.line},", self.table.titles
        if any(row.cells[len(titles) :]):
            raise DubitoError(f"{place} has more cells than the header. Put quotes around a cell that holds commas.")
        given = PurePosixPath(row.cells[self.column].replace("\\", "/"))
        found, folders = self.by_name.get(given.name, []), given.parent.parts
        if len(found) > 1 and folders:
            found = [path for path in found if path.parent.parts[-len(folders) :] == folders] or found
        if len(found) > 1 and self.split:
            found = [path for path in found if self.split in str(path.parent.relative_to(self.folder))] or found
        if not found:
            raise DubitoError(
                f"{place} names {row.cells[self.column]!r}, which is not in {self.folder}. Add it, or remove the line."
            )
        if len(found) > 1:
            raise DubitoError(f"{place} could mean {found[0]} or {found[1]}. Give its folder and its suffix.")
        return found[0]


LAYOUT: Layout[Place] = Layout(
    "label_table", "multilabel_classification", "a CSV file headed filename, then the classes or labels", find, load
)
