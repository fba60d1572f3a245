"""Ultralytics' `data.yaml`: where each split's images are, the classes' names, and any key points."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from dubito.core.errors import DubitoError, first_line
from dubito.data.layouts.listing import images_in, read_lines, read_text

SUFFIXES = (".yaml", ".yml")
_USUAL_NAMES = ("data", "dataset")
_SPLITS = ("train", "val", "valid", "validation", "test", "minival")


@dataclass(frozen=True)
class Description:
    """`splits` holds the folders and list files of each as they are written, to be looked for in `bases`."""

    file: Path
    names: tuple[str, ...] | None
    classes: int | None
    keypoint_values: int
    bases: tuple[Path, ...] = field(compare=False)
    splits: dict[str, list[str]] = field(compare=False)

    def sources(self, split: str) -> tuple[Path, ...]:
        """Nothing for a split that was not downloaded."""
        found = {entry: _located(entry, self.bases) for entry in self.splits[split]}
        missing = [entry for entry, path in found.items() if path is None]
        if 0 < len(missing) < len(found):
            raise DubitoError(f"{self.file} lists {missing[0]} under {split!r}, which is not there. Add or remove it.")
        return tuple(path for path in found.values() if path)

    def images(self, source: Path) -> Iterator[Path]:
        """Those of a folder, or those that a file lists."""
        if source.is_dir():
            yield from images_in(source)
            return
        for line in read_lines(source):
            if not (path := _located(line, (source.parent, *self.bases))):
                raise DubitoError(f"{source} lists {line}, which is not there. Add the image, or remove the line.")
            yield path


def find_description(root: Path) -> Description | None:
    """`root` is the file, or a folder with it. Other YAML files, such as a training run's settings, are passed over."""
    if root.is_file():
        return _read(root)
    files = sorted(path for path in root.glob("[!.]*") if path.suffix.lower() in SUFFIXES)
    for group in ([file for file in files if file.stem.lower() in _USUAL_NAMES], files):
        found = [each for file in group if _may_describe_data(file) and (each := _read(file))]
        if len({(each.names, each.keypoint_values, str(each.splits)) for each in found}) > 1:
            raise DubitoError(
                f"{found[0].file} and {found[1].file} describe the data in different ways. Give one of them in place "
                "of the folder."
            )
        if found:
            return found[0]
    return None


def _may_describe_data(file: Path) -> bool:
    content = file.read_bytes().replace(b"\0", b"")
    return file.stem.lower() in _USUAL_NAMES or b"names" in content or b"kpt_shape" in content


def _read(file: Path) -> Description | None:
    import yaml

    text = read_text(file)
    try:
        # Everything stays text: a class may be called "no" or "007".
        content = yaml.load(text, yaml.BaseLoader)
        if not isinstance(content, dict) or not any(map(content.get, ("names", "nc", "kpt_shape", "val"))):
            return None
        return _described(file, content)
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = f"it names no class {error}" if isinstance(error, KeyError) else first_line(error)
        raise DubitoError(
            f"Cannot read {file} ({cause}). List the classes from 0 up under 'names', as Ultralytics does."
        ) from error


def _described(file: Path, content: dict[str, Any]) -> Description:
    listed = content.get("names") or []
    listed = listed if isinstance(listed, list) else [listed[str(label)] for label in range(len(listed))]
    names = tuple(name.strip() for name in listed)
    points, axes = map(int, content.get("kpt_shape") or (0, 0))
    entries = {split: [entry] if isinstance(entry := content.get(split, []), str) else entry for split in _SPLITS}
    splits = {split: [each.strip() for each in entry] for split, entry in entries.items() if entry}
    # A path that leads nowhere is from the machine that the file was written on.
    stated = content.get("path", "").replace("\\", "/") or "."
    bases = tuple(filter(Path.is_dir, (file.parent / stated, file.parent / "datasets" / stated, file.parent)))
    return Description(
        file, names or None, len(names) or int(content.get("nc") or 0) or None, points * axes, bases, splits
    )


def _located(entry: str, bases: Sequence[Path]) -> Path | None:
    """Roboflow writes `../train/images` for `train/images`, and other tools a path that held on their own machine."""
    path = PurePosixPath(entry.replace("\\", "/"))
    inward = [part for part in path.parts if part != ".."]
    tails = (inward[start:] for start in range(1, len(inward) - (path.name == "images")))
    ways = (Path(*parts) for parts in (inward, path.parts, *tails))
    return next((base / way for way in ways for base in bases if (base / way).exists()), None)
