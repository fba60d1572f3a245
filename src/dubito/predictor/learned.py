"""What ``fit`` and ``calibrate`` learned."""

from typing import Any

from dubito.predictor.predictor import Predictor

PARTS = ("novelty", "second_opinion", "calibration")
LEARNED = (*PARTS, "posterior")


def learned_by(predictor: Predictor) -> dict[str, Any]:
    return {part: getattr(predictor, part) for part in PARTS} | {"posterior": predictor.posterior.learned}
