"""The distributions that a regression's mean and variance can stand for."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class NoiseShape:
    """A density whose log falls with the ``power`` of the error, in standard deviations, times ``rate``.

    Attributes:
        constant: Of the NLL at unit variance.
        central_mass: Within so many standard deviations of the mean.
        information: The Fisher information of the mean at unit variance, and that of the log variance.
    """

    power: int
    rate: float
    constant: float
    central_mass: Callable[[Tensor], Tensor]
    information: tuple[float, float]

    def nll_at(self, stds: Tensor, log_var: Tensor) -> Tensor:
        """Nats, for errors of so many standard deviations."""
        return self.rate * stds.abs() ** self.power + log_var / 2 + self.constant

    def nll(self, squared_error: Tensor, variance: Tensor) -> Tensor:
        return self.nll_at((squared_error / variance).sqrt(), variance.log())

    def best_variance(self, squared_error: Tensor) -> float:
        """The one of least NLL."""
        return float(self.power * self.rate * (squared_error ** (self.power / 2)).mean()) ** (2 / self.power)


GAUSSIAN = NoiseShape(2, 0.5, math.log(2 * math.pi) / 2, lambda stds: (stds / math.sqrt(2)).erf(), (1.0, 0.5))
LAPLACE = NoiseShape(1, math.sqrt(2), math.log(2) / 2, lambda stds: -(-math.sqrt(2) * stds).expm1(), (2.0, 0.25))
NOISE_SHAPES = {"gaussian": GAUSSIAN, "laplace": LAPLACE}
