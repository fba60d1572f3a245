"""Opening labelled data for a model, with every file checked before any long work."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.core.errors import DubitoError

if TYPE_CHECKING:
    from dubito.data.layouts import Split
    from dubito.predictor.predictor import Predictor

_TRAIN_NAMES, _VAL_NAMES = ("train", "training"), ("val", "valid", "validation", "dev")

SplitName = Annotated[str | None, typer.Option(help="The split to judge on.  [default: the only one]")]
DepthScale = Annotated[float | None, typer.Option(help="For depth maps: the stored value of one metre, such as 1000.")]


def open_for(predictor: "Predictor", data: Path, split: str | None, depth_scale: float | None) -> "Split":
    from dubito.core.modules import takes_volumes
    from dubito.data.layouts import open_split
    from dubito.data.loader import checked_for
    from dubito.predictor.inputs import read_for
    from dubito.tasks.classes import USUAL_VOID

    if not data.is_dir():
        raise DubitoError(f"{data} is not a folder; give the folder that holds the data set.")
    void = getattr(predictor.task, "ignore_index", USUAL_VOID)
    ignore_index = None if void == USUAL_VOID else void  # each layout knows when 255 is void
    opened = open_split(
        data,
        split,
        task=predictor.task.name,
        ignore_index=ignore_index,
        depth_scale=depth_scale,
        pixel_range=predictor.preprocess.pixel_range,
    )

    if opened.records[0].pixels is None:
        read_for(predictor, opened.records[0].source)  # refuses what does not suit the model

    def for_model(split: "Split") -> "Split":
        return split if takes_volumes(predictor.model) else split.sliced()

    outputs = predictor.plain()(predictor.prepare(for_model(opened.subset([0]))[0].image)).shape[1]
    return for_model(checked_for(opened, None if opened.task == "regression" else outputs, predictor.class_names))


def usual_splits(data: Path, task: str | None) -> tuple[str | None, str | None]:
    """The names of the splits to learn from and to judge on, where the data has such."""
    from dubito.data.layouts import split_names

    names = [name for name in split_names(data, task) if name]
    train, val = (next((name for name in names if name.lower() in usual), None) for usual in (_TRAIN_NAMES, _VAL_NAMES))
    return train, val


def held_back(split: "Split", one_in: int) -> tuple[list[int], list[int]]:
    """The indices to keep, and those to hold back: evenly spaced, or the end where neighbours are frames of a clip."""
    count = len(split)
    back = range(count * (one_in - 1) // one_in, count) if split.records[0].clip else range(count - 1, -1, -one_in)
    return [index for index in range(count) if index not in back], sorted(back)
