"""``dubito export``."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.options import Model, ModelOptions, Overwrite, Seed, keep_earlier, parse_size, with_model_options
from dubito.core.files import check_writable, refuse_replacing


@with_model_options
def export(
    options: ModelOptions,
    model: Model = "street",
    out: Annotated[Path, typer.Option(help="The ONNX file.")] = Path("model.onnx"),
    batch_size: Annotated[int, typer.Option(min=1, help="The number of images that the graph takes.")] = 1,
    preprocess: Annotated[
        bool, typer.Option("--preprocess", help="Take (B, H, W, 3) RGB bytes of any size, and do what predict does.")
    ] = False,
    pixel_type: Annotated[
        str | None, typer.Option(help="Take such pixels as uint16, int16 or float32, in the model's pixel range.")
    ] = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Write one ONNX graph that gives the predictions and their uncertainty."""
    check_writable(out, "file")
    size = parse_size(options.size) if options.size else None
    from dubito.exporting.export import checked_graph

    predictor = replace(options, size=None).load(model)  # the graph's size must not drop what was fitted
    refuse_replacing([out], options.files_of(model))
    graph = checked_graph(predictor, size, batch_size, seed, pixel_type or ("uint8" if preprocess else None))
    keep_earlier(out, overwrite)
    graph.write(out)
    print(f"Wrote {out}, which matches PyTorch.")
    print(f"Input: images, {graph.intake.describe()}.", f"Outputs: {', '.join(graph.outputs)}.", sep="\n")
