"""Distillation: a small head that gives another predictor's mean and epistemic uncertainty in one pass."""

import math
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.maps import Maps
from dubito.core.modules import TRANSPOSED, channel_axis, typical_size
from dubito.core.prediction import Prediction
from dubito.core.protocols import FitContext, Sampling
from dubito.core.records import record
from dubito.posteriors.dropout import Dropout
from dubito.posteriors.parts.heads import applied, check_plain, passes_straight_out, pointwise, rewritten, seen_at
from dubito.posteriors.parts.trainer import Tensors, Trained, Trainer
from dubito.posteriors.parts.weights import Listed, paired_normals

_PARTS = ("hidden_weight", "hidden_bias", "output_weight", "output_bias", "scales")
_DRAWS = 8
_EPISTEMIC_WEIGHT = 0.05
_FLOOR = 1e-3  # of the mean epistemic uncertainty: differences far below it do not matter


@record("student")
@dataclass(frozen=True, eq=False)
class Student:
    """A hidden layer beside the model's ``layer``, which gives a shift and a standard deviation for each output.

    Attributes:
        tensors: Those of ``_PARTS``. The scales are the units of the shifts and of the standard deviations.
        normals: (S, K) fixed draws of that noise, where the model goes on to change the output. Else None.
    """

    layer: str
    tensors: Sequence[Tensor]
    normals: Tensor | None

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        def with_noise(layer: nn.Module, features: Tensor, output: Tensor) -> Tensor:
            hidden_weight, hidden_bias, weight, bias, scales = (
                sampling.inject(Listed(name, [tensor], f"a distilled head's {name.replace('_', ' ')}")).to(output)
                for name, tensor in zip(_PARTS, self.tensors, strict=True)
            )
            hidden, count = applied(layer, features, hidden_weight, hidden_bias).relu_(), len(bias) // 2
            mean = output + pointwise(layer, hidden, weight[:count] * scales[0], bias[:count] * scales[0])
            std = F.softplus(pointwise(layer, hidden, weight[count:], bias[count:])) * scales[1]
            if self.normals is None:
                return torch.cat([mean, std], channel_axis(layer))
            normals = sampling.inject(Listed("normals", self.normals, "fixed draws of a distilled head's noise"))
            return mean + std * normals.to(std).reshape(-1, *[1] * (0 if channel_axis(layer) < 0 else std.ndim - 2))

        return rewritten(model, self.layer, with_noise)


@dataclass(frozen=True, kw_only=True)
class Distilled(Trained):
    """It learns from unlabelled images.

    Attributes:
        teacher: A predictor that takes the same tensors. By default, dropout on this model.
        width: Of the hidden layer.
    """

    teacher: Any = field(default=None, repr=False, compare=False)
    width: int = 48
    steps: int = 500
    learned: Student | None = field(default=None, repr=False)

    name: ClassVar[str] = "distill"
    positive_options: ClassVar = (*Trained.positive_options, "width")
    needs_labels: ClassVar[bool] = False

    @property
    def distinct_draws(self) -> int | None:
        return None if self.learned is None else 1 if self.learned.normals is None else len(self.learned.normals)

    @property
    def basis(self) -> Tensor | None:
        if self.learned is None or self.learned.normals is not None:
            return None
        return torch.eye(len(self.learned.tensors[3]) // 2)

    def check(self, model: nn.Module) -> None:
        super().check(model)
        if self.teacher is not None and not hasattr(self.teacher, "posterior"):
            raise DubitoError(f"teacher is a {type(self.teacher).__name__}; give a predictor, as from dubito.wrap.")

    def fitted(self, fit: FitContext) -> Self:
        if self.learned and self.teacher is None:
            return self  # a saved head has lost its teacher, and the default teacher must not replace what it learned
        start = replace(self, learned=self._untrained(fit))
        assert start.learned
        trainer = Trainer(fit, fit.cached_batches(start, teacher=self.teacher or Dropout()), self, "the student")
        tensors = {
            name: each.clone().requires_grad_() for name, each in zip(_PARTS, start.learned.tensors, strict=True)
        }
        wanted = torch.stack([each.teacher.epistemic.mean() for each in trainer.batches]).mean()
        if not wanted > 0:
            raise DubitoError("The teacher has no epistemic uncertainty to learn; give one whose method is not 'none'.")
        with torch.no_grad():
            few = range(0, len(trainer.batches), math.ceil(len(trainer.batches) / 8))
            for _ in range(4):
                found = torch.stack(
                    [start._predicted(trainer, index, tensors).epistemic.mean() for index in few]
                ).mean()
                tensors["scales"][1] *= (wanted / found.clamp(min=1e-30)).sqrt().clamp(0.03, 30)

        def loss(index: int) -> Tensor:
            student, teacher = start._predicted(trainer, index, tensors), trainer.batches[index].teacher
            ratios = (student.epistemic + _FLOOR * wanted) / (teacher.epistemic + _FLOOR * wanted)
            return fit.task.divergence(student, teacher) + _EPISTEMIC_WEIGHT * ratios.log().square().mean()

        sizes = {"hidden_weight": typical_size(tensors["hidden_weight"]), "hidden_bias": 0.5}
        rates = trainer.rates(sizes | {"output_weight": self.width**-0.5, "output_bias": 0.5}, 0.1)
        trainer.minimise(tensors, rates, lambda picked: torch.stack([loss(index) for index in picked]).mean())
        return replace(self, learned=replace(start.learned, tensors=[each.detach() for each in tensors.values()]))

    def _predicted(self, trainer: Trainer, index: int, tensors: Tensors) -> Prediction:
        assert self.learned
        normals = self.learned.normals
        draws: list[Mapping[str, Tensor]] = [{}] if normals is None else [{"normals": each} for each in normals]
        outputs = torch.stack([trainer.outputs(index, {**tensors, **draw}) for draw in draws])
        decoded = trainer.fit.task.decode(Maps(outputs, basis=self.basis))
        summary = trainer.fit.task.summary(decoded, False)
        summary.add(decoded)
        return summary.result()

    def _untrained(self, fit: FitContext) -> Student:
        """It shifts nothing, and its hidden units have mean 0 and variance 1 on the example batch."""
        name, layer = list(self.layers(fit).items())[-1]
        check_plain(name, layer, self.name)
        if getattr(layer, "groups", 1) > 1:
            raise DubitoError(f"The layer {name!r} is a grouped convolution; choose another with where=.")
        own, axis = layer.get_parameter("weight").detach().float(), int(isinstance(layer, TRANSPOSED))
        weight = torch.randn(self.width, *own.movedim(axis, 0).shape[1:], device=own.device)
        features, output = seen_at(fit, name)
        maps = applied(layer, features, weight.movedim(0, axis)), output
        hidden, outputs = (each.movedim(channel_axis(layer), -1).flatten(0, -2).float() for each in maps)
        unit, count = _spread(hidden), own.shape[axis]
        scale = _spread(outputs) / 10
        tensors = [(weight / unit).movedim(0, axis).contiguous(), -hidden.mean(0) / unit]
        tensors += [own.new_zeros(2 * count, self.width), own.new_zeros(2 * count), own.new_tensor([scale, scale])]
        normals = paired_normals(own.new_empty(count), range(_DRAWS), (0,))
        return Student(name, tensors, None if passes_straight_out(fit, name) else normals / normals.std(0))


def _spread(rows: Tensor) -> float:
    """The typical standard deviation of a column, or their size where the rows are too alike to tell."""
    return max(float(rows.var(0, correction=0).mean().sqrt()), typical_size(rows) / 10)
