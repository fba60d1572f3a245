"""``dubito evaluate``."""

import json
import math
from pathlib import Path
from typing import Annotated, Any

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale, SplitName, open_for
from dubito.cli.options import Data, Model, ModelOptions, Overwrite, Seed, Smooth, keep_earlier, with_model_options
from dubito.core.errors import DubitoError
from dubito.core.files import replacing


@with_model_options
def evaluate(
    data: Data,
    options: ModelOptions,
    model: Model = "street",
    split: SplitName = None,
    json_file: Annotated[Path | None, typer.Option("--json", help="A file for every metric.")] = None,
    report: Annotated[
        Path | None, typer.Option(help="The HTML report.  [default: beside the JSON file, or evaluation.html]")
    ] = None,
    smooth: Smooth = "none",
    fps: Annotated[float | None, typer.Option(help="Treat each folder of images as a clip at this rate.")] = None,
    depth_scale: DepthScale = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Judge a model's uncertainty on labelled data, beside the plain model."""
    report = report or (json_file.with_suffix(".html") if json_file else Path("evaluation.html"))
    if report == json_file or report.is_dir() or (json_file and json_file.is_dir()):
        raise DubitoError("--json and --report must be two different files, such as metrics.json and report.html.")
    from dubito.data.loader import SplitLoader
    from dubito.evaluation.comparison import compare

    predictor = options.load(model)
    examples = open_for(predictor, data, split, depth_scale)
    with progress_bar("Evaluating") as advance:
        comparison = compare(predictor, SplitLoader(examples, predictor.prepare, advance), seed, smooth, fps)
        for path in filter(None, (json_file, report)):
            keep_earlier(path, overwrite)
        if json_file:
            with replacing(json_file) as partial:
                partial.write_text(json.dumps(_with_nulls(comparison.result()), indent=1) + "\n")
        comparison.write(report, f"{model} on {data} {split or ''}, smoothing {smooth}: {predictor.describe()}")
    print(*comparison.verdict(), sep="\n  ")
    print(f"Open {report}")


def _with_nulls(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _with_nulls(part) for key, part in value.items()}
    return value if math.isfinite(value) else None
