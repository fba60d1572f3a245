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
    anomalies: Annotated[
        bool, typer.Option("--anomalies", help="Judge novelty instead, on masks with 1 for the unknown, 0 elsewhere.")
    ] = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Judge a model's uncertainty on labelled data, beside the plain model."""
    if json_file:
        check_writable(json_file, "file")
    if anomalies:
        if report or smooth != "none" or fps is not None:
            raise DubitoError("--anomalies judges image by image, with no report; leave out --report, --smooth, --fps.")
        _evaluate_anomalies(data, options, model, split, json_file, seed, overwrite)
        return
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
        _write_json(json_file, metrics, overwrite)
        keep_earlier(report, overwrite)
        description = f"{model} on {data} {split or ''}: {predictor.describe()}"
        comparison.write(report, description)
        journals.forget()
    print(*metrics["verdict"], sep="\n  ")
    print(f"Open {report}")


def _evaluate_anomalies(
    data: Path, options: ModelOptions, model: str, split: str | None, json_file: Path | None, seed: int, overwrite: bool
) -> None:
    from dubito.core.processes import joined_processes
    from dubito.data.layouts import open_split
    from dubito.data.loader import SplitLoader
    from dubito.evaluation.anomalies import anomaly_verdict, evaluate_anomalies

    with joined_processes() as processes:
        if not processes.is_first:
            return
    predictor, outputs = options.load(model), [json_file] if json_file else []
    examples = open_split(data, split, task="segmentation", pixel_range=predictor.preprocess.pixel_range)
    refuse_replacing(outputs, options.files_of(model))
    refuse_replacing_data(outputs, data, examples)
    if (classes := examples.check()) > 2:
        raise DubitoError(f"The masks hold {classes} classes; for --anomalies, give 1 for the unknown and 0 elsewhere.")
    with progress_bar("Evaluating") as advance:
        metrics = _as_json(evaluate_anomalies(predictor, SplitLoader(examples, predictor.prepare, advance), seed))
    metrics["verdict"] = anomaly_verdict(metrics)
    _write_json(json_file, metrics, overwrite)
    print(*metrics["verdict"], sep="\n")


def _write_json(path: Path | None, metrics: dict[str, Any], overwrite: bool) -> None:
    if path:
        keep_earlier(path, overwrite)
        with replacing(path) as partial:
            partial.write_text(json.dumps(metrics, indent=1) + "\n")


def _as_json(value: Any) -> Any:
    """JSON has no NaN. The last digits would only tell in which order the sums were added."""
    if isinstance(value, dict):
        return {key: _as_json(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_as_json, value))
    if not isinstance(value, float):
        return value
    return float(f"{value:.10g}") if math.isfinite(value) else None
