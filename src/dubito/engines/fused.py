"""Handing large stacks of logits on a CPU to the compiled loop, in blocks over all cores."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from dubito.core.maps import Maps, Resize, resize_matrix

# Loading the loop takes a process most of a second, which small maps or few draws would never win back.
_LEAST_VALUES, _LEAST_DRAWS = 300_000, 5
_BLOCK_VALUES, _BLOCK_WIDTH = 90_000, 256
_IS_ON = ContextVar("is_on", default=True)


@contextmanager
def switched(on: bool) -> Iterator[None]:
    """Allows or forbids the compiled loop in this thread. A job of a few images is faster without loading it."""
    token = _IS_ON.set(on)
    try:
        yield
    finally:
        _IS_ON.reset(token)


def suits(draws: Maps) -> bool:
    values = draws.values
    return (
        _IS_ON.get()
        and values.is_cpu
        and draws.dtype == torch.float32
        and values.ndim == 5
        and bool(draws.resizes)
        and len(values) >= _LEAST_DRAWS
        and math.prod(draws.shape[2:]) >= _LEAST_VALUES
        and all(_neighbours_of(draws))
    )


def add_fused(draws: Maps, probs: Tensor, entropy: Tensor) -> None:
    """Add the probabilities and entropies of (S, B, C, H, W) logits to (B, C, H, W) and (B, 1, H, W) sums."""
    from dubito.engines.softmax_kernel import MOST_DRAWS, add_softmaxes

    _, batch, classes, height, width = draws.shape
    (rows, down), (columns, across) = filter(None, _neighbours_of(draws))
    logits, all_probs, all_entropy = draws.values.float().movedim(2, -1).numpy(), probs.numpy(), entropy.numpy()
    block_width = math.ceil(width / math.ceil(width / _BLOCK_WIDTH) / 8) * 8
    block_height = min(max(_BLOCK_VALUES // (classes * block_width), 8), 32)

    def add_block(corner: tuple[int, int, int]) -> None:
        image, ys, xs = corner[0], slice(corner[1], corner[1] + block_height), slice(corner[2], corner[2] + block_width)
        shape = len(rows[ys]), classes, len(columns[xs])
        for start in range(0, len(logits), MOST_DRAWS):
            sums = np.zeros(shape, np.float32), np.zeros(shape[::2], np.float32)
            some = logits[start : start + MOST_DRAWS, image]
            add_softmaxes(some, rows[ys], down[:, ys].copy(), columns[xs], across[:, xs].copy(), *sums)
            all_probs[image, :, ys, xs] += sums[0].swapaxes(0, 1)
            all_entropy[image, 0, ys, xs] += sums[1]

    corners = product(range(batch), range(0, height, block_height), range(0, width, block_width))
    with ThreadPoolExecutor(cores := torch.get_num_threads()) as pool:
        list((pool.map if cores > 1 else map)(add_block, corners))


def _neighbours_of(draws: Maps) -> list[tuple[np.ndarray, np.ndarray] | None]:
    return [_neighbours(draws.resizes, axis, length) for axis, length in enumerate(draws.values.shape[3:])]


@lru_cache(maxsize=32)
def _neighbours(resizes: tuple[Resize, ...], axis: int, length: int) -> tuple[np.ndarray, np.ndarray] | None:
    """For each new place, the first of two old ones and their (2, N) weights; None if it reads any more."""
    if length < 2:
        return None
    matrix = resize_matrix(resizes, axis, length)
    firsts = (matrix != 0).byte().argmax(1).clamp(max=length - 2)
    weights = matrix.gather(1, firsts[:, None] + torch.arange(2)).T
    return (firsts.int().numpy(), weights.numpy()) if weights.count_nonzero() == matrix.count_nonzero() else None
