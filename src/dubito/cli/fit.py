"""``dubito fit``."""

import json
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from dubito.cli.console import progress_bar
from dubito.cli.labelled import DepthScale
from dubito.cli.options import MODEL_NAMES, ModelOptions, Overwrite, Seed, refuse_existing, with_model_options
from dubito.core.errors import DubitoError

if TYPE_CHECKING:
    from dubito.cli.fit_data import FitData
    from dubito.data.files import Input
    from dubito.data.layouts import Split
    from dubito.predictor.predictor import Predictor


@with_model_options
def fit(
    out: Annotated[Path, typer.Option(help="The folder to save the predictor to.")],
    options: ModelOptions,
    model: Annotated[
        list[str] | None, typer.Option(help=f"One of {MODEL_NAMES}. Repeat it for their ensemble.  [default: street]")
    ] = None,
    teacher: Annotated[str | None, typer.Option(help="For distill: a saved folder.  [default: the model]")] = None,
    option: Annotated[
        list[str] | None, typer.Option(help="Any other option of the method, such as members=8.", metavar="NAME=VALUE")
    ] = None,
    data: Annotated[Path | None, typer.Option(help="A labelled data set; its layout is recognised.")] = None,
    split: Annotated[str | None, typer.Option(help="The split that the model learned from.  [default: train]")] = None,
    val_split: Annotated[str | None, typer.Option(help="A split that it did not learn from.  [default: val]")] = None,
    held_out: Annotated[
        bool, typer.Option("--held-out", help="The model never trained on --data, or on --val-split if that is given.")
    ] = False,
    images: Annotated[
        list[Path] | None, typer.Option(help="Unlabelled training images or videos, in place of --split.")
    ] = None,
    encoder: Annotated[
        str | None,
        typer.Option(help="The observer's: a repository, timm:NAME or a folder.  [default: facebook/dinov2-small]"),
    ] = None,
    save_encoder: Annotated[
        bool, typer.Option("--save-encoder", help="Store the observer's encoder too, for machines with no network.")
    ] = False,
    unlabelled: Annotated[
        list[Path] | None, typer.Option(help="Further images of any kind, on which the observer teaches its head.")
    ] = None,
    coverage: Annotated[float | None, typer.Option(help="Of conformal sets and intervals.  [default: 0.9]")] = None,
    false_alarm_rate: Annotated[float, typer.Option(help="The share of familiar images that may be flagged.")] = 0.05,
    depth_scale: DepthScale = None,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Learn the posterior and novelty from training images, calibrate on held-out ones, and save the predictor."""
    if data is None and not images:
        raise DubitoError("There is nothing to learn from; give --data, or --images for novelty and distill.")
    if data is None and (split or val_split or held_out or coverage is not None):
        raise DubitoError("--split, --val-split, --held-out and --coverage are about labelled data; give --data.")
    if (encoder and options.observer is False) or ((save_encoder or unlabelled) and not (encoder or options.observer)):
        raise DubitoError("--encoder, --save-encoder and --unlabelled are about the observer; give --observer.")

    from dubito.calibration.conformal import check_coverage
    from dubito.checkpoints.folder import MANIFEST
    from dubito.cli.fit_data import FitData, choose_data
    from dubito.core.files import check_writable, locked
    from dubito.jobs.results import users_inputs
    from dubito.signals.novelty import check_false_alarm_rate

    check_coverage(coverage)
    check_false_alarm_rate(false_alarm_rate)
    more = dict(map(_option, option or ()))
    if data and not images:  # everything is learned anew, so nothing that was saved need still hold
        more["fitted"] = False
    check_writable(out, "folder")
    with locked(out):
        refuse_existing(out / MANIFEST, overwrite)
        training, further = (users_inputs(paths) if paths else [] for paths in (images, unlabelled))
        predictor = _student(replace(options, observer=None), model or ["street"], teacher, more)
        chosen, observer = FitData(training), encoder or options.observer
        if data:
            if not observer:
                print("Fitting without an observer. --observer adds one, which finds more errors at a higher cost.")
            predictor = predictor.unfitted()
            chosen = choose_data(predictor, data, split, val_split, held_out, training, depth_scale)
            chosen.check(coverage)
        others = _Prepared(predictor, further, lambda done, total: None) if further else None
        _learn(
            predictor,
            chosen,
            coverage,
            false_alarm_rate=false_alarm_rate,
            seed=seed,
            observer=observer,
            unlabelled=others,
        )
        predictor.save(out, encoder=save_encoder)
    print(predictor.describe(), *predictor.notes, f"Saved to {out}", sep="\n")


def _learn(predictor: "Predictor", data: "FitData", coverage: float | None, **options: Any) -> None:
    import torch

    from dubito.data.loader import SplitLoader

    train, val, prepare = data.train, data.val, predictor.prepare
    if val and val.kind.is_per_image:
        predictor.class_names = predictor.class_names or val.class_names
    if data.doubt:
        print(data.warning())
    with progress_bar("Fitting") as advance:
        predictor.fit(
            SplitLoader(_mixed(train), prepare, advance) if train else _Prepared(predictor, data.unlabelled, advance),
            SplitLoader(val, prepare, advance) if val and not data.doubt else None,
            novelty=not isinstance(predictor.model, torch.jit.ScriptModule),  # its features cannot be read
            **options,
            on_progress=lambda title, done, total: advance(done, total, title),
        )
    if val:
        with progress_bar("Calibrating") as advance:
            predictor.calibrate(SplitLoader(val, prepare, advance), coverage=coverage, held_out=not data.doubt)
        learned = predictor.calibration
        if learned and not learned.coverage and not getattr(learned, "on_training_images", False):
            print("There are no conformal sets: they need at least 9 independent images or clips.")


def _student(options: ModelOptions, names: list[str], teacher: str | None, more: dict[str, Any]) -> "Predictor":
    name = names[0] if len(names) == 1 else names
    if options.method != "distill":
        if teacher:
            raise DubitoError("--teacher is for distilling; add --method distill.")
        loaded = options.load(name, **more)
        # A saved student has lost its teacher, so it cannot be learned anew.
        is_lost = loaded.posterior.name == "distill" and not loaded.is_ready and "fitted" in more
        return options.load(name, **more | {"fitted": True}) if is_lost else loaded
    own = replace(options, method=None, where=None)
    loaded_teacher = ModelOptions(device=options.device).load(teacher) if teacher else own.load(name)
    student = replace(options, samples=None, rate=None).load(names[0], teacher=loaded_teacher, **more)
    if student.preprocess.describe() != loaded_teacher.preprocess.describe():
        raise DubitoError(
            f"The teacher takes {loaded_teacher.preprocess.describe()}, and the model {student.preprocess.describe()}; "
            "make them agree with --size, --mean and --std."
        )
    return student


def _option(text: str) -> tuple[str, Any]:
    name, has_value, value = text.partition("=")
    if not has_value:
        raise DubitoError(f"{text!r} has no value; give NAME=VALUE, such as members=8.")
    for form in (value, f"[{value}]"):
        with suppress(ValueError):
            return name, json.loads(form.lower())
    return name, value.split(",") if "," in value or name == "methods" else value


def _mixed(split: "Split") -> "Split":
    """Class folders are read one class after another, which is no order to train in."""
    if not split.kind.is_per_image:
        return split
    return split.subset(random.Random(0).sample(range(len(split)), len(split)))


@dataclass(frozen=True)
class _Prepared:
    """The frames of ``inputs``, any number of times."""

    predictor: "Predictor"
    inputs: Sequence["Input"]
    advance: Callable[[float, float], None]

    def __iter__(self) -> Iterator[object]:
        from dubito.core.batches import Batch
        from dubito.data.frames import timed_frames
        from dubito.predictor.inputs import read_for, tensors_for

        for number, each in enumerate(self.inputs, 1):
            frames = (
                timed_frames(each.path, self.predictor.preprocess.pixel_range) if each.is_video else [(each.path, None)]
            )
            for source, _ in frames:
                tensors = list(tensors_for(self.predictor, read_for(self.predictor, source)))
                clips = [str(each.path)] if each.is_video or len(tensors) > 1 else None  # or the slices of a volume
                yield from (Batch(images, clips=clips) for images in tensors)
            self.advance(number, len(self.inputs))
