"""``dubito.train``."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dubito.checkpoints.folder import MANIFEST
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.modules import copied
from dubito.core.processes import joined_processes, own_device
from dubito.evaluation.evaluate import evaluate
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import settings_of
from dubito.predictor.wrap import on_device, wrap
from dubito.training.loop import Loop, Step
from dubito.training.objective import Objective
from dubito.training.progress import CURVES, PLOTS, Progress, can_resume
from dubito.training.recipe import Recipe, recipe_for
from dubito.training.samples import Items, PlainBatches, Samples
from dubito.training.targets import OBJECT_HEADS

_JUDGED_VALUES = 100_000_000  # of the images that are read to judge an epoch, or to learn novelty


def train(
    model: nn.Module,
    data: Items,
    task: str,
    *,
    val: Items | None = None,
    out: str | PathLike[str] | None = None,
    preset: str | None = None,
    calibrate: bool = True,
    half: bool = False,
    overwrite: bool = False,
    on_step: Callable[[Step], None] = lambda step: None,
    **options: Any,
) -> Predictor:
    """Train a copy of ``model``, and return it as a predictor, whose ``model`` it is.

    Under ``torchrun`` or ``accelerate launch``, each process takes its part of every batch. The first alone judges,
    saves and calibrates, and only its predictor is the finished one.

    Args:
        data: A split, or any sequence of examples; see ``Item``.
        task: ``"classification"``, ``"segmentation"``, ``"regression"``, ``"detection"``, ``"instances"``, ``"vae"``,
            or ``"multitask"`` for a model that returns a dict as ``MultiTaskFPN`` does. It predicts its first head.
        val: Held-out data. The epoch that does best on it is kept, and calibrated on it.
        out: A folder for the predictor and the curves. A run that was stopped there goes on exactly where it was.
        preset: A published recipe, ``"segnet"`` or ``"segnet_basic"``.
        calibrate: End with ``fit`` and, given ``val``, ``calibrate``.
        half: Store the weights as float16.
        overwrite: Start anew in a folder that holds a run.
        options: The fields of ``Recipe``, and the options of ``wrap``.
    """
    folder = None if out is None else Path(out)
    if (
        folder
        and not (overwrite or can_resume(folder))
        and any((folder / each).exists() for each in (MANIFEST, CURVES, PLOTS))
    ):
        raise DubitoError(f"{folder} already holds a predictor or curves; give another folder, or overwrite it.")
    if not len(data) or (val is not None and not len(val)):
        raise DubitoError("There are no examples to train or judge on; check the data.")
    changes = {each.name: options.pop(each.name) for each in fields(Recipe) if each.name in options}
    model = on_device(copied(model), own_device(options.pop("device", None)))
    heads = _heads(_channels_last(model), task, options)
    recipe, predictor = recipe_for(task, preset, **changes), next(iter(heads.values()))
    samples = Samples(data, predictor.preprocess, recipe, heads)
    held_out = None if val is None else Samples(val, predictor.preprocess, recipe, heads)
    first, most = next(iter(heads)), max(2, _JUDGED_VALUES // samples.plain_sample(0)[0].numel())
    labels = (batch.labels() for batch in samples.plain(first, len(data)))
    with joined_processes(predictor.device or torch.device("cpu")) as processes:
        tasks = {head: each.task for head, each in heads.items()}
        loop = Loop(Objective(model, tasks, recipe, labels, processes), samples)
        settings = {"model": _fingerprint(model), "data": _fingerprint_of(samples), "processes": processes.count}
        settings |= asdict(recipe) | {part: settings_of(predictor)[part] for part in ("task", "preprocess")}
        progress = Progress(loop, folder, settings, lambda path: predictor.save(path, half=half))
        if not overwrite:
            progress.resume()
        for step in loop.steps():
            if processes.is_first:
                metrics, error = _judged(heads, held_out, most) if held_out and step.ends_epoch else (None, None)
                progress.after(step := replace(step, val=metrics), error)
                on_step(step)
    if processes.is_first:
        model.load_state_dict(progress.best)
        if calibrate and len(data) > 1:
            _finish(predictor, samples.plain(first, most), held_out.plain(first, most) if held_out else None)
        progress.finish()
    return predictor


def _finish(predictor: Predictor, train: PlainBatches, val: PlainBatches | None) -> None:
    """Hours of training are not thrown away because there is too little to calibrate on."""
    try:
        predictor.fit(train, val)
        if val:
            predictor.calibrate(val)
    except DubitoError as error:
        predictor.notes = [*predictor.notes, f"It is not calibrated. {error}"]


def _channels_last(model: nn.Module) -> nn.Module:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return model


def _heads(model: nn.Module, task: str, options: Mapping[str, Any]) -> dict[str, Predictor]:
    if task in (*OBJECT_HEADS, "vae") and not hasattr(model, "loss"):
        raise DubitoError(
            f"A model for {task} brings its own loss, as GaussianYOLO does; train any other in your own loop."
        )
    if task == "vae":
        return {"images": wrap(model, "regression", **options)}
    if task != "multitask":
        return {OBJECT_HEADS.get(task, ""): wrap(model, task, **options)}
    if "heads" not in getattr(model, "config", {}):
        raise DubitoError("A multi-task model lists the keys of its output in config['heads']; see MultiTaskFPN.")
    of_values = {name: value for name, value in options.items() if name not in ("class_names", "palette")}
    return {
        head: wrap(model, "segmentation", output_key=head, **options)
        if head == "logits"
        else wrap(model, "regression", output_key=head, noise="laplace", **of_values)
        for head in model.config["heads"]  # type: ignore[index]
    }


def _judged(heads: Mapping[str, Predictor], held_out: Samples, most: int) -> tuple[dict[str, float], float]:
    """The headline metrics, and one error. Several heads' errors count by their ratios, whatever their units."""
    metrics, errors = dict[str, float](), []
    for head, predictor in heads.items():
        batches = held_out.plain(head, most)
        if len(heads) > 1 and not any(known(batch.labels()).any() for batch in batches):
            continue
        result = evaluate(predictor.plain(), batches)
        key = next(
            name
            for name in ("map", "rmse", "miou" if predictor.task.name == "segmentation" else "accuracy")
            if name in result
        )
        shown = (key,) if key in ("rmse", "map") else (key, "nll")
        metrics |= {f"{head}_{name}".lstrip("_"): result[name] for name in shown}
        errors.append(result[key] if key == "rmse" else 1 - result[key])
    return metrics, math.prod(errors)


def _fingerprint(model: nn.Module) -> int:
    """Of its design: the weights are in the saved state."""
    return zlib.crc32(repr([model, *(each.shape for each in model.state_dict().values())]).encode())


def _fingerprint_of(samples: Samples) -> list[int]:
    batches = samples.plain(samples.heads[0], 8)
    return [len(samples.items), *(zlib.crc32(batch.labels().contiguous().numpy().tobytes()) for batch in batches)]
