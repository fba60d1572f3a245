"""``dubito rank``."""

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
    refuse_existing,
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
        list[Path] | None, typer.Option(help="Images that have labels: they and their like are left out.")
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
    from dubito.batch.rank import RankJob, write_frames
    from dubito.data.files import find_inputs
    from dubito.report.table import write_csv

    if out.is_dir():
        raise DubitoError(f"{out} is a folder; give a file such as to-label.csv for --out.")
    candidates, done = find_inputs(inputs, exclude=frames), find_inputs(labelled) if labelled else []
    predictor, failures = options.load(model), Failures(complain)
    with progress_bar("Scoring") as advance:
        chosen = RankJob(predictor, failures, by, every, seed, advance).run(candidates, done, top)
    if chosen or not failures.messages:
        keep_earlier(out, overwrite)
        rows = (
            {"source": str(each.origin.path), "frame": each.frame, "score": each.score, "time": each.time}
            for each in chosen
        )
        write_csv(out, ["source", "frame", "score", "time"], rows)
        print(f"Chose {len(chosen):,}. See {out}")
    if frames:
        for each in chosen:
            refuse_existing(frames / each.file_name, overwrite)
        write_frames(chosen, frames)
    if failures.messages:
        raise typer.Exit(1)
