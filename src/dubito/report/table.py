"""CSV files in which users' text stays text."""

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from dubito.core.files import replacing

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_csv(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, object]]) -> None:
    with (
        replacing(path) as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(columns)
        writer.writerows([_cell(column, row.get(column)) for column in columns] for row in rows)


def _cell(column: str, value: object) -> object:
    if isinstance(value, float):
        return f"{value:.9g}" if column == "time" else f"{value:.7g}"
    if isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS):
        # A spreadsheet would run it. A path stays a working path.
        return ("./" if column == "source" else "'") + value
    return value
