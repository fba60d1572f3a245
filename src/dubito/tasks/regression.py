"""Real values for each image or for each pixel."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.maps import Maps, has_aspect
from dubito.core.summary import RegressionSummary
from dubito.tasks.outputs import named_tensors, pick_tensor


@dataclass(frozen=True)
class Regression:
    """Results are (B, C) for vectors and (B, C, H, W) for maps; a model's (B,) or (B, H, W) has C = 1.

    Attributes:
        outputs: ``"mean"``, or ``"mean_log_var"`` for a model that also predicts its noise: a pair of
            tensors, or one tensor with the means in the first half of its channels.
        output_key: The key or position of the output, where the model returns several.
    """

    outputs: str = "mean"
    output_key: str | int | None = None

    name: ClassVar[str] = "regression"

    def __post_init__(self) -> None:
        if self.outputs not in ("mean", "mean_log_var"):
            raise DubitoError(f"outputs is {self.outputs!r}; for regression, use 'mean' or 'mean_log_var'.")

    def select(self, output: object, images: Tensor) -> Tensor:
        if self.outputs == "mean":
            return self._with_channels(output, self.output_key, images)
        parts = named_tensors(output)
        if self.output_key is None and len(parts) == 2:
            names = sorted(parts, key=lambda name: "var" in str(name))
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
        return RegressionSummary((decoded.shape[1], self._channels(decoded), *decoded.shape[3:]), decoded.like())

    def each_draw(self, decoded: Maps) -> Tensor:
        return decoded.whole()[:, :, : self._channels(decoded)]

    def targets(self, given: Tensor, shape: Sequence[int]) -> Tensor:
        """Shaped like the means, with NaN where there is none."""
        given = given.float()
        return given.unsqueeze(1) if given.ndim == len(shape) - 1 else given

    def _channels(self, decoded: Maps) -> int:
        return decoded.shape[2] if self.outputs == "mean" else decoded.shape[2] // 2
