"""The command line. Commands import torch only when they run, so that ``--help`` answers at once."""

import gc
import logging
import sys
import warnings
from collections.abc import Callable

import typer

from dubito.cli.console import complain
from dubito.cli.demo import demo
from dubito.cli.evaluate import evaluate
from dubito.cli.export import export
from dubito.cli.fit import fit
from dubito.cli.options import finish_starting
from dubito.cli.predict import predict
from dubito.cli.rank import rank
from dubito.cli.shift import shift
from dubito.cli.train import train
from dubito.core.errors import DubitoError, first_line, is_out_of_memory
from dubito.core.limits import MAX_PIXELS

app = typer.Typer(
    help="Find where a vision model is wrong and what it has never seen.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": demo,
    "predict": predict,
    "evaluate": evaluate,
    "fit": fit,
    "shift": shift,
    "rank": rank,
    "train": train,
    "export": export,
}
for name, command in _COMMANDS.items():
    app.command(name)(command)


@app.callback()
def _before_any_command() -> None:
    from PIL import Image

    Image.MAX_IMAGE_PIXELS = MAX_PIXELS  # Pillow's own limit is below that of some phones' cameras


def _line_for(error: BaseException) -> str | None:
    """None for a fault of dubito's own, which keeps its traceback."""
    cause: BaseException | None = error
    while cause and (isinstance(cause, DubitoError) or not is_out_of_memory(cause)):
        cause = cause.__cause__
    if cause and not (isinstance(error, DubitoError) and "ran out of memory" in str(error)):
        return f"Ran out of memory ({first_line(cause)[:80]}); free some, or use a smaller size, batch or model."
    if isinstance(error, OSError) and not isinstance(error, DubitoError):
        return f"{error}; check the path, its permissions and the free space."
    return str(error) if isinstance(error, DubitoError) else None


def main() -> None:
    for library in ("timm", "huggingface_hub"):
        logging.getLogger(library).setLevel(logging.ERROR)
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    gc.disable()  # see finish_starting
    try:
        app()
    except Exception as error:
        if (line := _line_for(error)) is None:
            raise
        complain(line)
        sys.exit(1)
    finally:
        finish_starting()
        # Libraries that are built on nanobind, such as recent Triton, list at exit what was not collected as leaks.
        if any(each.__module__ == "nanobind" for each in type.__subclasses__(type)):
            gc.unfreeze()
