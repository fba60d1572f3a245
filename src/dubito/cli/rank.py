"""``dubito rank``."""

import sys
from itertools import pairwise
from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.console import complain, progress_bar
from dubito.cli.options import (
    Inputs,
    Model,
    ModelOptions,
    Overwrite,
    Seed,
    keep_earlier,
    with_model_options,
)
from dubito.core.errors import DubitoError


@with_model_options
def rank(
    inputs: Inputs,
    options: ModelOptions,
    model: Model = "street",
    top: Annotated[int, typer.Option(min=1, help="How many to choose.")] = 100,
    out: Annotated[Path, typer.Option(help="The CSV file, the most useful first.")] = Path("to-label.csv"),
    labelled: Annotated[
        list[Path] | None,
        typer.Option(
            help="A folder or a file that has labels: it and its like are left out. May be repeated.", metavar="PATH"
        ),
    ] = None,
    frames: Annotated[Path | None, typer.Option(help="A folder to write the chosen images and frames to.")] = None,
    by: Annotated[
        str | None, typer.Option(help="risk, total, aleatoric, epistemic or novelty.  [default: errors and novelty]")
    ] = None,
    every: Annotated[int, typer.Option(min=1, help="Score every Nth frame of a video.")] = 1,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Choose the images or frames most worth labelling: uncertain, and unlike one another."""
    from dubito.batch.failures import Failures
    from dubito.batch.rank import RankJob, journal_beside, write_frames
    from dubito.batch.results import users_inputs
    from dubito.core.processes import joined_processes
    from dubito.report.table import write_csv

    if out.is_dir():
        raise DubitoError(f"{out} is a folder; give a file such as to-label.csv for --out.")
    if frames and frames.is_file():
        raise DubitoError(f"{frames} is a file; give a folder for --frames.")
    _check_labelled(labelled or [])
    candidates, done = users_inputs(inputs, exclude=frames), users_inputs(labelled) if labelled else []
    predictor, failures = options.load(model), Failures(complain)
    with joined_processes() as processes, progress_bar("Scoring") as advance:
        job = RankJob(
            predictor=predictor,
            journal=journal_beside(out),
            failures=failures,
            processes=processes,
            seed=seed,
            every=every,
            on_progress=advance,
            by=by,
        )
        chosen = job.run(candidates, done, top)
    if not processes.is_first:
        return
    if chosen or not failures.messages:
        keep_earlier(out, overwrite)
        rows = (
            {"source": str(each.origin.path), "frame": each.frame, "score": each.score, "time": each.time}
            for each in chosen
        )
        write_csv(out, ["source", "frame", "score", "time"], rows)
        print(f"Chose {len(chosen):,}. See {out}")
    if frames:
        write_frames(chosen, frames, overwrite)
    job.forget()
    if failures.messages:
        raise typer.Exit(1)


def _check_labelled(labelled: list[Path]) -> None:
    for path in filter(Path.is_file, labelled):
        if path.suffix.lower() == ".csv":
            raise DubitoError(f"{path} is a table; give --labelled the images themselves, as --frames writes them.")
        # The option takes one value, so the rest of a pattern such as done/* would be taken for candidates.
        following = (Path(after) for before, after in pairwise(sys.argv) if Path(before) == path)
        if any(each.is_file() and each.parent == path.parent for each in following):
            raise DubitoError(f"--labelled takes one path, and more files follow {path}; give their folder.")
