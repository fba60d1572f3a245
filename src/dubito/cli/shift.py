"""``dubito shift``."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale, SplitName, open_for
from dubito.cli.options import MODEL_NAMES, Data, ModelOptions, Overwrite, Seed, refuse_existing, with_model_options
from dubito.cli.sources import files_in
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, locked, refuse_replacing

if TYPE_CHECKING:
    from dubito.data.layouts import Split
    from dubito.predictor.predictor import Predictor


@with_model_options
def shift(
    data: Data,
    options: ModelOptions,
    model: Annotated[list[str] | None, typer.Option(help=f"One of {MODEL_NAMES}. Repeat it to compare.")] = None,
    split: SplitName = None,
    kind: Annotated[
        list[str] | None, typer.Option(help="noise, rotation, blur or darkness. May be repeated.  [default: all]")
    ] = None,
    levels: Annotated[int, typer.Option(min=2, max=100, help="Strengths to try, the unchanged image included.")] = 6,
    most: Annotated[float | None, typer.Option(help="The greatest strength, for a single --kind.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="Images to use, evenly spaced through the split.")] = 32,
    out: Annotated[Path, typer.Option(help="The folder for the report, plots, GIFs and table.")] = Path("dubito-shift"),
    depth_scale: DepthScale = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Plot error and each measure of doubt as noise, rotation, blur or darkness grows."""
    from dubito.core.processes import is_first_process
    from dubito.data.corruptions import CORRUPTIONS
    from dubito.data.loader import evenly_spaced
    from dubito.evaluation.shift import REPORT, TABLE, measure_shift, write_shift

    if not is_first_process():  # its few images are not shared out
        return
    kinds = kind or list(CORRUPTIONS)
    if unknown := set(kinds) - CORRUPTIONS.keys():
        raise DubitoError(f"There is no kind {unknown.pop()!r}; choose from {', '.join(CORRUPTIONS)}.")
    if most is not None and len(kinds) > 1:
        raise DubitoError("Each kind has its own unit of strength; give --most with a single --kind.")
    if most is not None and not 0 < most < math.inf:
        raise DubitoError(f"--most is {most}; give a strength above 0.")
    check_writable(out, "folder")
    strengths = {
        name: [(most or CORRUPTIONS[name].most) * step / (levels - 1) for step in range(levels)] for name in kinds
    }
    with locked(out):
        for name in kinds:
            check_writable(out / name, "folder")
        outputs = [out / REPORT, out / TABLE, *(out / f"{name}.gif" for name in kinds)]
        outputs += [plot for name in kinds for plot in (out / name).glob("*.png")]
        for path in outputs:
            refuse_existing(path, overwrite)
        predictors = {name: options.load(name) for name in model or ["street"]}
        refuse_replacing(outputs, options.files_of(list(predictors)))
        splits = _splits_for(predictors, data, split, depth_scale)
        refuse_replacing(outputs, (each for whole in splits.values() for each in files_in(whole)))
        cases = {name: (each, evenly_spaced(splits[name], limit)) for name, each in predictors.items()}
        points = []
        with progress_bar("Measuring") as advance:
            for point in measure_shift(cases, strengths, seed):
                points.append(point)
                advance(len(points), len(cases) * len(strengths) * levels)
        descriptions = [f"{name}: {each.describe()}" for name, each in predictors.items()]
        write_shift(out, points, descriptions, len(next(iter(cases.values()))[1]))
    print(f"Open {out / REPORT}")


def _splits_for(
    predictors: dict[str, "Predictor"], data: Path, split: str | None, depth_scale: float | None
) -> dict[str, "Split"]:
    if any(each.task.finds_objects for each in predictors.values()):
        raise DubitoError("shift measures classes and values, not objects; use dubito evaluate on changed images.")
    splits = {name: open_for(each, data, split, depth_scale) for name, each in predictors.items()}
    if any(examples[0].image.shape[2:] != (3,) for examples in splits.values()):
        raise DubitoError("shift changes grey or RGB images and slices, not whole volumes; evaluate changed copies.")
    return splits
