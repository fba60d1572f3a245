"""How one frame maps onto the frame before."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.maps import resized
from dubito.core.opencv import cv2

Flow = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""From the previous and the current (H, W, 3) uint8 RGB frame, the (h, w, 2) offsets (dx, dy) in its own pixels
that lead from each point of the current frame to where it was. It may be of any size."""

_MOST_PIXELS, _SMALLEST_FOR_DIS = 160_000, 32
_CUT_WIDTH, _CUT_DIFFERENCE = 80, 40
# Midway between the mismatch of driving and that of cuts between CamVid drives, with a flow and without.
_CUT_MISMATCH, _CUT_MISMATCH_UNALIGNED = 0.35, 0.55


def motion_frame(picture: np.ndarray) -> np.ndarray:
    """An (H, W, 3) uint8 picture, halved until its flow is cheap."""
    while picture.shape[0] * picture.shape[1] > _MOST_PIXELS:
        picture = cv2.resize(picture, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return picture


class DisFlow:
    """OpenCV's dense inverse search. It holds buffers, so each stream has its own."""

    def __init__(self) -> None:
        self._dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_ULTRAFAST)
        self._dis.setFinestScale(1)

    def __call__(self, previous: np.ndarray, current: np.ndarray) -> np.ndarray:
        size = [max(length, _SMALLEST_FOR_DIS) for length in current.shape[1::-1]]
        before, now = (cv2.resize(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), size) for frame in (previous, current))
        return self._dis.calc(now, before, None)  # type: ignore[call-overload]


class Motion:
    """Between two (H, W, 3) uint8 frames. Without a ``flow``, everything is taken to stand still."""

    def __init__(self, previous: np.ndarray, current: np.ndarray, flow: Flow | None) -> None:
        self._current, self._aligned = current, previous
        self._offsets: Tensor | None = None
        self._grids: dict[tuple[object, ...], Tensor] = {}
        if flow:
            height, width = current.shape[:2]
            offsets = _at_size(np.asarray(flow(previous, current), np.float32), width, height)
            places = offsets + _pixels(height, width)
            self._aligned = cv2.remap(previous, places, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
            self._offsets = torch.from_numpy(cv2.multiply(offsets, (2 / width, 2 / height, 0, 0))).permute(2, 0, 1)[
                None
            ]

    @cached_property
    def _difference(self) -> np.ndarray:
        return cv2.transform(cv2.absdiff(self._current, self._aligned), np.full((1, 3), 1 / 3))

    def difference(self, like: Tensor) -> Tensor:
        """(1, 1, *) on the grid of ``like``: how far each pixel is from what the flow predicts, on the 0..255 scale."""
        return resized(torch.from_numpy(self._difference)[None, None].to(like), like.shape[2:])

    def is_cut(self) -> bool:
        """Road scenes all look alike from afar, so it compares their detail, and their colour only if that is gone."""
        height, width = self._current.shape[:2]
        size = (min(width, _CUT_WIDTH), max(1, min(width, _CUT_WIDTH) * height // width))
        small = (
            cv2.resize(frame, size, interpolation=cv2.INTER_AREA).astype(np.float32)
            for frame in (self._current, self._aligned)
        )
        now, before = (frame - cv2.blur(frame, (7, 7)) for frame in small)
        mismatch = np.abs(now - before).mean() / (np.abs(now).mean() + np.abs(before).mean() + 1)
        most = _CUT_MISMATCH_UNALIGNED if self._offsets is None else _CUT_MISMATCH
        return bool(mismatch > most or self._difference.mean() > _CUT_DIFFERENCE)

    def warp(self, maps: Tensor, mode: str = "bilinear") -> Tensor:
        """(1, K, h, w) maps of the previous frame, moved to where things are now."""
        if self._offsets is None:
            return maps
        return F.grid_sample(maps, self._grid(maps), mode, "border", align_corners=False)

    def inside(self, like: Tensor) -> Tensor:
        """(1, 1, *) on the grid of ``like``: whether each pixel was in view before."""
        if self._offsets is None:
            return torch.ones_like(like[:, :1], dtype=torch.bool)
        across, down = self._grid(like).abs().unbind(3)
        return (torch.maximum(across, down) <= 1)[:, None]

    def _grid(self, like: Tensor) -> Tensor:
        assert self._offsets is not None
        key = (like.shape[2:], like.device, like.dtype)
        if key not in self._grids:
            self._grids[key] = resized(self._offsets.to(like), like.shape[2:]).permute(0, 2, 3, 1) + _identity(*key)
        return self._grids[key]


def _at_size(offsets: np.ndarray, width: int, height: int) -> np.ndarray:
    if offsets.ndim != 3 or offsets.shape[2] != 2 or not np.isfinite(offsets).all():
        raise DubitoError(f"The flow returned shape {offsets.shape}; it must give finite (H, W, 2) offsets.")
    return cv2.multiply(
        cv2.resize(offsets, (width, height)), (width / offsets.shape[1], height / offsets.shape[0], 0, 0)
    )


@lru_cache(maxsize=4)
def _pixels(height: int, width: int) -> np.ndarray:
    return np.stack(np.meshgrid(np.arange(width), np.arange(height)), 2).astype(np.float32)


@lru_cache(maxsize=4)
def _identity(size: Sequence[int], device: torch.device, dtype: torch.dtype) -> Tensor:
    return F.affine_grid(torch.eye(2, 3)[None], [1, 1, *size], align_corners=False).to(device, dtype)
