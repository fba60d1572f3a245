"""Files that list a data set's classes: CSV tables, CVAT's `labelmap.txt`, and plain lists such as `classes.txt`."""

import csv
import re
from collections.abc import Iterable, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import NamedTuple

from PIL import ImageColor

from dubito.core.errors import DubitoError, first_line
from dubito.data.class_names import plain
from dubito.data.layouts.listing import read_lines, read_text
from dubito.data.masks import MAX_ID, Colour

# Where a header has several of these, the earlier wins.
_HEADINGS = {
    "id": ("pixelvalue", "value", "id", "classid", "labelid", "categoryid", "classindex", "index", "idx", "trainid"),
    "name": ("name", "classname", "classnames", "labelname", "class", "classes", "label", "category"),
    "r": ("r", "red"),
    "g": ("g", "green"),
    "b": ("b", "blue"),
    "colour": ("rgb", "hex", "color", "colour", "colorrgb", "colorhex"),
}
_NUMBER = re.compile(r"-?\d+(\.0+)?")
_RGB = r"(?P<colour>\d+[,\s]+\d+[,\s]+\d+)"
_LINES = (
    re.compile(rf"(?P<name>[^:]+):\s*(?:{_RGB})?(?::.*)?"),
    re.compile(rf"{_RGB}[,\s]+(?P<name>.+)"),
    re.compile(rf"(?P<name>.+?)[,\s]+{_RGB}"),
    re.compile(r"(?P<id>\d+)(?:\s*[:,=]\s*|\s+)(?P<name>.+)"),
)


class Row(NamedTuple):
    name: str
    id: int | None = None
    colour: Colour | None = None


def find_table(folders: Iterable[Path], names: Sequence[str]) -> Path | None:
    return next((path for folder in folders for name in names if (path := folder / name).is_file()), None)


def read_table(path: Path) -> list[Row]:
    """The classes in the order of their ids, or else of the file. Either all have an id or none."""
    is_csv = path.suffix == ".csv"
    lines = read_text(path).splitlines() if is_csv else read_lines(path)
    try:
        rows = [_row(cells) for cells in (_csv_cells(lines) if is_csv else _line_cells(lines))]
        ids = [row.id for row in rows if row.id is not None]
        if len(set(ids)) < len(ids):
            raise ValueError("two classes have one id")
    except (ValueError, csv.Error) as error:
        form = "the header name,r,g,b or id,name, and a line" if is_csv else "a line of name or name:r,g,b::"
        raise DubitoError(f"Cannot read {path} ({first_line(error)}). Give it {form} for each class.") from error
    return sorted(rows, key=lambda row: row.id or 0)


def _row(cells: dict[str, str]) -> Row:
    colour = " ".join(cells[band] for band in "rgb") if set("rgb") <= cells.keys() else cells.get("colour")
    if not cells.get("name"):
        raise ValueError("a class has no name")
    number = _number(cells["id"], -1, MAX_ID) if "id" in cells else None
    return Row(cells["name"].strip(), number, _colour(colour) if colour else None)


def _number(text: str, lowest: int, highest: int) -> int:
    if not (_NUMBER.fullmatch(text) and lowest <= float(text) <= highest):
        raise ValueError(f"{text!r} is no whole number from {max(lowest, 0)} to {highest}")
    return int(float(text))


def _colour(text: str) -> Colour:
    bands = re.split(r"[,;\s]+", text.strip("()[] "))
    red, green, blue = (_number(band, 0, 255) for band in bands) if len(bands) == 3 else ImageColor.getrgb(text)[:3]
    return red, green, blue


def _line_cells(lines: list[str]) -> list[dict[str, str]]:
    lines = [line for line in lines if not re.match(r"#(\s|label:|$)", line) and line != "__ignore__"]
    for pattern in _LINES:
        cells = [match.groupdict() for line in lines if (match := pattern.fullmatch(line))]
        # A name may begin with a number, as in "10 euro", but a numbering starts at 0 or 1.
        is_numbering = min((int(each.get("id", 0)) for each in cells), default=0) <= 1
        if len({each["name"] for each in cells}) == len(lines) and is_numbering:
            return cells
    if any(map(_LINES[0].fullmatch, lines)):
        raise ValueError("its lines are not all of one form, or repeat a name")
    return [{"name": line} for line in lines]


def _csv_cells(lines: list[str]) -> list[dict[str, str]]:
    def split_at(delimiter: str) -> list[list[str]]:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return [cells for row in rows if any(cells := [cell.strip() for cell in row])]

    rows = max(map(split_at, ",;\t"), key=lambda rows: sum(map(len, rows)))
    header = next((number for number, row in enumerate(rows) if _is_header(row)), None)
    if header is None:  # a title, or a header in other words, has no number in it
        return [_by_position(row) for row in dropwhile(lambda row: not any(map(_NUMBER.fullmatch, row)), rows)]
    body = [row + [""] * (len(rows[header]) - len(row)) for row in rows[header + 1 :]]
    columns = _columns(rows[header], body)
    return [{kind: row[column] for kind, column in columns.items()} for row in body]


def _is_header(row: list[str]) -> bool:
    kinds = {kind for kind, words in _HEADINGS.items() for cell in row if plain(cell) in words}
    return len(kinds) > 1 and not any(map(_NUMBER.fullmatch, row))


def _columns(header: list[str], body: list[list[str]]) -> dict[str, int]:
    titles = [plain(title) for title in header]
    numeric = [all(_NUMBER.fullmatch(row[column]) for row in body) for column in range(len(titles))]
    found = {kind: [titles.index(word) for word in words if word in titles] for kind, words in _HEADINGS.items()}
    others = [column for column, title in enumerate(titles) if title and not any(column in e for e in found.values())]
    # "class" and "label" head the names in some tables, and the ids in others.
    names = sorted(found["name"] or others, key=numeric.__getitem__)
    found["name"], found["id"] = names, found["id"] + [each for each in names[1:] if numeric[each]]
    return {kind: columns[0] for kind, columns in found.items() if columns}


def _by_position(row: list[str]) -> dict[str, str]:
    cells = list(filter(None, row))
    shape = "".join("9" if _NUMBER.fullmatch(cell) else "a" for cell in cells)
    orders = {"a999": "name r g b", "9999": "name r g b", "9a999": "id name r g b", "9a": "id name", "a9": "name id"}
    if shape not in orders:
        raise ValueError(f"the columns of {','.join(cells)[:60]!r} cannot be told apart")
    return dict(zip(orders[shape].split(), cells, strict=True))
