"""The options of one call."""

from dataclasses import dataclass

from dubito.engines.hooks import FeatureCapture


@dataclass(frozen=True)
class Request:
    """The options of ``Predictor.__call__``. A ``capture`` is also given features from the first draw."""

    seed: int = 0
    samples: int | None = None
    variance: bool = False
    draws: bool = False
    capture: FeatureCapture | None = None
