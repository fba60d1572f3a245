"""``dubito predict``."""

from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.console import complain, progress_bar
from dubito.cli.options import Inputs, Model, ModelOptions, Overwrite, Seed, Smooth, with_model_options
from dubito.core.errors import DubitoError


def run_predict(
    inputs: Inputs,
    options: ModelOptions,
    model: Model = "street",
    out: Annotated[Path, typer.Option(help="The folder for the results. A rerun into it resumes.")] = Path(
        "dubito-out"
    ),
    maps: Annotated[bool, typer.Option(help="Write each image's arrays to STEM.npz.")] = True,
    smooth: Smooth = "flow",
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Make uncertainty maps and a report for images, volumes and videos."""
    if missing := [path for path in inputs if not path.exists()]:
        raise DubitoError(f"{missing[0]} does not exist; check the path.")
    from dubito.batch.failures import Failures
    from dubito.batch.predict import PredictJob, find_entries
    from dubito.batch.results import REPORT, ResultsFolder
    from dubito.core.processes import joined_processes

    results, failures = ResultsFolder(out), Failures(complain)
    with joined_processes() as processes:
        entries = processes.from_first(lambda: find_entries(inputs, results, maps))
        predictor = options.load(model)
        with progress_bar("Predicting") as advance:
            PredictJob(
                predictor=predictor,
                journal=results.journal,
                failures=failures,
                processes=processes,
                seed=seed,
                on_progress=advance,
                results=results,
                model_name=model,
                smooth=smooth,
            ).run(entries, overwrite)
    if not processes.is_first:
        return
    if (out / REPORT).exists():
        print(f"Finished {len(entries) - len(failures.messages):,} of {len(entries):,}. Open {out / REPORT}")
    if failures.messages:
        raise typer.Exit(1)


predict = with_model_options(run_predict)
