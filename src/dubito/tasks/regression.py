"""Real values for each image or for each pixel."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
from torch import Tensor

from dubito.calibration.regression import RegressionCalibration
from dubito.core.augmentation import Augmentation
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.links import Identity, Link
from dubito.core.maps import Maps, has_aspect, pooled, sampled_for
from dubito.core.noise_shapes import NOISE_SHAPES
from dubito.core.prediction import Prediction, RegressionPrediction
from dubito.core.protocols import Size, Task
from dubito.core.summary import RegressionSummary
from dubito.nn.losses import bounded, regression_nll
from dubito.tasks.judges.values import ValueJudge
from dubito.tasks.objectives.values import ValueObjective
from dubito.tasks.outputs import FIRST_THAT_FITS, named_tensors, pick_tensor
from dubito.tasks.views.values import ValueView

_NOISE_NAMES, _MEAN_NAMES = re.compile("var|sigma|std|unc|noise|scale"), re.compile("mean|mu|loc|pred|depth")


@dataclass(frozen=True)
class Regression(Task):
    """Results are (B, C) for vectors and (B, C, H, W) for maps; a model's (B,) or (B, H, W) has C = 1.

    Attributes:
        outputs: ``"mean"``, or ``"mean_log_var"`` for a model that also predicts its noise: a pair of
            tensors, or one tensor with the means in the first half of its channels.
        output_key: The key or position of the output, where the model returns several.
        noise: ``"gaussian"``, the default, or ``"laplace"`` for a model that was trained for absolute error.
        noise_variance: For the likelihood in ``fit``, where the model predicts none: one value, or one for each
            output. By default it is the model's mean squared error.
    """

    outputs: str = "mean"
    output_key: str | int | None = None
    noise: str | None = None
    noise_variance: float | Sequence[float] | None = None

    name: ClassVar[str] = "regression"
    label_kind: ClassVar[str] = "regression"
    takes_tiles: ClassVar[bool] = True
    probe_link: ClassVar[Link] = Identity()

    def __post_init__(self) -> None:
        if self.outputs not in ("mean", "mean_log_var"):
            raise DubitoError(f"outputs is {self.outputs!r}; for regression, use 'mean' or 'mean_log_var'.")
        if self.noise_shape not in NOISE_SHAPES:
            raise DubitoError(f"noise is {self.noise!r}; use {' or '.join(map(repr, NOISE_SHAPES))}.")
        if self.noise_variance is not None and not (torch.tensor(self.noise_variance) > 0).all():
            raise DubitoError(f"noise_variance is {self.noise_variance}; give values above 0.")

    @property
    def noise_shape(self) -> str:
        return self.noise or "gaussian"

    def view(self) -> ValueView:
        return ValueView(self)

    def judge(self) -> ValueJudge:
        return ValueJudge(self)

    def objective(self) -> ValueObjective:
        return ValueObjective(self)

    def calibration(self) -> RegressionCalibration:
        return RegressionCalibration(noise_shape=self.noise_shape)

    def select(self, output: object, images: Tensor) -> Tensor:
        if self.outputs == "mean":
            return self._with_channels(output, self.output_key, images)
        parts = named_tensors(output)
        if self.output_key in (None, FIRST_THAT_FITS) and len(parts) == 2:
            names = _mean_then_noise(list(parts))
            return torch.cat([self._with_channels(parts[name], None, images) for name in names], 1)
        values = self._with_channels(output, self.output_key, images)
        if values.shape[1] % 2:
            raise DubitoError(
                f"outputs is 'mean_log_var', but the model returned {values.shape[1]} channels, which do not "
                "split into means and log variances; try outputs='mean'."
            )
        return values

    def _with_channels(self, output: object, key: str | int | None, images: Tensor) -> Tensor:
        values = pick_tensor(output, key, len(images), lambda _: True, "regression needs real values for each image")
        # Its aspect tells a (B, H, W) map from a table such as (B, keypoints, 2).
        is_bare_map = values.ndim == images.ndim - 1 >= 3 and has_aspect(values.shape[1:], images.shape[2:])
        return values.unsqueeze(1) if values.ndim == 1 or is_bare_map else values

    def is_dense(self, selected: Sequence[int], images: Sequence[int]) -> bool:
        return len(selected) == len(images) and len(images) in (4, 5)

    def decode(self, selected: Maps) -> Maps:
        return selected

    def summary(self, decoded: Maps, variance: bool) -> RegressionSummary:
        shape = (decoded.shape[1], self._channels(decoded), *decoded.shape[3:])
        return RegressionSummary(shape, decoded.like(), self.noise_shape)

    def each_draw(self, decoded: Maps) -> Tensor:
        return decoded.whole()[:, :, : self._channels(decoded)]

    def allowed(self, augmentation: Augmentation, channels: int | None) -> Augmentation:
        """A zoom may change what values mean, and a mirror may swap or negate them, unless they are one plain map."""
        is_one_map = channels == (1 if self.outputs == "mean" else 2)
        scale = min(augmentation.scale, 1 / augmentation.scale)
        return Augmentation(augmentation.flip and is_one_map, scale, keeps_size=True)

    def labels(self, batch: Batch) -> Tensor:
        return batch.labels() if batch.depth is None else batch.depth

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """Shaped like the means, with NaN where there is none."""
        given = given.float()
        return given.unsqueeze(1) if given.ndim == len(shape) - 1 else given

    def probe_targets(self, batch: Batch, prediction: Prediction, padded_size: Size, size: Size) -> Tensor:
        is_labelled = batch.targets is not None or batch.depth is not None
        values = self.lined_up(batch, prediction).labels() if is_labelled else prediction.mean  # type: ignore[attr-defined]
        values = sampled_for(values.float() if size else values.float().flatten(1), padded_size, size, math.nan)
        return pooled(values.nan_to_num(0, 0, 0), 2) / pooled(values.isfinite().float(), 2)

    def nll(self, selected: Tensor, targets: Tensor) -> Tensor:
        return regression_nll(NOISE_SHAPES[self.noise_shape], *self._mean_and_log_var(selected), targets)

    def curvature_root(self, selected: Tensor, vectors: Tensor) -> Tensor:
        mean, log_var = self._mean_and_log_var(selected)
        of_mean, of_log_var = NOISE_SHAPES[self.noise_shape].information
        information = torch.cat([of_mean * (-bounded(log_var)).exp(), torch.full_like(mean, of_log_var)], 1)
        return information[:, : selected.shape[1]].sqrt() * vectors

    @property
    def lacks_noise(self) -> bool:
        return self.outputs == "mean" and self.noise_variance is None

    def with_noise_of(self, selected: Tensor, targets: Tensor) -> "Regression":
        if not self.lacks_noise:
            return self
        errors = (selected - targets).square().movedim(1, 0).flatten(1).nanmean(1)
        # A perfect fit would leave no room for any posterior.
        least = 1e-8 * float(selected.square().mean()) + 1e-20
        return replace(self, noise_variance=errors.nan_to_num(1).clamp(min=least).tolist())

    def divergence(self, student: Prediction, teacher: Prediction) -> Tensor:
        assert isinstance(student, RegressionPrediction) and isinstance(teacher, RegressionPrediction)
        gap = (student.mean - teacher.mean).square().mean() / (2 * teacher.total.mean() + 1e-20)
        if self.outputs == "mean" or not teacher.aleatoric.all():
            return gap
        return gap + (student.aleatoric.log() - teacher.aleatoric.log()).square().mean() / 4

    def _mean_and_log_var(self, selected: Tensor) -> tuple[Tensor, Tensor]:
        if self.outputs != "mean":
            mean, log_var = selected.chunk(2, 1)
            return mean, log_var
        variance = selected.new_tensor(self.noise_variance or 1.0)
        return selected, variance.log().view(-1, *[1] * (selected.ndim - 2)).expand_as(selected)

    def _channels(self, decoded: Maps) -> int:
        return decoded.channels if self.outputs == "mean" else decoded.channels // 2


def _mean_then_noise(names: list[object]) -> list[object]:
    """A plain pair is in that order. Named outputs have none."""
    if all(isinstance(name, int) for name in names):
        return names
    marks = {
        name: (bool(_NOISE_NAMES.search(str(name).lower())), not _MEAN_NAMES.search(str(name).lower()))
        for name in names
    }
    if len(set(marks.values())) == 1:
        raise DubitoError(
            f"The model returned {names[0]!r} and {names[1]!r}, which do not say which is the log variance; return "
            "a pair (mean, log_var), or use those names."
        )
    return sorted(names, key=marks.__getitem__)
