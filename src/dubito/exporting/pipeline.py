"""A predictor's own call, as a module from images to named outputs."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.core.prediction import Prediction
from dubito.exporting.engine import ExportEngine
from dubito.predictor.predictor import Predictor

_FIELDS = ("probs", "labels", "mean", "total", "aleatoric", "epistemic", "risk", "novelty", "image_novelty")


def named_outputs(prediction: Prediction) -> dict[str, Tensor]:
    return {name: value for name in _FIELDS if (value := getattr(prediction, name, None)) is not None}


class Pipeline(nn.Module):
    """``predictor`` must have been called on ``example`` before, which settles its padding and its sites.

    Args:
        prepare: From the graph's input to the model's.
    """

    def __init__(self, predictor: Predictor, prepare: Callable[[Tensor], Tensor], seed: int, example: Tensor) -> None:
        super().__init__()
        traced = predictor.variant(engine=ExportEngine())
        self._predict = lambda images: named_outputs(traced(prepare(images), seed=seed))
        self.names = list(self._predict(example))
        with _Rehearsal() as rehearsal:
            self._predict(example)
        self._answers = rehearsal.answers

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _Performance(iter(self._answers)):
            return tuple(self._predict(images).values())


class _Rehearsal(TorchFunctionMode):
    """Notes how the predictor's checks for bad values come out. The model itself has no branches by now."""

    def __init__(self) -> None:
        super().__init__()
        self.answers: list[bool] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is Tensor.__bool__:
            self.answers.append(result)
        return result


class _Performance(TorchFunctionMode):
    """Leaves out what a graph cannot hold: those checks, and the scratch memory that results are written to."""

    def __init__(self, answers: Iterator[bool]) -> None:
        super().__init__()
        self._answers = answers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__bool__:
            return next(self._answers)
        return func(*args, **{name: value for name, value in (kwargs or {}).items() if name != "out"})
