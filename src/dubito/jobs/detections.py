"""Objects in COCO's results form."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dubito.checkpoints.journal import Entry, Row
from dubito.core.files import replacing
from dubito.jobs.annotations import Annotations
from dubito.report.table import write_csv
from dubito.tasks.views.objects import DETECTIONS, IDS, PROOFREADING, UNLISTED

_NO_CATEGORY = -1


@dataclass(frozen=True)
class Numbering:
    """What ``detections.json`` calls things.

    Attributes:
        names: The model's class names, by its own ids.
        category_ids: Those of the ``annotations``, by the model's own.
    """

    names: dict[int, str]
    annotations: Annotations | None = None
    category_ids: dict[int, Any] | None = None


def write_detections(folder: Path, entries: Callable[[], Iterator[Entry]], numbering: Numbering) -> None:
    """With the ids of the annotations. Images that these do not list go to a file of their own: COCO refuses them."""
    annotations, category_ids = numbering.annotations, numbering.category_ids
    listed_ids = annotations.image_ids if annotations else {}

    def frames() -> Iterator[tuple[Entry, Row]]:
        return ((entry, row) for entry in entries() for row in entry.rows)

    own_ids = _own_image_ids([Path(entry.source).stem for entry, _ in frames()])

    def images(is_listed: bool) -> Iterator[tuple[dict[str, Any], Row]]:
        for number, (entry, row) in zip(own_ids, frames(), strict=True):
            if (entry.stamp[0] in listed_ids) == is_listed:
                image = {"image_id": listed_ids.get(entry.stamp[0], number), "file_name": _file_name(entry)}
                yield image | ({"frame": row["frame"]} if entry.is_video else {}), row

    index, names = list[dict[str, Any]](), dict(numbering.names)

    def detections() -> Iterator[dict[str, Any]]:
        for image, row in images(is_listed=annotations is not None):
            index.append({name.removeprefix("image_"): value for name, value in image.items()})
            for each in row["detections"]:
                names.setdefault(own := each["category_id"], str(own))
                yield image | each | {"category_id": category_ids.get(own, _NO_CATEGORY) if category_ids else own}

    _write_list(folder / DETECTIONS, detections())
    categories = annotations.categories if annotations else [{"id": id, "name": names[id]} for id in sorted(names)]
    info = {"description": f"The ids of {DETECTIONS}, " + (f"from {annotations.file}" if annotations else "by dubito")}
    with replacing(folder / IDS) as partial:
        partial.write_text(json.dumps({"info": info, "categories": categories, "images": index, "annotations": []}))
    if annotations and len(index) < len(own_ids):
        _write_list(folder / UNLISTED, (image | each for image, row in images(False) for each in row["detections"]))
    else:
        (folder / UNLISTED).unlink(missing_ok=True)
    if "mistakes" in next(frames())[1]:
        corners = ("x1", "y1", "x2", "y2")
        rows = [
            each
            | {"source": entry.source, "frame": row["frame"], "instances": " ".join(map(str, each["instances"]))}
            | dict(zip(corners, each["box"], strict=True))
            for entry, row in frames()
            for each in row["mistakes"]
        ]
        rows.sort(key=lambda each: -each["probability"])
        write_csv(folder / PROOFREADING, ["source", "frame", "kind", "probability", "instances", *corners], rows)


def _own_image_ids(stems: Sequence[str]) -> Sequence[int]:
    """The number that each image is named by, as in COCO, if all have their own. Else they are counted."""
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    return numbers if len(set(numbers)) == len(stems) else range(1, len(stems) + 1)


def _write_list(path: Path, entries: Iterable[dict[str, Any]]) -> None:
    with replacing(path) as partial, partial.open("w") as file:
        file.write("[")
        file.writelines(f"{',' * bool(number)}\n{json.dumps(each)}" for number, each in enumerate(entries))
        file.write("\n]\n")


def _file_name(entry: Entry) -> str:
    """Below the folder that was given."""
    return (Path(entry.name).parent / Path(entry.source).name).as_posix()
