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
from dubito.core.files import replacing, resume_folder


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
    from dubito.batch.evaluate import EvaluateJob
    from dubito.core.processes import joined_processes

    predictor = options.load(model)
    examples = open_for(predictor, data, split, depth_scale)
    with joined_processes() as processes, progress_bar("Evaluating") as advance:
        job = EvaluateJob(
            predictor=predictor,
            split=examples,
            origin=[depth_scale, examples.class_names, examples.palette],
            folder=resume_folder(report),
            processes=processes,
            seed=seed,
            smooth=smooth,
            fps=fps,
            on_progress=advance,
        )
        comparison = job.run()
    if comparison is None:
        return
    metrics = _as_json(comparison.result())
    for path in filter(None, (json_file, report)):
        keep_earlier(path, overwrite)
    if json_file:
        with replacing(json_file) as partial:
            partial.write_text(json.dumps(metrics, indent=1) + "\n")
    comparison.write(report, f"{model} on {data} {split or ''}, smoothing {smooth}: {predictor.describe()}")
    job.forget()
    print(*comparison.verdict(), sep="\n  ")
    print(f"Open {report}")


def _as_json(value: Any) -> Any:
    """JSON has no NaN. The last digits would only tell in which order the sums were added."""
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    return type(value)(float(f"{value:.10g}")) if math.isfinite(value) else None
