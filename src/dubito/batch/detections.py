"""Objects in COCO's results form."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dubito.batch.journal import Entry, Row
from dubito.batch.results import DETECTIONS, PROOFREADING
from dubito.core.files import replacing
from dubito.core.objects import ObjectPrediction
from dubito.metrics.coco import coco_box, run_lengths
from dubito.objects.proofreading import likely_mistakes
from dubito.predictor.predictor import Predictor
from dubito.report.table import write_csv

_SCORES = ("semantic", "spatial", "count", "hybrid", "total", "aleatoric", "epistemic", "risk")


def listed(found: ObjectPrediction, predictor: Predictor) -> dict[str, list[dict[str, Any]]]:
    """One image's ``detections`` and, for instances, its ``mistakes``, as JSON values."""
    ids, names, entries = getattr(predictor.task, "category_ids", None), predictor.class_names, []
    columns = {name: values.tolist() for name in _SCORES if (values := getattr(found, name)) is not None}
    scores, stds = found.confidence.tolist(), found.box_std.tolist()
    for index, label in enumerate(found.labels.tolist()):
        entry: dict[str, Any] = {
            "category_id": ids[label] if ids else label,
            **({"name": names[label]} if names else {}),
        }
        entry |= {"bbox": [round(each, 3) for each in coco_box(found.boxes[index])], "score": round(scores[index], 6)}
        entry |= {"box_std": [round(each, 4) for each in stds[index]]}
        entry |= {name: round(values[index], 6) for name, values in columns.items()}
        if found.mask_patches is not None:
            entry["segmentation"] = run_lengths(found.mask_of(index) >= 0.5)
        entries.append(entry)
    has_masks = found.mask_patches is not None
    return {"detections": entries} | (
        {"mistakes": [asdict(each) for each in likely_mistakes(found)]} if has_masks else {}
    )


def write_detections(folder: Path, entries: Callable[[], Iterator[Entry]]) -> None:
    """An image's id is the number that it is named by, as in COCO, if all have their own. Else they are counted."""

    def frames() -> Iterator[tuple[Entry, Row]]:
        return ((entry, row) for entry in entries() for row in entry.rows)

    stems = [Path(entry.source).stem for entry, _ in frames()]
    numbers = [int(stem) for stem in stems if stem.isdecimal()]
    ids = numbers if len(set(numbers)) == len(stems) else range(1, len(stems) + 1)
    found = (
        {"image_id": number, "file_name": _file_name(entry)}
        | ({"frame": row["frame"]} if entry.is_video else {})
        | each
        for number, (entry, row) in zip(ids, frames(), strict=True)
        for each in row["detections"]
    )
    with replacing(folder / DETECTIONS) as partial, partial.open("w") as file:
        file.write("[")
        file.writelines(f"{',' * bool(number)}\n{json.dumps(each)}" for number, each in enumerate(found))
        file.write("\n]\n")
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


def _file_name(entry: Entry) -> str:
    """Below the folder that was given."""
    return (Path(entry.name).parent / Path(entry.source).name).as_posix()
