"""``dubito evaluate``."""

import json
import math
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale, SplitName, open_for
from dubito.cli.options import Data, Model, ModelOptions, Overwrite, Seed, Smooth, keep_earlier, with_model_options
from dubito.cli.sources import refuse_replacing_data
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, refuse_replacing, replacing, same_file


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
    if json_file:
        check_writable(json_file, "file")
    report = report or (json_file.with_suffix(".html") if json_file else Path("evaluation.html"))
    check_writable(report, "file")
    if json_file and same_file(json_file, report):
        raise DubitoError("--json and --report must be two different files, such as metrics.json and report.html.")
    if fps is not None and not 0 < fps < math.inf:
        raise DubitoError(f"--fps is {fps}; give the number of frames a second.")
    from dubito.checkpoints.journal import journals_towards
    from dubito.core.processes import joined_processes
    from dubito.data.loader import SplitLoader
    from dubito.evaluation.comparison import Comparison
    from dubito.jobs.evaluate import add_split
    from dubito.video.smoothing import smoothing_named

    smoothing_named(smooth)
    outputs = [json_file, report] if json_file else [report]
    with joined_processes() as processes, ExitStack() as stack:
        *_, journals = [stack.enter_context(journals_towards(each, processes)) for each in outputs]
        predictor = options.load(model)
        refuse_replacing(outputs, options.files_of(model))
        predictor.task.judge().check_installed()
        examples = open_for(predictor, data, split, depth_scale)
        refuse_replacing_data(outputs, data, examples)
        first = next(iter(SplitLoader(examples.subset([0]), predictor.prepare)))
        comparison = Comparison(
            predictor, first, seed, smooth, fps, {"depth_scale": depth_scale}, examples.class_mapping
        )
        with progress_bar("Evaluating") as advance:
            add_split(comparison, examples, journals, advance)
        if not processes.is_first:
            return
        metrics = _as_json(comparison.result())
        for path in outputs:
            keep_earlier(path, overwrite)
        if json_file:
            with replacing(json_file) as partial:
                partial.write_text(json.dumps(metrics, indent=1) + "\n")
        description = f"{model} on {data} {split or ''}: {predictor.describe()}"
        comparison.write(report, description)
        journals.forget()
    print(*metrics["verdict"], sep="\n  ")
    print(f"Open {report}")


def _as_json(value: Any) -> Any:
    """JSON has no NaN. The last digits would only tell in which order the sums were added."""
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if not isinstance(value, float):
        return value
    return float(f"{value:.10g}") if math.isfinite(value) else None
