"""Finding the images, volumes and videos that a user points at, and a distinct output name for each."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from dubito.core.errors import DubitoError
from dubito.core.files import folded, identity, is_within

NIFTI_SUFFIXES = {".nii", ".nii.gz"}
IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".webp", ".avif", ".bmp", ".gif", ".ppm", ".pgm"}
    | NIFTI_SUFFIXES
)
VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".wmv", ".flv"}
)
_HIDDEN = (".", "__MACOSX", "lost+found", "$RECYCLE.BIN", "System Volume Information")
_LONGEST_STEM = 230  # bytes: with its suffix, a name must fit in 255
_DIGITS = re.compile(r"(\d+)")


@dataclass(frozen=True)
class Input:
    """A file to process. `name` is its relative output path: append a suffix, since it may hold dots."""

    path: Path
    name: PurePosixPath
    is_video: bool


def suffix_of(name: str | os.PathLike[str]) -> str:
    """The last extension, or both of .nii.gz."""
    name = os.fspath(name)
    return name[-7:] if name[-7:].lower() == ".nii.gz" else os.path.splitext(name)[1]  # noqa: PTH122, for speed


def is_nifti(path: str | os.PathLike[str]) -> bool:
    return suffix_of(path).lower() in NIFTI_SUFFIXES


def natural_key(name: str | os.PathLike[str]) -> tuple[list[str | int], str]:
    """A sort key that ignores case and puts frame2 before frame10."""
    text = os.fspath(name)
    return [int(piece) if i % 2 else piece for i, piece in enumerate(_DIGITS.split(text.casefold()))], text


def find_inputs(paths: Sequence[Path], *, exclude: Path | None = None) -> list[Input]:
    """Every image and video among `paths` and below them, once each, leaving out the folder `exclude`."""
    found: dict[str, tuple[Path, _Name]] = {}
    for given in map(Path, paths):
        if not given.exists():
            raise DubitoError(f"{given} does not exist. Check the path.")
        resolved = given.resolve()
        if exclude is not None and is_within(given, exclude):
            continue
        above = Path(os.path.normpath(given.absolute())).parts[1:]
        if not given.is_dir():
            found.setdefault(str(resolved), (given, _Name(above, 1, suffix_of(given))))
            continue
        for below, real in _walk(given, IMAGE_SUFFIXES | VIDEO_SUFFIXES, exclude):
            path = given.joinpath(*below)
            found.setdefault(real, (path, _Name(above + below, len(below), suffix_of(below[-1]))))
    if not found:
        outside = f" outside the output folder {exclude}" if exclude is not None else ""
        raise DubitoError(
            f"Found no images or videos in {', '.join(map(str, paths[:3])) or 'an empty list'}{outside}. "
            "Give files such as .jpg, .png, .nii.gz or .mp4, or a folder that holds them."
        )
    names = _distinct([name for _, name in found.values()])
    return [
        Input(path, _shortened(PurePosixPath(name)), is_video=path.suffix.lower() in VIDEO_SUFFIXES)
        for (path, _), name in zip(found.values(), names, strict=True)
    ]


def iter_images(folder: Path) -> Iterator[Path]:
    """The images in a folder and below it, in natural order."""
    return (folder.joinpath(*below) for below, _ in _walk(folder, IMAGE_SUFFIXES))


def files_below(folder: Path) -> Iterator[Path]:
    """Those of any kind."""
    return (folder.joinpath(*below) for below, _ in _walk(folder, None))


def subfolders(folder: Path) -> dict[str, Path]:
    """The folders directly inside one, by name, in natural order."""
    names = [entry.name for entry in _visible_entries(folder) if entry.is_dir()]
    return {name: folder / name for name in sorted(names, key=natural_key)}


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in entries if not entry.name.startswith(_HIDDEN)]
    except OSError as error:
        raise DubitoError(f"Cannot list {folder} ({error.strerror}). Check the path.") from error


def _walk(
    top: Path, suffixes: Collection[str] | None, exclude: Path | None = None
) -> Iterator[tuple[tuple[str, ...], str]]:
    """Each file's path parts below `top`, and its real path. Links are followed, but not in circles."""
    closed = {identity(exclude)} if exclude is not None else set()

    def visit(folder: Path, below: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
        closed.add(own := identity(folder))
        for entry in sorted(_visible_entries(folder), key=lambda entry: natural_key(entry.name)):
            real = os.path.realpath(entry) if entry.is_symlink() else entry.path
            if entry.is_dir():
                if identity(real) not in closed:
                    yield from visit(Path(real), (*below, entry.name))
            elif suffixes is None or suffix_of(entry.name).lower() in suffixes:
                yield (*below, entry.name), real
        closed.discard(own)

    return visit(top.resolve(), ())


@dataclass
class _Name:
    """The last `depth` parts of an absolute path, without the ending `dropped`."""

    parts: tuple[str, ...]
    depth: int
    dropped: str

    def __str__(self) -> str:
        return "/".join(self.parts[-self.depth :]).removesuffix(self.dropped)


def _shortened(name: PurePosixPath) -> PurePosixPath:
    stem = os.fsencode(name.name)
    return name.with_name(f"{name.name[:50]}~{zlib.crc32(stem):08x}") if len(stem) > _LONGEST_STEM else name


def _lengthen(rivals: list[_Name]) -> bool:
    """Give equal names back their extension or one more parent. False if neither can tell them apart."""
    if len({name.dropped.lower() for name in rivals}) > 1:
        for name in rivals:
            name.dropped = ""
        return True
    if len({folded("/".join(name.parts)) for name in rivals}) == 1:
        return False
    shortened = [name for name in rivals if name.depth < len(name.parts)]
    for name in shortened:
        name.depth += 1
    return bool(shortened)


def _distinct(names: list[_Name]) -> list[str]:
    while True:
        groups = defaultdict(list)
        for name in names:
            groups[folded(str(name))].append(name)
        if not sum(_lengthen(rivals) for rivals in groups.values() if len(rivals) > 1):
            break
    # What still clashes differs only in case, so all but the first get a number.
    taken, distinct = set(groups), []
    for name in names:
        text = str(name)
        if groups[folded(text)][0] is not name:
            copy = 2
            while folded(f"{text}~{copy}") in taken:
                copy += 1
            text = f"{text}~{copy}"
            taken.add(folded(text))
        distinct.append(text)
    return distinct
