"""The files of a data set: its images and folders without dubito's own results, and its text."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.files import iter_images, subfolders

OVERLAY, SETTINGS, SHIFT_TABLE = ".overlay.jpg", ".dubito-settings.json", "shift.csv"
OVERLAY_MARK = b"dubito predict"
NIFTI_MAPS = ("prediction", "total", "epistemic", "risk", "novelty")
_MAP_ENDINGS = tuple(f".{name}.nii.gz" for name in NIFTI_MAPS)
_CURVES, _MARKS_OF_TRAINING = "curves", ("dubito.json", ".dubito-resume", ".dubito-lock")


def images_in(folder: Path) -> Iterator[Path]:
    """The images in a folder and below it, in natural order."""
    return (path for path in iter_images(folder) if not _is_result(path))


def folders_in(folder: Path) -> dict[str, Path]:
    """The folders directly inside one, by name, but for those that hold only results."""
    children = subfolders(folder).items()
    return {name: path for name, path in children if not _was_written_to(path) or any(images_in(path))}


def _is_result(path: Path) -> bool:
    if path.name.endswith((OVERLAY, *_MAP_ENDINGS)):
        return any((folder / SETTINGS).exists() for folder in path.absolute().parents) or has_overlay_mark(path)
    if path.name.endswith(".gif"):
        return path.with_name(SHIFT_TABLE).exists()
    return path.parts[-2:-1] == (_CURVES,) and _was_written_to(path.parent)


def has_overlay_mark(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return OVERLAY_MARK in file.read(256)
    return False


def _was_written_to(folder: Path) -> bool:
    base = folder.parent if folder.name == _CURVES else folder
    return any((base / mark).exists() for mark in (SETTINGS, SHIFT_TABLE, *_MARKS_OF_TRAINING))


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16. Older encodings cannot be told apart, and a wrong guess would change the names."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise DubitoError(f"Cannot read {path} ({error.strerror}). Check the path.") from error
    except UnicodeError as error:
        raise DubitoError(f"Cannot read {path} as Unicode text. Save it as UTF-8.") from error


def read_lines(path: Path) -> list[str]:
    """Those that are not blank, without the space around them."""
    return list(filter(None, map(str.strip, read_text(path).splitlines())))
