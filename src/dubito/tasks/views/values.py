"""Drawing and saving real values. Pictures show the first output."""

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor

from dubito.core.prediction import RegressionPrediction
from dubito.report.panels import captioned, heat
from dubito.tasks.views.base import View, at_size


class ValueView(View):
    """Its ``value_range`` is the two ends of the scale of values, and the top of that of standard deviations."""

    unit, answer = "variance", "mean"

    def panels(self, picture: np.ndarray, prediction: RegressionPrediction) -> list[np.ndarray]:
        assert self.value_range
        low, high, most_std = self.value_range
        return [
            captioned(picture, "Input"),
            heat(picture, prediction.mean[0, 0], "Predicted value", high, low=low),
            heat(picture, prediction.total[0, 0].sqrt(), "Standard deviation", most_std, root=True),
        ]

    def truth_panels(self, picture: np.ndarray, prediction: RegressionPrediction, truth: Tensor) -> list[np.ndarray]:
        assert self.value_range
        _, mean, std = self.panels(picture, prediction)
        errors = (prediction.mean[0, 0] - truth[0]).abs().nan_to_num(0)
        return [mean, heat(picture, errors, "Absolute error", self.value_range[2], root=True), std]

    def caption(self, prediction: RegressionPrediction, truth: Tensor | None = None) -> list[str]:
        parts = {"mean": prediction.mean, "std": prediction.total.sqrt()} | ({} if truth is None else {"truth": truth})
        return [f"{name} {', '.join(f'{x:.4g}' for x in each.flatten()[:5].tolist())}" for name, each in parts.items()]

    def arrays(self, prediction: RegressionPrediction, size: Sequence[int]) -> dict[str, Tensor]:
        tensors = prediction.scores() | {"mean": prediction.mean}
        return {name: at_size(values.squeeze(1), prediction, size) for name, values in tensors.items()}

    def fit_value_range(self, predictions: Iterable[RegressionPrediction]) -> list[float] | None:
        """It suits the first prediction, and leaves room for others like it."""
        first = next(iter(predictions), None)
        if first is None or not first.map_size:
            return None
        low, high = np.percentile(first.mean[0, 0].cpu().numpy(), (1, 99)).tolist()
        room = (high - low) / 4 or 1.0
        lowest = max(low - room, 0.0) if low >= 0 else low - room
        return [lowest, high + room, max(room, 2 * float(first.total.median().sqrt()))]
