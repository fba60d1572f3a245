"""The label names in a table's cells, as people, Python and NumPy write lists of them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dubito.core.errors import DubitoError

_SEPARATORS, _QUOTED = re.compile(r"[|;,\n]"), re.compile(r"""(['"])(.*?)\1""")


def split_cells(cells: Sequence[str], has_row_for_each_label: bool, path: Path) -> list[list[str]]:
    """A space may be part of a name, so it parts names only where nothing else does."""
    if has_row_for_each_label or any(_SEPARATORS.search(cell) or _is_bracketed(cell) for cell in cells):
        return list(map(_parts, cells))
    lists, places = [cell.split() for cell in cells], defaultdict[str, list[tuple[int, int]]](list)
    for row, words in enumerate(lists):
        for place, word in enumerate(words):
            places[word].append((row, place))
    for word, own in places.items():
        row, place = own[0]
        for after in lists[row][place + 1 : place + 2] if word.isalpha() else ():
            if places[after] == [(row, place + 1) for row, place in own]:
                raise DubitoError(
                    f"In {path}, {word!r} and {after!r} only occur side by side, so they may be one name or two. Part "
                    "the labels with ';', and end a row with ';' if none has two."
                )
    return lists


def _is_bracketed(cell: str) -> bool:
    return cell[:1] + cell[-1:] in ("[]", "()", "{}")


def _parts(cell: str) -> list[str]:
    if _is_bracketed(cell):
        if quoted := _QUOTED.findall(cell := cell[1:-1]):
            return [name for _, name in quoted]
        if not re.search(r"[^\d\s.-]", cell):
            return cell.split()
    return [name for part in _SEPARATORS.split(cell) if (name := part.strip().strip("'\""))]
