"""A model's outputs, each with the predictor that reads and judges it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.data.joined import JoinedSplit, joined
from dubito.data.layouts import Split
from dubito.data.loader import checked_for
from dubito.evaluation.evaluate import evaluate
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import wrap
from dubito.tasks.objectives.base import Objective
from dubito.training.samples import PlainBatches

_COMPARED, _TOO_WIDE_A_GAP = 64, 0.3


def heads_of(model: nn.Module, objective: Objective, options: dict[str, Any]) -> dict[str, Predictor]:
    if objective.uses_models_loss and not hasattr(model, "loss"):
        raise DubitoError(
            f"A model for {objective.name} brings its own loss, as GaussianYOLO does; train any other in your own loop."
        )
    return {head: wrap(model, **arguments) for head, arguments in objective.heads(model, options).items()}


def numbered_as(data: Any, names: tuple[str, ...] | None) -> Any:
    """A split that names its classes in another order, or lacks some, is matched to ``names``."""
    if not names or getattr(data, "class_names", None) in (None, names):
        return data
    if isinstance(data, JoinedSplit):
        return joined({name: numbered_as(part, names) for name, part in data.parts.items()})
    return checked_for(data, len(names), names) if isinstance(data, Split) else data


def judged(heads: Mapping[str, Predictor], val: PlainBatches, train: PlainBatches) -> tuple[dict[str, float], float]:
    """The headline metrics, and one error. Several heads' errors count by their ratios, whatever their units."""
    metrics, errors = dict[str, float](), []
    for head, predictor in heads.items():
        batches = replace(val, head=head)
        if len(heads) > 1 and not any(known(batch.labels()).any() for batch in batches):
            continue
        result, objective = (
            _evaluated(predictor.plain(), batches, replace(train, head=head)),
            predictor.task.objective(),
        )
        metrics |= {f"{head}_{name}".lstrip("_"): result[name] for name in objective.metrics}
        errors.append(objective.error(result))
    return metrics, math.prod(errors)


def _evaluated(plain: Predictor, val: PlainBatches, train: PlainBatches) -> dict[str, Any]:
    """Early in training, classes can be swapped by chance. Val is blamed only once the model fits the training data."""
    try:
        return evaluate(plain, replace(val, defines_classes=False))
    except DubitoError as refusal:
        result, learned = evaluate(plain, val), evaluate(plain, train.at_most(_COMPARED))
        key = "map" if "map" in result else "accuracy"
        if learned[key] > max(0.5, result[key] + _TOO_WIDE_A_GAP):
            raise DubitoError(f"val does not number its classes as the training data does. {refusal}") from refusal
        return result
