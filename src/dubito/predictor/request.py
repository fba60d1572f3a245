"""The options of one call."""

from dataclasses import dataclass

from dubito.engines.hooks import FeatureCapture


@dataclass(frozen=True)
class Request:
    """The options of ``Predictor.__call__``.

    Attributes:
        capture: It is also given features from the first draw.
        quick_observer: Let the observer run in bfloat16, which is exact enough to learn from.
    """

    seed: int = 0
    samples: int | None = None
    variance: bool = False
    draws: bool = False
    capture: FeatureCapture | None = None
    quick_observer: bool = False
