"""A predictor to and from a saved folder."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dubito import adapters
from dubito.adapters.base import Hints
from dubito.checkpoints.folder import damaged, read_folder, write_folder
from dubito.checkpoints.weights import load_weights
from dubito.core.errors import DubitoError
from dubito.core.modules import copied
from dubito.data.preprocess import Preprocess
from dubito.predictor.learned import PARTS, flattened, rebuilt
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import wrap

_MODEL = "model."


def settings_of(predictor: Predictor) -> dict[str, Any]:
    """Everything but the tensors that decides a predictor's results."""
    task: Any = predictor.task
    posterior: Any = predictor.posterior
    return {
        "task": {"name": task.name, "options": asdict(task)},
        "method": {"name": posterior.name, "options": asdict(posterior)},
        "samples": predictor.samples,
        "precision": predictor.precision,
        "preprocess": asdict(predictor.preprocess),
        "class_names": predictor.class_names and list(predictor.class_names),
        "palette": predictor.palette and [list(map(int, colour)) for colour in predictor.palette],
        **flattened(predictor)[0],
    }


def tensors_of(predictor: Predictor) -> dict[str, torch.Tensor]:
    return {_MODEL + name: tensor for name, tensor in predictor.model.state_dict().items()} | flattened(predictor)[1]


def save(predictor: Predictor, folder: Path, half: bool) -> None:
    tensors = tensors_of(predictor)
    if half:
        matrices = [
            name for name, t in tensors.items() if name.startswith(_MODEL) and t.ndim > 1 and t.is_floating_point()
        ]
        tensors |= {name: tensors[name].half() for name in matrices}
    write_folder(folder, settings_of(predictor) | {"architecture": adapters.architecture_of(predictor.model)}, tensors)


def restore(folder: Path, model: nn.Module | None, overrides: dict[str, Any]) -> Predictor:
    """The predictor saved in ``folder``. ``overrides`` are options of ``wrap`` that replace the saved ones."""
    settings, tensors = read_folder(folder)
    try:
        architecture, options = settings["architecture"], _wrap_options(settings, overrides)
        if model is None and architecture is None:
            raise DubitoError(
                f"dubito cannot build the architecture saved in {folder}; pass it with model=, or on the "
                f"command line as --model file.py:function --weights {folder}."
            )
        model = adapters.build(architecture) if model is None else copied(model)
        weights = {name.removeprefix(_MODEL): tensor for name, tensor in tensors.items() if name.startswith(_MODEL)}
        load_weights(model, weights, folder)
        predictor = wrap(model, **options)
        for part in _still_valid(settings, json.loads(json.dumps(settings_of(predictor)))):
            setattr(predictor, part, rebuilt(settings[part], tensors))
        return predictor
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error


def _still_valid(saved: dict[str, Any], current: dict[str, Any]) -> tuple[str, ...]:
    """What was learned holds only for the input, output and noise that it was learned with."""

    def same(part: str) -> bool:
        return _without_ignore_index(saved[part]) == _without_ignore_index(current[part])

    if not same("preprocess"):
        return ()
    return PARTS if same("task") and same("method") else ("novelty",)


def _without_ignore_index(part: dict[str, Any]) -> dict[str, Any]:
    return part | {"options": part.get("options", {}) | {"ignore_index": None}}


def _wrap_options(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    options = {name: settings[name] for name in ("samples", "precision", "class_names", "palette")}
    for part in ("task", "method"):
        if overrides.get(part, settings[part]["name"]) == settings[part]["name"]:
            options |= {part: settings[part]["name"], **settings[part]["options"]}
        elif part == "method":
            del options["samples"]
    return (
        options
        | {"hints": Hints(preprocess=Preprocess(**settings["preprocess"]), task=settings["task"]["name"])}
        | overrides
    )
