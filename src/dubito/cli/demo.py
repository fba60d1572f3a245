"""``dubito demo``."""

from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.console import progress_bar
from dubito.cli.options import ModelOptions, Overwrite
from dubito.cli.predict import run_predict

_SEED, _FPS, _FRAMES = 0, 15, 60


def demo(
    inputs: Annotated[list[Path] | None, typer.Argument(help="Your own files.", metavar="[INPUT...]")] = None,
    out: Annotated[Path, typer.Option(help="The folder for the results.")] = Path("dubito-demo"),
    overwrite: Overwrite = False,
) -> None:
    """Run the bundled model on a rendered drive past something it has never seen. Works offline."""
    if not inputs:
        inputs = [out / "input" / "drive.mp4"]
        if not inputs[0].exists():
            _render(inputs[0])
        print("The model has never seen the animal on this road. Watch it light up in the last panel.")
    run_predict(inputs, ModelOptions(), out=out, overwrite=overwrite)


def _render(path: Path) -> None:
    from dubito.core.files import replacing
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
