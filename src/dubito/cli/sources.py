"""The files that a command reads, none of which its results may replace."""

import json
import sys
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from dubito.core.files import refuse_replacing
from dubito.data.files import files_below

if TYPE_CHECKING:
    from dubito.data.layouts import Split

# A model's folder may also hold its metrics and its exported graph, which a rerun replaces.
_OF_A_MODEL = ("dubito.json", "config.json", ".index.json", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".py")
_LARGEST_METRICS = 10_000_000  # bytes


def model_files(names: Iterable[str], weights: Path | None) -> Iterator[Path]:
    """The weights and the code, with all that this imports. Go through them once the model is loaded."""
    texts = [*names, str(weights or "")]  # a file may come before a colon, and a folder after one
    for place in (
        Path(part) for text in texts for part in (text, text.rpartition(":")[0], text.partition(":")[2]) if part
    ):
        if place.is_dir():
            yield from (each for each in place.iterdir() if each.name.endswith(_OF_A_MODEL))
        else:
            yield place
    for module in list(sys.modules.values()):
        if isinstance(file := getattr(module, "__dict__", {}).get("__file__"), str):
            yield Path(file)


def files_in(split: "Split") -> Iterator[str | Path]:
    """Its images and masks."""
    places = (
        each for record in split.records for each in (record.source, *getattr(record.target, "paths", [record.target]))
    )
    return (each for each in places if isinstance(each, str | Path))


def refuse_replacing_data(outputs: Iterable[Path], data: Path, split: "Split") -> None:
    """Any file in a data set's folder counts as part of it, but for an earlier report or its metrics."""
    files = chain(files_in(split), files_below(data if data.is_dir() else data.parent))
    refuse_replacing((each for each in outputs if not _is_evaluation(each)), files)


def _is_evaluation(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_METRICS)
        return b"<title>dubito: " in content[:1000] or "images" in json.loads(content)["plain"]
    except (OSError, ValueError, KeyError, TypeError):
        return False
