"""Objects in COCO's results form."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from dubito.core.files import replacing
from dubito.core.objects import ObjectPrediction
from dubito.jobs.annotations import Annotations
from dubito.jobs.journal import Entry, Row
from dubito.jobs.results import DETECTIONS, IDS, PROOFREADING, UNLISTED
from dubito.metrics.coco import coco_box, run_lengths
from dubito.objects.proofreading import likely_mistakes
from dubito.predictor.predictor import Predictor
from dubito.report.table import write_csv

_SCORES = ("semantic", "spatial", "count", "hybrid", "total", "aleatoric", "epistemic", "risk")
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


def own_id(predictor: Predictor, label: int) -> int:
    ids = getattr(predictor.task, "category_ids", None)
    return ids[label] if ids else label


def listed(found: ObjectPrediction, predictor: Predictor) -> dict[str, list[dict[str, Any]]]:
    """One image's ``detections`` and, for instances, its ``mistakes``, as JSON values."""
    names, entries = predictor.class_names, []
    columns = {name: values.tolist() for name in _SCORES if (values := getattr(found, name)) is not None}
    scores, stds = found.confidence.tolist(), found.box_std.tolist()
    for index, label in enumerate(found.labels.tolist()):
        entry: dict[str, Any] = {
            "category_id": own_id(predictor, label),
            **({"name": names[label]} if names else {}),
        }
        entry |= {"bbox": coco_box(found.boxes[index]), "score": scores[index]}  # rounding would change the AP
        entry |= {"box_std": [round(each, 4) for each in stds[index]]}
        entry |= {name: round(values[index], 6) for name, values in columns.items()}
        if found.mask_patches is not None:
            entry["segmentation"] = run_lengths(found.mask_of(index) >= 0.5)
        entries.append(entry)
    has_masks = found.mask_patches is not None
    return {"detections": entries} | (
        {"mistakes": [asdict(each) for each in likely_mistakes(found)]} if has_masks else {}
    )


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
