"""Options that several commands share."""

import gc
import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dubito.cli.sources import model_files
from dubito.core import files
from dubito.core.errors import DubitoError

if TYPE_CHECKING:
    from dubito.predictor.predictor import Predictor

MODEL_NAMES = (
    "street, a saved folder, timm:NAME, hf:REPO, torchvision:NAME, smp:ARCHITECTURE/ENCODER or file.py:function"
)
METHOD_NAMES = (
    "dropout, none, or for dubito fit: auto, laplace, concrete, bbb, ensemble, bootstrap, sgld, swag, hmc, distill"
)

Model = Annotated[str, typer.Option(help=f"One of {MODEL_NAMES}.")]
Inputs = Annotated[list[Path], typer.Argument(help="Images, videos, or folders of them.", metavar="INPUT...")]
Data = Annotated[Path, typer.Option(help="A labelled data set's folder, data.yaml or CSV; its layout is recognised.")]
Seed = Annotated[int, typer.Option(help="Fixes the noise.")]
Smooth = Annotated[str, typer.Option(help="Smoothing over the frames of a video: flow, rta, ta, ema or none.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace earlier results.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:N or mps.  [default: cuda if there is one, else cpu]")
]
Size = Annotated[str | None, typer.Option(help="The size that images are resized to.", metavar="HxW|DxHxW")]
PixelRange = Annotated[
    str | None, typer.Option(help="Black and white in data of over 8 bits, such as 0,4095.", metavar="LOW,HIGH")
]
IgnoreIndex = Annotated[int | None, typer.Option(help="The label of unlabelled pixels, if not the layout's own.")]


@dataclass(frozen=True)
class ModelOptions:
    """Each replaces what the model's own config or saved folder says."""

    weights: Annotated[
        Path | None, typer.Option(help="A checkpoint, FILE:KEY for a set in one, or a saved folder.")
    ] = None
    task: Annotated[
        str | None, typer.Option(help="classification, segmentation, regression, detection or instances.")
    ] = None
    multilabel: Annotated[
        bool | None,
        typer.Option(help="A sigmoid for each class, so several may apply.  [default: by the model's config]"),
    ] = None
    method: Annotated[str | None, typer.Option(help=f"{METHOD_NAMES}.  [default: dropout]")] = None
    samples: Annotated[int | None, typer.Option(help="The number of draws.  [default: 30]")] = None
    where: Annotated[str | None, typer.Option(help="auto, own, head, all, or module names with commas between.")] = None
    rate: Annotated[float | None, typer.Option(help="The dropout rate at every site.")] = None
    size: Size = None
    mean: Annotated[
        str | None,
        typer.Option(
            help="One for each channel, on the 0..1 scale.  [default: ImageNet's; 0 for grey]", metavar="R,G,B"
        ),
    ] = None
    std: Annotated[
        str | None,
        typer.Option(
            help="One for each channel, on the 0..1 scale.  [default: ImageNet's; 1 for grey]", metavar="R,G,B"
        ),
    ] = None
    pixel_range: PixelRange = None
    tile: Annotated[
        str | None, typer.Option(help="Keep each image's size, and cut it into tiles of this one.", metavar="HxW|DxHxW")
    ] = None
    class_names: Annotated[str | None, typer.Option(help="Names with commas between.")] = None
    num_classes: Annotated[int | None, typer.Option(help="For a library model with your own --weights.")] = None
    outputs: Annotated[
        str | None,
        typer.Option(
            help="logits, probs or logits_log_var; mean or mean_log_var.  [default: by the model's last steps]"
        ),
    ] = None
    output_key: Annotated[str | None, typer.Option(help="Which of the model's outputs to use.")] = None
    ignore_index: IgnoreIndex = None
    min_score: Annotated[float | None, typer.Option(help="Weaker detections are dropped.  [default: 0.05]")] = None
    classes: Annotated[
        int | None,
        typer.Option(min=1, help="For a detector that gives labels: one above the highest."),
    ] = None
    label_numbering: Annotated[
        str | None,
        typer.Option(help="usual, natural (timm's order of class folders) or reduced (0 is void, 1 the first class)."),
    ] = None
    precision: Annotated[str | None, typer.Option(help="float32 or bfloat16.  [default: float32]")] = None
    observer: Annotated[
        bool | None,
        typer.Option(
            help="A second opinion from a frozen encoder, which fit adds.  [default: as saved; off for street]"
        ),
    ] = None
    unfitted: Annotated[bool, typer.Option("--unfitted", help="Leave out what a saved folder has fitted.")] = False
    device: Device = None

    def load(self, name: str | list[str], **more: Any) -> "Predictor":
        given = {
            key: _PARSERS[key](value) if key in _PARSERS else value
            for key, value in vars(self).items()
            if value is not None
        }
        from dubito.core.processes import own_device
        from dubito.engines.heap import keep_more_freed_memory
        from dubito.predictor.loading import load

        keep_more_freed_memory()
        given["device"] = own_device(best_device(self.device))
        given["fitted"] = not given.pop("unfitted")
        predictor = load(name, **given | more)
        finish_starting()
        return predictor

    def files_of(self, name: str | Sequence[str]) -> Iterator[Path]:
        """What ``load`` has read."""
        return model_files([name] if isinstance(name, str) else name, self.weights)


def finish_starting() -> None:
    """Searching torch's own objects for garbage, as they are imported and again at exit, would take over a second."""
    gc.freeze()
    gc.enable()


def with_model_options(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's ``options: ModelOptions`` parameter into one option for each of its fields."""

    @wraps(command)
    def run(**values: Any) -> None:
        options = ModelOptions(**{field.name: values.pop(field.name) for field in fields(ModelOptions)})
        command(options=options, **values)

    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]
    parameters = [*own, *inspect.signature(ModelOptions).parameters.values()]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run


def best_device(asked: str | None) -> str:
    import torch

    return asked or ("cuda" if torch.cuda.is_available() else "cpu")


def parse_size(text: str) -> tuple[int, ...]:
    sides = text.lower().split("x")
    if len(sides) > 3 or not all(side.isdecimal() and int(side) for side in sides):
        raise DubitoError(f"{text!r} is not a size; give height x width, such as 360x480.")
    return tuple(map(int, sides * 2 if len(sides) == 1 else sides))


def refuse_existing(path: Path, overwrite: bool) -> None:
    files.check_writable(path, "file")
    if path.exists() and not overwrite:
        raise DubitoError(f"{path} already exists; add --overwrite to replace it, or choose another place.")


def keep_earlier(path: Path, overwrite: bool) -> None:
    """Unless ``overwrite``, a file that is at ``path`` already is kept under a numbered name."""
    if not overwrite and (kept := files.keep_earlier(path)):
        print(f"The earlier {path} is kept as {kept}.")


def parse_numbers(text: str) -> list[float]:
    try:
        return [float(part) for part in text.split(",")]
    except ValueError:
        raise DubitoError(f"{text!r} is not a list of numbers; put commas between them, as in 0.5,0.5,0.5.") from None


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


_PARSERS: dict[str, Callable[[Any], Any]] = {
    "size": parse_size,
    "tile": parse_size,
    "pixel_range": parse_numbers,
    "mean": parse_numbers,
    "std": parse_numbers,
    "class_names": _names,
    "where": lambda text: _names(text) if "," in text else text,
    "output_key": lambda text: int(text) if text.isdecimal() else text,
}
