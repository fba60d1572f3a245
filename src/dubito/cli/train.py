"""``dubito train``."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale, held_back, usual_splits
from dubito.cli.options import (
    Data,
    Device,
    IgnoreIndex,
    PixelRange,
    Seed,
    Size,
    best_device,
    finish_starting,
    parse_numbers,
    parse_size,
)
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, locked, same_file

if TYPE_CHECKING:
    from dubito.data.layouts import Split
    from dubito.training.loop import Step

_TASKS = ("classification", "segmentation", "depth", "regression", "multitask", "detection", "instances", "vae")
_FEWEST_TO_HOLD_BACK = 20


def train(
    data: Data,
    out: Annotated[Path, typer.Option(help="The folder for the predictor, the curves and the state to go on from.")],
    task: Annotated[str | None, typer.Option(help=f"One of {', '.join(_TASKS)}.  [default: by the data]")] = None,
    multilabel: Annotated[
        bool,
        typer.Option("--multilabel", help="A sigmoid for each class, so several may apply.  [default: by the data]"),
    ] = False,
    split: Annotated[str | None, typer.Option(help="The split to learn from.  [default: train]")] = None,
    val_split: Annotated[
        str | None, typer.Option(help="To choose the epoch and calibrate on, or none.  [default: val, else a tenth]")
    ] = None,
    architecture: Annotated[
        str | None,
        typer.Option(help="light_fpn, segnet, segnet_basic or unet; classifier or small_cnn; conv_vae or dense_vae."),
    ] = None,
    encoder: Annotated[
        str | None, typer.Option(help="A timm model, or hf:facebook/dinov2-small.  [default: MobileNetV3]")
    ] = None,
    pretrained: Annotated[bool, typer.Option(help="Start from the encoder's published weights.")] = True,
    start_from: Annotated[str | None, typer.Option(help="street or a saved folder, for the layers that fit.")] = None,
    freeze: Annotated[list[str] | None, typer.Option(help="A module that stays as it is, such as encoder.")] = None,
    width: Annotated[int | None, typer.Option(min=1, help="Channels of the decoder, or of the first stage.")] = None,
    detail: Annotated[int | None, typer.Option(min=0, help="Channels of a stage at half size, such as 32.")] = None,
    dropout: Annotated[
        str | None, typer.Option(help="For SegNet: encoder, decoder, encoder_decoder, centre, central or classifier.")
    ] = None,
    aleatoric: Annotated[bool | None, typer.Option(help="Predict the noise too.  [default: for depth, boxes]")] = None,
    preset: Annotated[str | None, typer.Option(help="A published SGD recipe: segnet or segnet_basic.")] = None,
    epochs: Annotated[int | None, typer.Option(min=1, help="[default: 40]")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=2, help="For each process.  [default: 8; 32 for classes]")
    ] = None,
    learning_rate: Annotated[float | None, typer.Option(help="[default: 0.004]")] = None,
    balance: Annotated[bool | None, typer.Option(help="Median-frequency class weights.")] = None,
    overlap: Annotated[float | None, typer.Option(min=0, help="The weight of the soft IoU loss.  [default: 1]")] = None,
    augment: Annotated[bool | None, typer.Option(help="Random views and light.  [default: on]")] = None,
    flip: Annotated[bool | None, typer.Option(help="Mirror images.  [default: on, but for classification]")] = None,
    size: Size = None,
    crop: Annotated[
        str | None, typer.Option(help="Of training views.  [default: 256x288 for masks]", metavar="HxW")
    ] = None,
    rendered: Annotated[int, typer.Option(min=0, help="Rendered street frames to add to each epoch.")] = 0,
    precision: Annotated[str | None, typer.Option(help="auto, float32 or bfloat16.  [default: auto]")] = None,
    observer: Annotated[bool, typer.Option("--observer", help="Fit an observer for the trained model.")] = False,
    half: Annotated[bool, typer.Option("--half", help="Store the weights as float16.")] = False,
    pixel_range: PixelRange = None,
    depth_scale: DepthScale = None,
    ignore_index: IgnoreIndex = None,
    device: Device = None,
    seed: Seed = 0,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace a finished run, or an unfinished one that differs from this.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on although the data, the starting weights or the code have changed.")
    ] = False,
) -> None:
    """Train a model with dropout on a labelled folder, and calibrate it. Run it again to go on after a stop."""
    from torch import nn

    from dubito.core.processes import is_first_process, own_device
    from dubito.predictor.loading import load
    from dubito.predictor.wrap import on_device
    from dubito.training import plans, unlabelled
    from dubito.training.objectives import objective_named
    from dubito.training.progress import PLOTS
    from dubito.training.recipe import recipe_for
    from dubito.training.train import train as run

    finish_starting()
    working = _image_size(size) if size else None
    black_and_white = parse_numbers(pixel_range) if pixel_range else None
    given: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size, "learning_rate": learning_rate}
    given |= {"balance": balance, "overlap": overlap, "augment": augment, "flip": flip, "frozen": freeze}
    given |= {"crop": crop and _image_size(crop), "precision": precision}
    given = {name: value for name, value in given.items() if value is not None}
    # All that can be refused without the data is refused before that is read.
    recipe_for(objective_named("segmentation"), preset, **given)  # every task checks these options alike
    on_device(nn.Identity(), own_device(best_device(device)))
    if is_first_process():
        _check_place(out, overwrite, start_from)
    objective = objective_named(_task_for(data, task, multilabel, depth_scale))
    source, is_held_back = load(start_from) if start_from else None, False
    if objective.label_kind is None:
        plan = unlabelled.vae_plan(unlabelled.open_unlabelled(data, split, black_and_white, out / PLOTS), working)
    else:
        reading = {"ignore_index": ignore_index, "depth_scale": depth_scale, "pixel_range": black_and_white}
        examples, val, is_held_back = _opened(data, objective.label_kind, split, val_split, reading)
        plan = plans.labelled_plan(objective, examples, val, working, aleatoric, rendered)
    name = plans.chosen_architecture(objective, plan.size, architecture, encoder is not None)
    settings = plan.settings | {"encoder": encoder, "width": width, "detail": detail, "dropout": dropout}
    model = plans.create(name, pretrained and not start_from, seed, **settings)
    objective.initialise(model, plan.data)
    if source:
        plans.start_from(model, source.model)
        # Its training images can be told from others only if it has a record of them, as this run will see them.
        is_known = source.trained_on is not None and plans.sees_alike(source, plan.size, black_and_white)
        given |= {"trained_on": source.trained_on, "held_out": is_known or not is_held_back}
    given |= plan.options | {"pixel_range": black_and_white}
    with progress_bar("Training") as advance:

        def on_step(step: "Step") -> None:
            advance(step.done, step.total)
            if step.ends_epoch:
                figures = "".join(f", val {name} {value:.4f}" for name, value in (step.val or {}).items())
                print(f"Epoch {step.epoch}: loss {step.loss:.4f}{figures}", flush=True)

        predictor = run(
            model,
            plan.data,
            objective.name,
            out=out,
            preset=preset,
            half=half,
            observer=observer,
            overwrite=overwrite,
            resume=resume,
            on_step=on_step,
            size=plan.size,
            seed=seed,
            device=best_device(device),
            **{name: value for name, value in given.items() if value is not None},
        )
    if is_first_process():
        print(predictor.describe(), *predictor.notes, f"Saved. Try: dubito predict IMAGE --model {out}", sep="\n")


def _task_for(data: Path, asked: str | None, multilabel: bool, depth_scale: float | None) -> str:
    from dubito.data.layouts import label_kind_of
    from dubito.tasks import TASKS, task_name

    task = "regression" if asked == "depth" or (depth_scale and not asked) else asked or label_kind_of(data)
    if multilabel and task_name(task, True) not in TASKS:
        raise DubitoError(f"--multilabel is not for {task}; give --task classification or --task segmentation.")
    return task_name(task, True) if multilabel else task


def _check_place(out: Path, overwrite: bool, start_from: str | None) -> None:
    from dubito.training.progress import check_folder

    check_writable(out, "folder")
    if start_from not in (None, "street") and same_file(out, str(start_from)):
        raise DubitoError(f"The run would replace the weights in {out} that it starts from; give another --out.")
    with locked(out):
        check_folder(out, overwrite)


def _image_size(text: str) -> tuple[int, int]:
    height, width, *depth = parse_size(text)
    if depth:
        raise DubitoError(f"{text!r} is the size of a volume; dubito's own architectures take images.")
    return height, width


def _opened(
    data: Path, kind: str, split: str | None, val_split: str | None, options: dict[str, Any]
) -> "tuple[Split, Split | None, bool]":
    """The examples to learn from, those to judge on, and whether the latter were held back from the former."""
    from dubito.core.processes import is_first_process
    from dubito.data.joined import MULTITASK, open_joined
    from dubito.data.layouts import open_split

    opener: Callable[..., Split] = open_joined if kind == MULTITASK else partial(open_split, task=kind)
    opened = partial(opener, data, default="train", **options)
    usual_train, usual_val = usual_splits(data, None if kind == MULTITASK else kind)
    split, val_split = split or usual_train, val_split or usual_val
    whole = opened(split)
    if val_split not in (None, "none", split):
        return whole, opened(val_split), False
    if val_split == "none" or len(whole) < _FEWEST_TO_HOLD_BACK:
        return whole, None, False
    if is_first_process():
        print("With no val split, a tenth is kept back to choose the epoch and to calibrate on.")
    kept, back = held_back(whole, 10)
    return whole.subset(kept), whole.subset(back), True
