"""All that a comparison has gathered so far, in a form that is merged and kept on disk."""

import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.reservoir import Reservoir
from dubito.evaluation.scorecard import Scorecard
from dubito.metrics.tally import Mergeable
from dubito.report.page import embedded
from dubito.tasks.judges.pixels import PixelSample
from dubito.tasks.label_check import LabelCheck
from dubito.video.flicker import Flicker

_SAMPLE_VALUES, _SHOWN = 6_000_000, 6


@dataclass
class Gallery(Mergeable):
    """The few worst images: the error, the name and the picture of each. Only those that make the list are drawn."""

    _images: list[tuple[float, str, str]] = field(default_factory=list)

    def offer(self, error: float, name: str, draw: Callable[[], np.ndarray | None]) -> None:
        self._images = self.worst_first()
        if error > 0 and (len(self._images) < _SHOWN or (error, name) > self._images[-1]):
            self._images.append((float(error), name, "" if (picture := draw()) is None else embedded(picture)))

    def worst_first(self) -> list[tuple[float, str, str]]:
        return sorted(self._images, reverse=True)[:_SHOWN]


@dataclass
class EvalState(Mergeable):
    """Our metrics and the plain model's, with the images that the report shows.

    Attributes:
        sample: A few batches, on which the number of draws is varied.
        starts: The number of the first example in each run of them that has been added.
        seen_before: How many of the images were given to ``fit``, and how many to ``calibrate``.
        pixels: For the plain model's temperature, and to tell gains from chance.
    """

    ours: Scorecard = field(default_factory=Scorecard)
    plain: Scorecard = field(default_factory=lambda: Scorecard(is_plain=True))
    worst: Gallery = field(default_factory=Gallery)
    confidently_wrong: Gallery = field(default_factory=Gallery)
    sample: Reservoir = field(default_factory=lambda: Reservoir(_SAMPLE_VALUES))
    starts: list[int] = field(default_factory=list)
    seen_before: np.ndarray = field(default_factory=lambda: np.zeros(2))
    pixels: PixelSample = field(default_factory=PixelSample)


def packed(state: object) -> Tensor:
    torch.save(state, file := io.BytesIO())
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8)


def unpacked(content: Tensor) -> EvalState:
    """It builds only tensors, arrays and the classes that hold metrics, so that a file cannot run code."""
    of_numpy = [np.ndarray, np.dtype, np.dtypes.Float64DType, np.empty(0).__reduce__()[0]]
    allowed: list = [Batch, Flicker, LabelCheck, Reservoir, *_subclasses(Mergeable), *of_numpy]
    with torch.serialization.safe_globals(allowed):
        return torch.load(io.BytesIO(content.numpy().data), "cpu", weights_only=True)


def _subclasses(base: type[Mergeable]) -> Iterator[type]:
    for each in base.__subclasses__():
        yield each
        yield from _subclasses(each)
