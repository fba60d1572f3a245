"""``dubito rank``."""

import sys
from contextlib import ExitStack
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dubito.cli.console import complain, progress_bar
from dubito.cli.options import Inputs, Model, ModelOptions, Overwrite, Seed, keep_earlier, with_model_options
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, identity, refuse_replacing, same_file
from dubito.data.files import files_below

if TYPE_CHECKING:
    from dubito.jobs.rank import Item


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
    labelled = labelled or []
    _check_places(out, frames)
    _check_labelled(labelled)
    from dubito.checkpoints.journal import journals_towards
    from dubito.core.processes import joined_processes
    from dubito.jobs.failures import Failures
    from dubito.jobs.rank import RankJob, write_frames
    from dubito.jobs.results import users_inputs
    from dubito.predictor.saving import fingerprint_of

    candidates, done = users_inputs(inputs, exclude=frames), users_inputs(labelled) if labelled else []
    with joined_processes() as processes, journals_towards(out, processes) as journals, ExitStack() as stack:
        if frames:
            stack.enter_context(processes.locking(frames))
        predictor, failures = options.load(model), Failures(complain)
        refuse_replacing([out], chain((each.path for each in candidates + done), options.files_of(model)))
        journal = journals.open(lambda: [fingerprint_of(predictor), seed, by, every])
        with progress_bar("Scoring") as advance:
            job = RankJob(predictor, journal, failures, processes, advance, seed, every, by=by)
            chosen = job.run(candidates, done, top)
        if not processes.is_first:
            return
        if chosen or not failures.messages:
            _write_choice(chosen, out, overwrite)
            if frames:
                given = (files_below(each) if each.is_dir() else [each] for each in inputs + labelled if overwrite)
                write_frames(
                    chosen, frames, predictor.preprocess.pixel_range, overwrite, set(map(identity, chain(*given)))
                )
            journals.forget()
    if failures.messages:
        raise typer.Exit(1)


def _write_choice(chosen: list["Item"], out: Path, overwrite: bool) -> None:
    from dubito.report.table import write_csv

    keep_earlier(out, overwrite)
    rows = (
        {"source": str(each.origin.path), "frame": each.frame, "score": each.score, "time": each.time}
        for each in chosen
    )
    write_csv(out, ["source", "frame", "score", "time"], rows)
    print(f"Chose {len(chosen):,}. See {out}")


def _check_places(out: Path, frames: Path | None) -> None:
    check_writable(out, "file")
    if frames:
        check_writable(frames, "folder")
        if any(same_file(out, each) for each in (frames, *frames.parents)):
            raise DubitoError(f"{out} cannot be both the table and a folder for the frames; give --out another name.")


def _check_labelled(labelled: list[Path]) -> None:
    for path in filter(Path.is_file, labelled):
        if path.suffix.lower() == ".csv":
            raise DubitoError(f"{path} is a table; give --labelled the images themselves, as --frames writes them.")
        # The option takes one value, so the rest of a pattern such as done/* would be taken for candidates.
        following = (Path(after) for before, after in pairwise(sys.argv) if Path(before) == path)
        if any(each.is_file() and each.parent == path.parent for each in following):
            raise DubitoError(f"--labelled takes one path, and more files follow {path}; give their folder.")
