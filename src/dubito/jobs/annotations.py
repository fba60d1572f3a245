"""The COCO file that lists a run's inputs. ``detections.json`` can be scored against it only with its ids."""

import json
import mmap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from dubito.checkpoints.journal import Entry
from dubito.core.errors import DubitoError, first_line
from dubito.core.files import folded, identity, same_file
from dubito.data.class_matching import ModelClasses, model_labels
from dubito.data.layouts import coco

NO_ANNOTATIONS = "none"
_LEVELS_ABOVE = 3  # from the folder that was given to the data set's own
_NAMES_SOUGHT = 8


@dataclass(frozen=True)
class Annotations:
    """Ids are as the file spells them. ``image_ids`` go by the real paths of the inputs that it lists."""

    file: Path
    image_ids: dict[str, Any]
    categories: list[dict[str, Any]]

    def category_ids(self, classes: ModelClasses) -> dict[int, Any]:
        """For each of the model's labels that the file has a category for, matched as ``evaluate`` matches them."""
        split = coco.read(self.file)
        uses = Counter(each["label"] for record in split.records for each in record.target.annotations)  # type: ignore[union-attr]
        in_order = sorted(
            self.categories, key=lambda each: int(float(each["id"])) if split.category_ids else each["id"]
        )
        # A name may be there twice, as a parent that no object has.
        pairs = sorted(enumerate(model_labels(split, classes)), key=lambda pair: uses[pair[0]])
        if ids := {label: in_order[index]["id"] for index, label in pairs if label >= 0}:
            return ids
        raise DubitoError(f"The model has none of the classes of {self.file}; give its --class-names.")

    def covers(self, other: "Annotations") -> bool:
        return self.categories == other.categories and self.image_ids.items() >= other.image_ids.items()


def find_annotations(entries: Sequence[Entry], named: Path | None) -> Annotations | None:
    """The file that was ``named``, or else the one that ``evaluate`` would read these images from."""
    images = [entry for entry in entries if not entry.is_video]
    if named:
        return None if str(named) == NO_ANNOTATIONS else _named(named, images)
    found, roots = list[Annotations](), _roots(images)
    names = [Path(each.source).name for each in images[:: max(1, len(images) // _NAMES_SOUGHT)]]
    for place in _places(roots):
        with suppress(DubitoError, OSError):  # a file that cannot be read has no ids to keep to
            if _mentions(place.file, names):
                listed, categories = _read(place.file)
                found += [Annotations(place.file, ids, categories)] if (ids := _by_path(place, listed, images)) else []
    best = max(found, key=lambda each: len(each.image_ids), default=None)
    if best and (rival := next((each for each in found if not best.covers(each)), None)):
        raise DubitoError(
            f"Both {best.file} and {rival.file} list some of these images; give --annotations the one whose ids "
            f"detections.json should have, or {NO_ANNOTATIONS}."
        )
    return best


def _named(file: Path, images: Sequence[Entry]) -> Annotations:
    listed, categories = _read(file)
    places = (each for each in _places(file.absolute().parents[:2]) if same_file(each.file, file))
    ids = next(filter(None, (_by_path(each, listed, images) for each in places)), None) or _by_name(
        file, listed, images
    )
    if not ids:
        raise DubitoError(f"{file} lists none of these images; give --annotations their own file, or {NO_ANNOTATIONS}.")
    return Annotations(file, ids, categories)


def _roots(images: Sequence[Entry]) -> list[Path]:
    """The folders that could be a data set which holds these images."""
    folders = {(Path(each.source).parent, each.name.count("/")) for each in images}
    spellings = ((path, depth) for folder, depth in folders for path in (folder.absolute(), folder.resolve()))
    return sorted({root for path, depth in spellings for root in (path, *path.parents[: depth + _LEVELS_ABOVE])})


def _places(roots: Iterable[Path]) -> Iterator[coco.Place]:
    for root in roots:
        with suppress(OSError):
            yield from coco.find(root).values()


def _mentions(file: Path, names: Sequence[str]) -> bool:
    """Without parsing it: the file for COCO's training images would take 3 GB."""
    spellings = {each for name in names for each in (json.dumps(name)[1:-1], name)}
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return any(content.find(each.encode(errors="replace")) >= 0 for each in spellings)


def _read(file: Path) -> tuple[dict[PurePosixPath, Any], list[dict[str, Any]]]:
    """Each image's id by its name, and the categories."""
    try:
        content = json.loads(file.read_bytes())
        listed = {PurePosixPath(each["file_name"].replace("\\", "/")): each["id"] for each in content["images"]}
        return listed, [{"id": each["id"], "name": each["name"]} for each in content["categories"]]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DubitoError(f"{file} is no COCO file ({first_line(error)}); give another for --annotations.") from error


def _by_path(place: coco.Place, listed: dict[PurePosixPath, Any], images: Sequence[Entry]) -> dict[str, Any]:
    inputs = {identity(each.stamp[0]): each.stamp[0] for each in images}
    folders = list(filter(Path.is_dir, place.folders))
    files = {next(filter(None, (identity(each / name) for each in folders)), None): id for name, id in listed.items()}
    return {inputs[each]: id for each, id in files.items() if each and each in inputs}


def _by_name(file: Path, listed: dict[PurePosixPath, Any], images: Sequence[Entry]) -> dict[str, Any]:
    """For images that lie elsewhere: by the longest end that an input's path shares with a listed name."""
    by_end: dict[tuple[str, ...], list[Any]] = defaultdict(list)
    for name, id in listed.items():
        for end in _ends(name.parts):
            by_end[end].append(id)
    claims: dict[Any, list[tuple[int, Entry]]] = defaultdict(list)
    for entry in images:
        if end := next((each for each in _ends(Path(entry.source).absolute().parts) if each in by_end), ()):
            if len(by_end[end]) > 1:
                raise DubitoError(
                    f"{file} lists several images like {entry.source}; keep them in the folders it names."
                )
            claims[by_end[end][0]].append((len(end), entry))
    ids = {}
    for id, rivals in claims.items():
        best, *others = (entry for length, entry in rivals if length == max(each for each, _ in rivals))
        if others:
            raise DubitoError(f"Image {id} of {file} could be {best.source} or {others[0].source}; give only one.")
        ids[best.stamp[0]] = id
    return ids


def _ends(parts: Sequence[str]) -> list[tuple[str, ...]]:
    """The longest first."""
    return [tuple(map(folded, parts[start:])) for start in range(len(parts))]
