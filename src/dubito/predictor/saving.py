"""A predictor to and from a saved folder."""

import hashlib
import json
import warnings
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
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
from dubito.core.settings import still_holds
from dubito.data.preprocess import Preprocess
from dubito.nn.model_list import ModelList
from dubito.predictor.learned import PARTS, flattened, rebuilt
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import wrap

_MODEL = "model."
_DROPPED = (
    "The calibration, risk and novelty were learned at another size, range, mean or std, and are left out. Fit again "
    "with these settings, or use tiles of the model's working size."
)


def settings_of(predictor: Predictor) -> dict[str, Any]:
    """Everything but the tensors that decides a predictor's results."""
    task, posterior = predictor.task, predictor.posterior
    return {
        "task": {"name": task.name, "options": _options(task)},
        "method": {"name": posterior.name, "options": _options(posterior)},
        "samples": predictor.asked_samples if posterior.distinct_draws else predictor.samples,
        "precision": predictor.precision,
        "preprocess": asdict(predictor.preprocess),
        "tile": predictor.tile,
        "class_names": predictor.class_names and list(predictor.class_names),
        "palette": predictor.palette and [list(map(int, colour)) for colour in predictor.palette],
        "label_numbering": predictor.label_numbering,
        **flattened(predictor)[0],
    }


def _options(part: Any) -> dict[str, Any]:
    return {each.name: getattr(part, each.name) for each in fields(part) if each.name not in ("learned", "teacher")}


def tensors_of(predictor: Predictor) -> dict[str, torch.Tensor]:
    return {_MODEL + name: tensor for name, tensor in predictor.model.state_dict().items()} | flattened(predictor)[1]


def fingerprint_of(predictor: Predictor) -> dict[str, Any]:
    """JSON values that are equal where two predictors give the same results."""
    digest = hashlib.sha256()
    for tensor in tensors_of(predictor).values():
        digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return json.loads(json.dumps(settings_of(predictor))) | {"weights": digest.hexdigest()}


def save(predictor: Predictor, folder: Path, half: bool) -> None:
    tensors = tensors_of(predictor)
    if half:
        matrices = [
            name for name, t in tensors.items() if name.startswith(_MODEL) and t.ndim > 1 and t.is_floating_point()
        ]
        tensors |= {name: tensors[name].half() for name in matrices}
    write_folder(folder, settings_of(predictor) | {"architecture": adapters.architecture_of(predictor.model)}, tensors)


def restore(folder: Path, model: nn.Module | Sequence[nn.Module] | None, overrides: dict[str, Any]) -> Predictor:
    """The predictor saved in ``folder``. ``overrides`` are options of ``wrap`` that replace the saved ones."""
    settings, tensors = read_folder(folder)
    try:
        architecture, options = settings["architecture"], _wrap_options(settings, overrides)
        if model is None and architecture is None:
            raise DubitoError(
                f"dubito cannot build the architecture saved in {folder}; pass it with model=, or on the "
                f"command line as --model file.py:function --weights {folder}."
            )
        model = adapters.build(architecture) if model is None else _copy_like(settings, model)
        weights = {name.removeprefix(_MODEL): tensor for name, tensor in tensors.items() if name.startswith(_MODEL)}
        load_weights(model, weights, folder)
        predictor = wrap(model, **options)
        valid = _still_valid(settings, json.loads(json.dumps(settings_of(predictor))))
        for part in valid & set(PARTS):
            setattr(predictor, part, rebuilt(settings[part], tensors))
        if "posterior" in valid and settings.get("posterior"):
            moved = {
                name: tensor.to(predictor.device) for name, tensor in tensors.items() if name.startswith("posterior.")
            }
            predictor.posterior = replace(predictor.posterior, learned=rebuilt(settings["posterior"], moved))  # type: ignore[type-var]
        return predictor
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error


def _copy_like(settings: dict[str, Any], model: nn.Module | Sequence[nn.Module]) -> nn.Module:
    """One model can stand for all the members of an ensemble that was given as a list."""
    if isinstance(model, (list, tuple, nn.ModuleList)):
        return ModelList(map(copied, model))
    assert isinstance(model, nn.Module)
    is_list = settings["method"]["name"] == "ensemble" and settings["method"]["options"].keys() == {"members"}
    return (
        ModelList(copied(model) for _ in range(settings["method"]["options"]["members"])) if is_list else copied(model)
    )


def _still_valid(saved: dict[str, Any], current: dict[str, Any]) -> set[str]:
    """What was learned holds only for the input, output and noise that it was learned with."""

    def same(part: str) -> bool:
        parts = (
            each[part] | {"options": each[part].get("options", {}) | {"ignore_index": None}}
            for each in (saved, current)
        )
        return still_holds(*parts)

    if current["tile"] and current["tile"] == saved["preprocess"]["size"]:  # the model sees inputs of the same size
        current = current | {"preprocess": current["preprocess"] | {"size": current["tile"]}}
    same_noise, same_input = same("task") and same("method"), same("preprocess")
    if not same_input and any(saved.get(part) for part in PARTS):
        warnings.warn(_DROPPED, stacklevel=1)
    # Novelty was learned on the features of the first draw, which another method may not give.
    same_features = same_input and (same_noise or not saved.get("posterior"))
    holds = dict.fromkeys(PARTS, same_noise and same_input) | {"posterior": same_noise, "novelty": same_features}
    return {part for part, value in holds.items() if value}


def _wrap_options(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    options = {name: settings[name] for name in ("samples", "precision", "class_names", "palette")}
    if settings.get("tile"):
        options |= {"tile": settings["tile"], "size": settings["preprocess"]["size"]}
    for part in ("task", "method"):
        if overrides.get(part, settings[part]["name"]) == settings[part]["name"]:
            options |= {part: settings[part]["name"], **settings[part]["options"]}
        elif part == "method":
            del options["samples"]
    hints = Hints(
        settings["task"]["name"], Preprocess(**settings["preprocess"]), label_numbering=settings.get("label_numbering")
    )
    return options | {"hints": hints} | overrides
