"""``dubito demo``."""

from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.console import progress_bar
from dubito.cli.options import Device, ModelOptions, Overwrite
from dubito.cli.predict import run_predict
from dubito.core.files import check_writable, replacing

_SEED, _FPS, _FRAMES = 0, 15, 60


def demo(
    inputs: Annotated[list[Path] | None, typer.Argument(help="Your own files.", metavar="[INPUT...]")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("dubito-demo"),
    device: Device = None,
    observer: Annotated[bool, typer.Option("--observer", help="Add its observer, which is downloaded once.")] = False,
    overwrite: Overwrite = False,
) -> None:
    """Run the bundled model on a rendered drive past something it has never seen. Works offline."""
    check_writable(out, "folder")
    from dubito.core.processes import joined_processes

    drive = out / "input" / "drive.mp4"
    with joined_processes() as processes:
        if not inputs:
            with processes.locking(out):
                processes.from_first(lambda: _render(drive))
        run_predict(inputs or [drive], ModelOptions(device=device, observer=observer), out=out, overwrite=overwrite)


def _render(path: Path) -> None:
    print("The model has never seen the animal on this road. Watch it light up in the last panel.")
    if path.exists():
        return
    from dubito.data.render import render_drive
    from dubito.data.video import VideoWriter

    with (
        progress_bar("Rendering") as advance,
        replacing(path) as partial,
        VideoWriter(partial, _FPS) as writer,
    ):
        for number, frame in enumerate(render_drive(_SEED, frames=_FRAMES, fps=_FPS, unknown_object=True), 1):
            writer.write(frame.image, frame.time)
            advance(number, _FRAMES)
