"""A predictor as settings and tensors, and writing them to a folder."""

import json
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from torch import Tensor

from dubito import adapters
from dubito.checkpoints.digests import code_digest, weights_digest
from dubito.checkpoints.folder import write_folder
from dubito.checkpoints.state import packed
from dubito.core.modules import copied
from dubito.core.records import flattened
from dubito.nn.model_list import ModelList
from dubito.predictor.code_check import code_check_of
from dubito.predictor.pipeline import Pipeline

MODEL = "model."  # before the names of its tensors


def settings_of(predictor: Pipeline) -> dict[str, Any]:
    """Everything but the model and the tensors that decides a predictor's results."""
    task, posterior = predictor.asked_task, predictor.posterior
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
        **flattened(learned_by(predictor))[0],
    }


def learned_by(predictor: Pipeline) -> dict[str, Any]:
    return {
        "signals": predictor.signals,
        "calibration": predictor.calibration,
        "posterior": predictor.posterior.learned,
    }


def _options(part: Any) -> dict[str, Any]:
    return {each.name: getattr(part, each.name) for each in fields(part) if each.name not in ("learned", "teacher")}


def fingerprint_of(predictor: Pipeline) -> dict[str, Any]:
    """JSON values that are equal where two predictors give the same results."""
    weights = weights_digest(predictor.model.state_dict() | flattened(learned_by(predictor))[1])
    return json.loads(json.dumps(settings_of(predictor))) | {"weights": weights, "code": code_digest(predictor.model)}


def save(predictor: Pipeline, folder: Path, half: bool) -> None:
    model, learned = predictor.model, learned_by(predictor)
    weights, other_state = packed(model.state_dict())
    if half:
        rounded = {name: each.half() for name, each in weights.items() if _suits_half(each)}
        weights |= rounded
        # The probe has to be that of the model which will come back.
        predictor = predictor.variant(model=copied(model))
        for name, each in predictor.model.state_dict().items():
            if name in rounded:
                each.copy_(rounded[name])
    records, their_tensors = flattened({"probe": code_check_of(predictor), "trained_on": predictor.trained_on})
    about_model = {
        "architecture": adapters.architecture_of(model),
        "members": len(model) if isinstance(model, ModelList) else None,
        "releases": adapters.releases_of(model),
        "published_names": adapters.published_names(model),
        "other_state": other_state,
    }
    tensors = {MODEL + name: each for name, each in weights.items()} | flattened(learned)[1] | their_tensors
    write_folder(folder, settings_of(predictor) | about_model | records, tensors)


def _suits_half(tensor: Tensor) -> bool:
    return tensor.ndim > 1 and tensor.is_floating_point() and bool(tensor.half().isfinite().all())
