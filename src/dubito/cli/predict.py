"""``dubito predict``."""

import mimetypes
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.cli.console import complain, progress_bar
from dubito.cli.options import Inputs, Model, ModelOptions, Overwrite, Seed, Smooth, with_model_options
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable
from dubito.engines.onnx_process import start_if_never_used

if TYPE_CHECKING:
    from dubito.checkpoints.journal import Entry
    from dubito.jobs.predict import PredictJob


def run_predict(
    inputs: Inputs,
    options: ModelOptions,
    model: Model = "street",
    out: Annotated[Path, typer.Option(help="The folder for the results. A rerun into it resumes.")] = Path(
        "dubito-out"
    ),
    maps: Annotated[bool, typer.Option(help="Write each image's arrays to STEM.npz.")] = True,
    smooth: Smooth = "flow",
    annotations: Annotated[
        Path | None,
        typer.Option(help="The COCO file whose ids detections.json takes, or none.  [default: the inputs' own]"),
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Make uncertainty maps and a report for images, volumes and videos."""
    if missing := [path for path in inputs if not path.exists()]:
        raise DubitoError(f"{missing[0]} does not exist; check the path.")
    check_writable(out, "folder")
    if any(path.is_dir() or (mimetypes.guess_type(path)[0] or "").startswith("video/") for path in inputs):
        start_if_never_used()
    from dubito.core.processes import joined_processes
    from dubito.jobs.entries import find_entries
    from dubito.jobs.failures import Failures
    from dubito.jobs.predict import PredictJob
    from dubito.jobs.results import REPORT, ResultsFolder
    from dubito.video.smoothing import smoothing_named

    smoothing_named(smooth)
    results, failures = ResultsFolder(out), Failures(complain)
    with joined_processes() as processes, processes.locking(out):
        entries = processes.from_first(lambda: find_entries(inputs, results, maps))
        predictor = options.load(model)
        with progress_bar("Predicting") as advance:
            job = PredictJob(
                predictor=predictor,
                journal=results.journal,
                failures=failures,
                processes=processes,
                seed=seed,
                on_progress=advance,
                results=results,
                model_name=model,
                model_files=options.files_of(model),
                smooth=smooth,
                annotations=annotations,
            )
            job.run(entries, overwrite)
    if not processes.is_first:
        return
    if (out / REPORT).exists():
        print(*job.notes, f"{_tally(job, entries)}. Open {out / REPORT}", sep="\n")
    if failures.messages:
        raise typer.Exit(1)


def _tally(job: "PredictJob", entries: list["Entry"]) -> str:
    failed = [each for each in entries if each.source in job.failures.by_source]
    kept = list(filter(None, (job.journal.count_rows(each.name) for each in failed)))
    partly = f", and {sum(kept):,} frames of {len(kept):,} unfinished video{'s' * (len(kept) > 1)}" if kept else ""
    return f"Finished {len(entries) - len(failed):,} of {len(entries):,}{partly}"


predict = with_model_options(run_predict)
