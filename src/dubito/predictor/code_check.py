"""A few of the plain model's outputs for a fixed input. They are saved, to tell later whether its code has changed."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.modules import input_channels, takes_volumes
from dubito.core.protocols import Task
from dubito.core.records import record
from dubito.core.seeds import generator
from dubito.engines.forward import Forward
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.engines.sites import find_sites
from dubito.nn.masks import Masks
from dubito.nn.model_list import ModelList
from dubito.posteriors.dropout import Dropout
from dubito.posteriors.point import PointEstimate
from dubito.predictor.pipeline import Pipeline

_VALUES, _OBJECTS = 256, 16
_NUDGE = 1e-3  # to the input, to see what rounding could do to the outputs
_LEAST_TOLERANCE = 1e-3
# By so much more than a CPU in float32 may a GPU round (it multiplies in TF32), and a model of 16 bits.
_GPU_SLACK, _HALF_SLACK = 10, 30


@record("probe")
@dataclass(frozen=True)
class CodeCheck:
    """Its field names are part of the saved format.

    Attributes:
        values: From the output, that of each model in a list, and then from the features at each hook.
        tolerances: For each, the relative error that rounding in float32 or the model's own randomness may cause.
        slack: The factor on them for the device and type that gave ``values``.
        rates: Those of the model's own dropout, where a calibration depends on them: plain outputs do not show them.
    """

    shape: Sequence[int]
    values: Sequence[Tensor]
    tolerances: Sequence[float]
    slack: float
    rates: Sequence[float] | None = None

    def holds_for(self, model: nn.Module, task: Task, hooks: Sequence[FeatureHook]) -> bool:
        """``task`` and ``hooks`` are as they were saved."""
        try:
            found = _outputs(model, task, hooks, self.shape)
        except DubitoError:
            return False
        slack = max(self.slack, _slack(model))
        return all(
            _error(saved, now) <= slack * tolerance
            for saved, now, tolerance in zip(self.values, found, self.tolerances, strict=True)
        )

    def has_rates_of(self, predictor: Pipeline) -> bool:
        return self.rates is None or list(self.rates) == _rates(predictor, self.shape)


def code_check_of(predictor: Pipeline) -> CodeCheck | None:
    """None where no input that the model takes is known."""
    model, task, hooks = predictor.model, predictor.asked_task, predictor.hooks
    for shape in _shapes(predictor):
        with suppress(DubitoError):
            found, nudged = (_outputs(model, task, hooks, shape, nudge) for nudge in (0, _NUDGE))
            values = [each[:_OBJECTS].clone() if each.ndim == 2 else each for each in found]
            tolerances = [_LEAST_TOLERANCE + 3 * _error(*pair) for pair in zip(values, nudged, strict=True)]
            if all(map(math.isfinite, tolerances)):
                rates = _rates(predictor, shape) if predictor.calibration else None
                return CodeCheck(shape, values, tolerances, _slack(model), rates)
    return None


def give_same_features(first: Pipeline, second: Pipeline, hooks: Sequence[FeatureHook]) -> bool:
    """Whether the first draws of two predictors on one model agree at ``hooks``, as they do ahead of all noise."""
    for shape in _shapes(first):
        with suppress(DubitoError):
            ours, theirs = captures = FeatureCapture(hooks), FeatureCapture(hooks)
            for predictor, capture in zip((first, second), captures, strict=True):
                replace(predictor.variant().forward_for(_input(first.model, shape)), captures=[capture])(0)
            return all(torch.allclose(each, theirs.features[hook], 1e-3, 1e-4) for hook, each in ours.features.items())
    return False


def _shapes(predictor: Pipeline) -> Iterator[list[int]]:
    """The cheapest first."""
    channels = input_channels(predictor.model)
    yield [1, channels, *([32] * 3 if takes_volumes(predictor.model) else [64] * 2)]
    if size := predictor.tile or predictor.preprocess.size:
        yield [1, channels, *size]
    if predictor.last_shape:
        yield [1, *predictor.last_shape[1:]]
    yield from [[1, each.in_features] for each in predictor.model.modules() if isinstance(each, nn.Linear)][:1]
    yield [1, channels, 224, 224]


def _outputs(
    model: nn.Module, task: Task, hooks: Sequence[FeatureHook], shape: Sequence[int], nudge: float = 0
) -> list[Tensor]:
    forward = Forward(model, task, PointEstimate(), _input(model, shape, nudge), seed=int(nudge > 0), samples=1)
    passes = [replace(forward, captures=[capture := FeatureCapture(hooks)])]
    passes += [replace(forward, model=each) for each in list(model)[1:]] if isinstance(model, ModelList) else []
    outputs = [each(0).cpu().float() for each in passes]
    is_table = task.finds_objects and outputs[0].ndim == 3
    features = (capture.features.get(hook, torch.zeros(1)).cpu() for hook in hooks)
    return [*(each[0].T if is_table else _some_of(each) for each in outputs), *map(_some_of, features)]


def _rates(predictor: Pipeline, shape: Sequence[int]) -> list[float] | None:
    model, dropout = predictor.model, predictor.posterior
    if not isinstance(dropout, Dropout) or dropout.where == "head":
        return None
    own = replace(dropout, where="own") if dropout.where == "auto" else dropout
    sites = find_sites(Forward(model, predictor.asked_task, own, _input(model, shape), seed=0, samples=1))
    return [round(site.noise.rate, 6) for site in sites if isinstance(site.noise, Masks)]


def _input(model: nn.Module, shape: Sequence[int], nudge: float = 0) -> Tensor:
    pattern, noise = (4 * torch.from_numpy(generator(key).random(shape, "float32")) - 2 for key in (0, 1))
    return (pattern + nudge * noise).to(*_place(model))


def _some_of(values: Tensor) -> Tensor:
    places = generator(2).choice(values.numel(), min(_VALUES, values.numel()), replace=False)
    return values.flatten()[torch.from_numpy(places)].clone()


def _error(saved: Tensor, found: Tensor) -> float:
    """Relative. Rounding can reorder a detector's rows and drop a few, so most of them need only a near one."""
    saved, found = (torch.atleast_2d(each.nan_to_num(0, 0, 0).double()) for each in (saved, found))
    if saved.shape[1] != found.shape[1]:
        return math.inf
    return float((torch.cdist(saved, found).amin(1) / saved.norm(dim=1).clamp(min=1e-6)).median())


def _place(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    first = next((each for each in model.parameters() if each.is_floating_point()), torch.empty(0))
    return first.device, first.dtype


def _slack(model: nn.Module) -> float:
    device, dtype = _place(model)
    return _HALF_SLACK if dtype.itemsize < 4 else 1 if device.type == "cpu" else _GPU_SLACK
