"""What a graph takes, and how that becomes the model's input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.seeds import generator
from dubito.data.images import read_image
from dubito.data.preprocess import Preprocess
from dubito.predictor.predictor import Predictor

_PIXEL_TYPES = ("uint8", "uint16", "int16", "float32")


@dataclass(frozen=True)
class Intake:
    """The graph first brings its input to ``shape``, and the model's part of it starts from there.

    Attributes:
        shape: (B, channels, *working size). Stored pixels are then in 0..1, as from ``Preprocess.scaled``.
        pixel_type: That of (B, H, W, 3) stored pixels, or None for the normalised tensor that the model takes.
        size: That of the images that the graph is made for.
        resizes: Whether it takes other sizes too.
    """

    preprocess: Preprocess
    shape: tuple[int, ...]
    pixel_type: str | None
    size: tuple[int, ...]
    resizes: bool

    def declared(self) -> list[int | str]:
        """The input's shape."""
        size: Sequence[int | str] = ("height", "width") if self.resizes else self.size
        return [self.shape[0], *size, 3] if self.pixel_type else [*self.shape[:2], *size]

    def describe(self) -> str:
        shape, working = ", ".join(map(str, self.declared())), "x".join(map(str, self.shape[2:]))
        text = f"({shape}) {f'RGB of {self.pixel_type}' if self.pixel_type else 'normalised float32'}"
        return f"{text}. Give them at their own size: the graph resizes them to {working}" if self.resizes else text

    def for_model(self, scaled: Tensor) -> Tensor:
        return self.preprocess.normalise(scaled) if self.pixel_type else scaled

    def other_sizes(self) -> list[tuple[int, ...]]:
        """To check the resizing on: one that is larger and wider, and one that is smaller and taller."""
        if not self.resizes:
            return []
        height, width = self.size
        if self.preprocess.keep_aspect:
            return [(2 * height, 2 * width)]
        return [(height * 5 // 4 + 1, width * 3 // 2 + 2), (height * 4 // 5 + 1, width // 2 + 1)]

    def random_input(self, size: Sequence[int], seed: int) -> tuple[Tensor, Tensor]:
        """Noise, in which the least shift shows, and what Python makes of it at ``shape``."""
        rng, count = generator(seed), self.shape[0]
        if self.pixel_type:
            low, high = (0, 255) if self.pixel_type == "uint8" else self.preprocess.pixel_range or ()
            stored = rng.uniform(low, high, (count, *size, 3)).astype(self.pixel_type)
            images = (read_image(each, self.preprocess.pixel_range) for each in stored)
            return torch.from_numpy(stored), torch.cat([self.preprocess.scaled(each) for each in images])
        if tuple(size) == self.size:
            return (given := torch.from_numpy(rng.standard_normal(self.shape, np.float32))), given
        values = rng.random((count, *size, self.shape[1]), np.float32)
        given = self.preprocess.normalise(torch.from_numpy(values).movedim(-1, 1)).contiguous()
        return given, torch.cat([self.preprocess(each) for each in values])


def intake_of(
    predictor: Predictor, size: Sequence[int] | None, batch_size: int, pixel_type: str | None, example: Tensor | None
) -> Intake:
    preprocess, channels, is_given = predictor.preprocess, len(predictor.preprocess.mean), size is not None
    if example is not None:
        if not isinstance(example, Tensor) or (pixel_type and (example.ndim != 4 or example.shape[3] != 3)):
            raise DubitoError("example is no input of the graph; give a tensor, with preprocess=True of (B, H, W, 3).")
        if not pixel_type:
            return Intake(preprocess, tuple(example.shape), None, tuple(example.shape[2:]), False)
        batch_size, size = len(example), example.shape[1:3]
    if size is None:
        size = predictor.tile or (None if preprocess.keep_aspect else preprocess.size)  # else it is only a limit
    if size is None:
        raise DubitoError("The model has no working size of its own; give a size such as 360x480.")
    if not isinstance(size, Sequence) or not all(isinstance(n, int) and n > 0 for n in (batch_size, *size)):
        raise DubitoError(f"size is {size!r} and batch_size {batch_size!r}; give (height, width) and a count above 0.")
    size, can_resize = tuple(size), len(size) == 2 and not predictor.tile
    if not pixel_type:
        return Intake(
            preprocess, (batch_size, channels, *size), None, size, can_resize and not (is_given or preprocess.refusal)
        )
    _check_pixels(preprocess, size, pixel_type)
    if not can_resize:  # shrinking an image to one tile is not what predict does
        preprocess = replace(preprocess, size=None)
    elif preprocess.size is None:
        preprocess = replace(preprocess, size=size, crop=None, keep_aspect=False, refusal=None)
    working = preprocess.scaled(np.zeros((*size, 3), np.uint8)).shape[1:]
    return Intake(preprocess, (batch_size, *working), pixel_type, size, can_resize)


def _check_pixels(preprocess: Preprocess, size: Sequence[int], pixel_type: str) -> None:
    if len(size) != 2:
        raise DubitoError("Only images can be preprocessed in the graph; leave out --preprocess (preprocess=True).")
    if pixel_type not in _PIXEL_TYPES:
        raise DubitoError(f"The pixel type is {pixel_type!r}; use one of {', '.join(_PIXEL_TYPES)}.")
    if pixel_type != "uint8" and not preprocess.pixel_range:
        raise DubitoError(
            f"Pixels of {pixel_type} need their black and white, as in training; give --pixel-range LOW,HIGH "
            "(pixel_range= of wrap or load)."
        )
