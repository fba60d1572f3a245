"""A model's outputs, each with the predictor that reads and judges it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.data.joined import JoinedSplit
from dubito.data.layouts import Split
from dubito.data.loader import checked_for
from dubito.evaluation.evaluate import evaluate
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import wrap
from dubito.training.items import Items
from dubito.training.samples import PlainBatches
from dubito.training.targets import OBJECT_HEADS

_COMPARED, _TOO_WIDE_A_GAP = 64, 0.3


def heads_of(model: nn.Module, task: str, options: Mapping[str, Any]) -> dict[str, Predictor]:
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


def names_in(data: Items | None) -> tuple[str, ...] | None:
    return getattr(data.first if isinstance(data, JoinedSplit) else data, "class_names", None)


def numbered_as(data: Any, names: tuple[str, ...] | None) -> Any:
    """A split that names its classes in another order, or lacks some, is matched to ``names``."""
    if not names or names_in(data) in (None, names):
        return data
    if isinstance(data, JoinedSplit):
        return JoinedSplit({name: numbered_as(part, names) for name, part in data.parts.items()})
    return checked_for(data, len(names), names) if isinstance(data, Split) else data


def judged(heads: Mapping[str, Predictor], val: PlainBatches, train: PlainBatches) -> tuple[dict[str, float], float]:
    """The headline metrics, and one error. Several heads' errors count by their ratios, whatever their units."""
    metrics, errors = dict[str, float](), []
    for head, predictor in heads.items():
        batches = replace(val, head=head)
        if len(heads) > 1 and not any(known(batch.labels()).any() for batch in batches):
            continue
        result = _evaluated(predictor.plain(), batches, replace(train, head=head))
        key = next(
            name
            for name in ("map", "rmse", "miou" if predictor.task.name == "segmentation" else "accuracy")
            if name in result
        )
        shown = (key,) if key in ("rmse", "map") else (key, "nll")
        metrics |= {f"{head}_{name}".lstrip("_"): result[name] for name in shown}
        errors.append(result[key] if key == "rmse" else 1 - result[key])
    return metrics, math.prod(errors)


def _evaluated(plain: Predictor, val: PlainBatches, train: PlainBatches) -> dict[str, Any]:
    """A young model can have its classes swapped by chance. Val is at fault only if it has learned the rest."""
    try:
        return evaluate(plain, replace(val, defines_classes=False))
    except DubitoError as refusal:
        result, learned = evaluate(plain, val), evaluate(plain, train.at_most(_COMPARED))
        key = "map" if "map" in result else "accuracy"
        if learned[key] > max(0.5, result[key] + _TOO_WIDE_A_GAP):
            raise DubitoError(f"val does not number its classes as the training data does. {refusal}") from refusal
        return result
