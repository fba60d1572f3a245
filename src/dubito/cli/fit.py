"""``dubito fit``."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale, open_for
from dubito.cli.options import Model, ModelOptions, Overwrite, refuse_existing, with_model_options
from dubito.core.errors import DubitoError

if TYPE_CHECKING:
    from dubito.data.files import Input
    from dubito.data.layouts import Split
    from dubito.predictor.predictor import Predictor

_TRAIN_NAMES, _VAL_NAMES = ("train", "training"), ("val", "valid", "validation", "dev")


@with_model_options
def fit(
    out: Annotated[Path, typer.Option(help="The folder to save the predictor to.")],
    options: ModelOptions,
    model: Model = "street",
    data: Annotated[Path | None, typer.Option(help="A labelled data set; its layout is recognised.")] = None,
    split: Annotated[str | None, typer.Option(help="The split that the model learned from.  [default: train]")] = None,
    val_split: Annotated[str | None, typer.Option(help="A split that it did not learn from.  [default: val]")] = None,
    images: Annotated[
        list[Path] | None, typer.Option(help="Unlabelled training images or videos, in place of --split.")
    ] = None,
    coverage: Annotated[float | None, typer.Option(help="Of conformal sets and intervals.  [default: 0.9]")] = None,
    false_alarm_rate: Annotated[float, typer.Option(help="The share of familiar images that may be flagged.")] = 0.05,
    depth_scale: DepthScale = None,
    overwrite: Overwrite = False,
) -> None:
    """Learn novelty from training images, calibrate on held-out ones, and save the predictor."""
    if data is None and not images:
        raise DubitoError("There is nothing to learn from; give --data, or --images for novelty alone.")
    from dubito.checkpoints.folder import MANIFEST
    from dubito.data.files import find_inputs
    from dubito.data.loader import SplitLoader

    refuse_existing(out / MANIFEST, overwrite)
    unlabelled = find_inputs(images) if images else []
    predictor = options.load(model)
    train, val = _splits(predictor, data, split, val_split, depth_scale, bool(unlabelled)) if data else (None, None)
    if val:
        predictor = predictor.unfitted()
        if val.task == "classification":
            predictor.class_names = predictor.class_names or val.class_names
    with progress_bar("Learning novelty") as advance:
        batches = SplitLoader(train, predictor.prepare, advance) if train else _prepared(predictor, unlabelled, advance)
        # Frames of a clip are too alike to set a threshold for other clips.
        held_out = SplitLoader(val, predictor.prepare, advance) if val and not val.records[0].clip else None
        predictor.fit(batches, held_out, false_alarm_rate=false_alarm_rate)
    if val:
        with progress_bar("Calibrating") as advance:
            predictor.calibrate(SplitLoader(val, predictor.prepare, advance), coverage=coverage)
        if predictor.calibration and not predictor.calibration.coverage:
            print("There are no conformal sets: they need at least 9 independent images or clips.")
    predictor.save(out)
    print(predictor.describe(), *predictor.notes, f"Saved to {out}", sep="\n")


def _splits(
    predictor: "Predictor",
    data: Path,
    split: str | None,
    val_split: str | None,
    depth_scale: float | None,
    only_val: bool,
) -> tuple["Split | None", "Split"]:
    from dubito.data.layouts import split_names

    names = split_names(data, predictor.task.name)

    def usual(choices: Sequence[str]) -> str | None:
        return next((name for name in names if name and name.lower() in choices), None)

    split, val_split = split or usual(_TRAIN_NAMES), val_split or usual(_VAL_NAMES)
    if only_val:
        return None, open_for(predictor, data, val_split, depth_scale)
    whole = open_for(predictor, data, split or val_split, depth_scale)
    if split and val_split and split != val_split:
        return whole, open_for(predictor, data, val_split, depth_scale)
    if len(whole) < 3:
        raise DubitoError(f"{data} has one split of {len(whole)} images, too few to keep any back; give more.")
    print("With no val split, a fifth is kept back to calibrate on. If the model learned from it, give --val-split.")
    count = len(whole)
    back = set(range(count * 4 // 5, count) if whole.records[0].clip else range(count - 1, -1, -5))
    train, val = ([each for n, each in enumerate(whole.records) if (n in back) == side] for side in (False, True))
    return replace(whole, records=train), replace(whole, records=val)


def _prepared(
    predictor: "Predictor", inputs: Sequence["Input"], advance: Callable[[float, float], None]
) -> Iterator[object]:
    from dubito.data.frames import frames_of

    for number, each in enumerate(inputs, 1):
        yield from (predictor.prepare(frame.image) for frame in frames_of(each))
        advance(number, len(inputs))
