"""``dubito export``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.options import Model, ModelOptions, Overwrite, Seed, keep_earlier, parse_size, with_model_options
from dubito.core.errors import DubitoError


@with_model_options
def export(
    options: ModelOptions,
    model: Model = "street",
    out: Annotated[Path, typer.Option(help="The ONNX file.")] = Path("model.onnx"),
    batch_size: Annotated[int, typer.Option(min=1, help="The number of images that the graph takes.")] = 1,
    preprocess: Annotated[
        bool, typer.Option("--preprocess", help="Take (B, H, W, 3) RGB bytes, and normalise them in the graph.")
    ] = False,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX graph that gives the predictions and their uncertainty."""
    if out.is_dir():
        raise DubitoError(f"{out} is a folder; give a file such as model.onnx for --out.")
    from dubito.exporting.export import export as write_graph

    predictor = replace(options, size=None).load(model)  # the graph's size must not drop what was fitted
    keep_earlier(out, overwrite)
    size = parse_size(options.size) if options.size else None
    names = write_graph(
        predictor, out, size=size, batch_size=batch_size, seed=seed, preprocess=preprocess, overwrite=True
    )
    print(f"Wrote {out}, which matches PyTorch. Input: images. Outputs: {', '.join(names)}.")
