"""Opening labelled data for a model, with every file checked before any long work."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.core.errors import DubitoError

if TYPE_CHECKING:
    from dubito.data.class_matching import ModelClasses
    from dubito.data.layouts import Split
    from dubito.predictor.predictor import Predictor

_TRAIN_NAMES, _VAL_NAMES = ("train", "training"), ("val", "valid", "validation", "dev")

SplitName = Annotated[str | None, typer.Option(help="The split to judge on.  [default: the only one]")]
DepthScale = Annotated[float | None, typer.Option(help="For depth maps: the stored value of one metre, such as 1000.")]


def open_for(predictor: "Predictor", data: Path, split: str | None, depth_scale: float | None) -> "Split":
    from dubito.core.modules import takes_volumes
    from dubito.data.class_matching import ModelClasses
    from dubito.data.layouts import open_split
    from dubito.data.relabelling import relabelled
    from dubito.predictor.inputs import read_for
    from dubito.tasks.classes import USUAL_VOID

    if not (data.is_dir() or (data.suffix in (".yaml", ".yml", ".csv") and data.is_file())):
        raise DubitoError(
            f"{data} is not a folder; give the folder that holds the data set, its YOLO data.yaml or its CSV file."
        )
    void = getattr(predictor.task, "ignore_index", USUAL_VOID)
    ignore_index = None if void == USUAL_VOID else void  # each layout knows when 255 is void
    open_data = partial(
        open_split,
        data,
        split,
        task=predictor.task.label_kind,
        ignore_index=ignore_index,
        depth_scale=depth_scale,
        pixel_range=predictor.preprocess.pixel_range,
        label_numbering=predictor.label_numbering,
    )
    opened = open_data()
    if opened.records[0].pixels is None:
        read_for(predictor, opened.records[0].source)  # refuses what does not suit the model

    def for_model(split: "Split") -> "Split":
        return split if takes_volumes(predictor.model) else split.sliced()

    outputs = predictor.plain()(predictor.prepare(for_model(opened.subset([0]))[0].image)).shape[1]
    model = ModelClasses.of(predictor, outputs)
    if opened.layout == "camvid" and outputs != len(opened.class_names or ()):
        opened = open_data(num_classes=outputs)
    if opened.kind.is_per_pixel and not opened.kind.is_multilabel and ignore_index is not None:
        _check_ignore_index(opened, model, ignore_index)
    opened = relabelled(opened, model)
    opened.check(outputs)
    return for_model(opened)


def _check_ignore_index(split: "Split", model: "ModelClasses", ignore_index: int) -> None:
    """It is left out of the files and of the model's classes alike, so both must mean the same class by it."""
    from dubito.data.class_matching import model_labels

    labels = model_labels(split, model)
    ids = split.category_ids if split.class_names and split.category_ids else range(len(labels))
    if moved := [number for number, label in zip(ids, labels, strict=False) if label == ignore_index != number]:
        raise DubitoError(
            f"The ignore index is {ignore_index}, but the masks' id {moved[0]} is the model's class {ignore_index}; "
            "give --ignore-index 255 instead. Classes that the class table calls void are left out, and so is id 0 "
            "under --label-numbering reduced."
        )


def usual_splits(data: Path, label_kind: str | None) -> tuple[str | None, str | None]:
    """The names of the splits to learn from and to judge on, where the data has such."""
    from dubito.data.layouts import split_names

    names = [name for name in split_names(data, label_kind) if name]
    train, val = (next((name for name in names if name.lower() in usual), None) for usual in (_TRAIN_NAMES, _VAL_NAMES))
    return train, val


def held_back(split: "Split", one_in: int) -> tuple[list[int], list[int]]:
    """The indices to keep, and those to hold back: evenly spaced, or the end where neighbours are frames of a clip."""
    count = len(split)
    back = range(count - 1, -1, -one_in)
    clips = [record.clip for record in split.records]
    if any(clip is not None for clip in clips):
        # A clip stays whole, unless it is the only one.
        cut = count * (one_in - 1) // one_in
        starts = [index for index in range(1, count) if clips[index] is None or clips[index] != clips[index - 1]]
        back = range(min(starts, key=lambda start: abs(start - cut), default=cut), count)
    return [index for index in range(count) if index not in back], sorted(back)
