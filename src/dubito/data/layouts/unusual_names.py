"""Images beside their masks or maps in folders of any name, which would otherwise pass for two classes."""

import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice, permutations
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.pairing import bare_name, has_split_names
from dubito.data.masks import is_whole, stored_pixels

_MOST_FOLDERS, _FILES_NAMED, _PAIRS_READ, _PIXELS_READ = 4, 200, 6, 20_000
_FEW_IDS, _MOST_IDS = 16, 64


class Pairing(NamedTuple):
    """The names of two folders whose files belong together. If it is not clear, the user has to name the task."""

    images: str
    targets: str
    task: str
    is_clear: bool


class _Look(NamedTuple):
    size: tuple[int, ...]
    values: int
    highest: float
    extremes: float  # the share of pixels near black or white, if there are both
    is_grey: bool
    kind: str  # "bytes", or in a deeper type "whole" or "fractions"


def pairings(root: Path) -> list[Pairing]:
    children = folders_in(root)
    if splits := [path for name, path in children.items() if has_split_names([name])]:
        children = folders_in(splits[0])
    if not 2 <= len(children) <= _MOST_FOLDERS:
        return []
    files = {name: list(islice(images_in(folder), _FILES_NAMED)) for name, folder in children.items()}
    found = []
    for images, targets in permutations(children, 2):
        pairs = _namesakes(*((children[name], files[name]) for name in (images, targets)))
        with suppress(DubitoError):  # a file that cannot be read is named once the split is checked
            if verdict := _verdict(pairs[:: max(len(pairs) // _PAIRS_READ, 1)][:_PAIRS_READ]):
                found.append(Pairing(images, targets, *verdict))
    return found


def _namesakes(*sides: tuple[Path, list[Path]]) -> list[tuple[Path, Path]]:
    """The files that have the same name, or the same number in it, if most do."""
    for key in (bare_name, lambda path, folder: tuple(re.findall(r"\d+", path.relative_to(folder).as_posix())[:1])):
        images, targets = ({name: path for path in paths if (name := key(path, folder))} for folder, paths in sides)
        pairs = [(path, targets[name]) for name, path in images.items() if name in targets]
        if pairs and 2 * len(pairs) >= min(len(paths) for _, paths in sides):
            return pairs
    return []


def _verdict(pairs: Iterable[tuple[Path, Path]]) -> tuple[str, bool] | None:
    """The task that the second files are targets for, and whether that is clear."""
    verdicts = set()
    for image, target in (map(_look, pair) for pair in pairs):
        if image.size != target.size:
            return None
        if target.values > 1:  # a blank mask says nothing
            if not (verdict := _compared(image, target)):
                return None
            verdicts.add(verdict)
    return min(verdicts, key=lambda verdict: verdict[1], default=None)


def _compared(image: _Look, target: _Look) -> tuple[str, bool] | None:
    is_deeper = target.is_grey and target.kind != "bytes" and image.kind == "bytes"
    if is_deeper and (target.kind == "fractions" or target.values > _MOST_IDS):
        return "regression", target.kind == "fractions"
    if target.values <= _MOST_IDS:
        if image.values > 4 * target.values:
            return "segmentation", target.is_grey
        if target.is_grey and (
            (target.values <= _FEW_IDS and not image.is_grey) or target.highest < _MOST_IDS <= image.highest
        ):
            return "segmentation", False
    if target.extremes > 0.95 and image.extremes < 0.5:  # a mask with soft edges, or saved as JPEG
        return "segmentation", False
    return None


def _look(path: Path) -> _Look:
    stored = stored_pixels(path)
    pixels = stored.reshape(-1, stored.shape[-1])[:, :3]
    pixels = np.nan_to_num(pixels[:: len(pixels) // _PIXELS_READ | 1])
    dark, light = (pixels < 16).all(1).mean(), (pixels >= 240).all(1).mean()
    return _Look(
        stored.shape[:-1],
        len(np.unique(pixels @ 256.0 ** np.arange(pixels.shape[1]))),
        float(pixels.max()),
        float(dark + light) if dark and light else 0.0,
        bool((pixels == pixels[:, :1]).all()) and (stored.shape[-1] == 1 or len(np.unique(pixels)) > 1),
        "bytes" if stored.itemsize == 1 else "whole" if is_whole(pixels) else "fractions",
    )
