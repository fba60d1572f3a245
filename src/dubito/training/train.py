"""``dubito.train``."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import asdict, fields, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dubito.checkpoints.digests import code_digest, weights_digest
from dubito.core.errors import DubitoError, is_out_of_memory
from dubito.core.files import check_writable
from dubito.core.modules import matching
from dubito.core.processes import joined_processes, own_device
from dubito.models.vae import VAE
from dubito.predictor.observing import ObserverName, encoder_for
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import settings_of
from dubito.predictor.wrap import eager_copy, on_device
from dubito.report.latents import write_vae_pictures
from dubito.tasks import TASKS
from dubito.training.framing import Framing
from dubito.training.heads import heads_of, judged, numbered_as
from dubito.training.items import Items
from dubito.training.loop import Loop, Step
from dubito.training.loss import TrainingLoss
from dubito.training.objectives import objective_named
from dubito.training.progress import Progress, check_folder
from dubito.training.recipe import Recipe, recipe_for
from dubito.training.samples import PlainBatches, Samples
from dubito.training.scan import DataScan, Outlines, Validation, validation

_JUDGED_VALUES = 100_000_000  # of the images that are read to judge an epoch, or to learn novelty
_PLOTTED = 500


def train(
    model: nn.Module,
    data: Items,
    task: str,
    *,
    val: Items | None = None,
    out: str | PathLike[str] | None = None,
    preset: str | None = None,
    calibrate: bool = True,
    observer: ObserverName = False,
    held_out: bool = True,
    trained_on: Tensor | None = None,
    half: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    on_step: Callable[[Step], None] = lambda step: None,
    **options: Any,
) -> Predictor:
    """Train a float32 copy of ``model``, and return it as a predictor, whose ``model`` it is.

    Under ``torchrun`` or ``accelerate launch``, each process takes its part of every batch. The first alone judges,
    saves and calibrates, and only its predictor is the finished one.

    Args:
        data: A split, or any sequence of examples; see ``Item``.
        task: ``"classification"``, ``"segmentation"``, ``"regression"``, ``"detection"``, ``"instances"``, ``"vae"``,
            or ``"multitask"`` for a model that returns a dict as ``MultiTaskFPN`` does. It predicts its first head.
        val: Held-out data. The epoch that does best on it is kept, and calibrated on it. Images that are in ``data``
            too give no coverage and no risk.
        out: A folder for the predictor and the curves. A run that was stopped there goes on exactly where it was.
        preset: A published recipe, ``"segnet"`` or ``"segnet_basic"``.
        calibrate: End with ``fit`` and, given ``val``, ``calibrate``.
        observer: For that ``fit``.
        held_out: False if ``model`` may have been trained on ``val`` before.
        trained_on: That attribute of the predictor whose model this is, so that its training images are known too.
        half: Store the weights as float16.
        overwrite: Replace a finished run, or an unfinished one that differs from this.
        resume: Go on with an unfinished run although the data, the starting weights or the model's code have changed.
        options: The fields of ``Recipe``, and the options of ``wrap``.
    """
    folder = None if out is None else Path(out)
    if folder:
        check_writable(folder, "folder")
    if _is_empty(data, "data") or (val is not None and _is_empty(val, "val")):
        raise DubitoError("There are no examples to train or judge on; check the data.")
    changes = {each.name: options.pop(each.name) for each in fields(Recipe) if each.name in options}
    objective, model = objective_named(task), _copy(model, options.pop("device", None))
    heads = heads_of(model, objective, options)
    first, predictor = next(iter(heads.items()))
    if task in TASKS:  # an option or the model's config may have chosen its multi-label form
        objective = predictor.task.objective()
    recipe = recipe_for(objective, preset, **{"depth": getattr(data, "is_depth", False)} | changes)
    matching(model, recipe.frozen)
    names = tuple(predictor.class_names or ()) or getattr(data, "class_names", None)
    samples = Samples(numbered_as(data, names), predictor.preprocess, recipe, list(heads), objective)
    image = samples.plain_sample(0).image[None].to(predictor.device)
    outlines, most = _outlines(heads, image), max(2, _JUDGED_VALUES // image.numel())
    encoder_for(predictor, observer, image)  # a failed download shows before the training, not after it
    if first in outlines:
        samples.margins = Framing(predictor).margins(image)
        predictor.class_names = names if names and len(names) == outlines[first][1].shape[1] else predictor.class_names
    with ExitStack() as lock:  # the first process keeps the folder locked after the others have ended
        with joined_processes(image.device) as processes:
            if folder:
                lock.enter_context(processes.locking(folder))
                processes.from_first(lambda: check_folder(folder, overwrite))
            seen = DataScan(samples, outlines, processes, "training data")
            earlier = [] if trained_on is None else [trained_on.cpu()]
            predictor.trained_on = torch.cat([torch.from_numpy(seen.images()), *earlier]).sort().values
            checked, inputs = None, _inputs(seen, model)
            if val is not None:
                scan = DataScan(replace(samples, items=numbered_as(val, names)), outlines, processes, "val data")
                checked, inputs = validation(scan, seen, predictor.trained_on, most), inputs | scan.digests("val ")
            labels = (samples.plain_sample(index).targets[first][None] for index in range(len(data)))
            loop = Loop(TrainingLoss(heads, image, recipe, labels, processes), samples)
            settings = _settings(predictor, samples, val is not None, processes.count)
            progress = Progress(loop, folder, settings, inputs, partial(predictor.save, half=half))
            if processes.from_first(lambda: progress.goes_on(overwrite, resume)):
                progress.restore()
            for step in loop.steps():
                if processes.is_first:
                    error = None
                    if checked and step.ends_epoch:
                        metrics, error = judged(heads, checked.batches, seen.batches())
                        step = replace(step, val=metrics)
                    progress.after(step, error)
                    on_step(step)
        if processes.is_first:
            model.load_state_dict(progress.best)
            if calibrate and len(data) > 1:
                _calibrate(predictor, seen.batches().at_most(most), checked, held_out, observer)
            progress.finish(partial(_write_pictures, predictor, seen.batches()))
    return predictor


def _is_empty(data: Any, name: str) -> bool:
    if isinstance(data, (str, Tensor, Mapping)) or not (hasattr(data, "__len__") and hasattr(data, "__getitem__")):
        raise DubitoError(
            f"{name} is a {type(data).__name__}; give a split or a sequence of examples, such as a loader's dataset."
        )
    return not len(data)


def _copy(model: nn.Module, device: str | torch.device | None) -> nn.Module:
    if not isinstance(model, nn.Module) or (weight := next(model.parameters(), None)) is None:
        raise DubitoError(f"Cannot train a {type(model).__name__}; give one torch.nn.Module that has weights.")
    if isinstance(model, torch.jit.ScriptModule):
        raise DubitoError("A TorchScript model cannot be trained; pass the nn.Module it was made from.")
    model = on_device(eager_copy(model).float(), own_device(device, weight.device))
    for parameter in model.parameters():
        if parameter.ndim == 4 and not nn.parameter.is_lazy(parameter):
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)
    return model


def _outlines(heads: Mapping[str, Predictor], image: Tensor) -> Outlines:
    """Run each head once, which also shows early whether the model takes the data."""
    predictions = {head: each.plain()(image) for head, each in heads.items()}
    return {
        head: (each.task, predictions[head].map(lambda values: torch.zeros(()).expand(values.shape)))
        for head, each in heads.items()
        if each.task.has_likelihood and head != "images"
    }


def _inputs(seen: DataScan, model: nn.Module) -> dict[str, Any]:
    """Fingerprints of the data and the model, under the names that a refusal to resume gives them."""
    of_model = {"starting weights": weights_digest(model.state_dict()), "code in the model": code_digest(model)}
    return seen.digests("") | of_model


def _settings(predictor: Predictor, samples: Samples, has_val: bool, processes: int) -> dict[str, Any]:
    shapes = [(name, each.shape) for name, each in predictor.model.state_dict().items()]
    settings = {"model": zlib.crc32(repr(shapes).encode()), **asdict(samples.recipe)}
    settings |= {part: settings_of(predictor)[part] for part in ("task", "preprocess")}
    return settings | {"number of examples": len(samples.items), "val": has_val, "number of processes": processes}


def _calibrate(
    predictor: Predictor, train: PlainBatches, val: Validation | None, held_out: bool, observer: ObserverName
) -> None:
    """Hours of training are not thrown away because there is too little to calibrate on."""
    batches, held_out = val.batches if val else None, held_out and bool(val and val.is_held_out)
    try:
        predictor.fit(train, batches if held_out else None, observer=observer)
        if batches:
            predictor.calibrate(batches, held_out=held_out)
    except DubitoError as error:
        if is_out_of_memory(error):
            raise  # the run's state stays, and a repeat comes straight back here
        predictor.notes = [*predictor.notes, f"It is not calibrated. {error}"]
    if val and not held_out:
        predictor.notes.append("The model may have trained on val or on frames beside it; calibrate on other images.")
    elif val and val.left_out:
        predictor.notes.append(f"{val.left_out} of val are training images or frames beside them, and were left out.")


def _write_pictures(predictor: Predictor, train: PlainBatches, folder: Path) -> None:
    if isinstance(predictor.model, VAE):
        images = torch.cat([batch.images for batch in train.at_most(_PLOTTED)])
        write_vae_pictures(predictor.model, images.to(predictor.device), folder)
