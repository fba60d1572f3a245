"""``dubito train``."""

from pathlib import Path
from typing import Annotated

import typer

from dubito.cli.console import progress_bar
from dubito.cli.options import (
    Data,
    Device,
    IgnoreIndex,
    Overwrite,
    Seed,
    Size,
    best_device,
    parse_size,
    refuse_existing,
)


def train(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder that the predictor is saved to after every epoch.")],
    split: Annotated[
        str | None, typer.Option(help="The split to learn from.  [default: train, if there are splits]")
    ] = None,
    encoder: Annotated[str, typer.Option(help="A timm model.")] = "mobilenetv3_large_100.ra_in1k",
    pretrained: Annotated[bool, typer.Option(help="Start from the encoder's ImageNet weights.")] = True,
    epochs: Annotated[int, typer.Option(min=1)] = 40,
    batch_size: Annotated[int, typer.Option(min=2)] = 8,
    learning_rate: Annotated[float, typer.Option(min=0)] = 4e-3,
    size: Size = None,
    crop: Annotated[str, typer.Option(help="The size of training crops, at most.", metavar="HxW")] = "256x288",
    rendered: Annotated[int, typer.Option(min=0, help="Rendered street frames to add to each epoch.")] = 0,
    half: Annotated[bool, typer.Option("--half", help="Store the weights as float16.")] = False,
    ignore_index: IgnoreIndex = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Train a light segmenter with dropout on images and masks."""
    from dubito.checkpoints.folder import MANIFEST
    from dubito.data.layouts import open_split
    from dubito.training.job import train_segmenter
    from dubito.training.loop import Recipe

    refuse_existing(out / MANIFEST, overwrite)
    examples = open_split(data, split, default="train", task="segmentation", ignore_index=ignore_index)
    recipe = Recipe(epochs, batch_size, parse_size(crop), learning_rate, seed=seed)
    steps = train_segmenter(
        examples,
        out,
        recipe,
        encoder=encoder,
        pretrained=pretrained,
        size=parse_size(size) if size else None,
        rendered=rendered,
        device=best_device(device),
        half=half,
    )
    with progress_bar("Training") as advance:
        for step in steps:
            advance(step.done, step.total)
            if step.ends_epoch:
                print(f"Epoch {step.epoch} of {epochs}: loss {step.loss:.4f}", flush=True)
    print(f"Saved. Try: dubito predict IMAGE --model {out}")
