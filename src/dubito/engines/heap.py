"""Hints to glibc's allocator. Elsewhere they do nothing."""

import ctypes
import sys

import torch

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_LARGE_BYTES = 60 * 2**20
_TRIM_FROM, _MAP_FROM, _ARENAS = -1, -3, -8  # the numbers of mallopt's options


def keep_more_freed_memory() -> None:
    """Only for the command line, which owns its process. It saves each image the page faults of fresh memory."""
    if hasattr(_LIBC, "mallopt"):
        for option, value in {_ARENAS: 1, _TRIM_FROM: 2**29, _MAP_FROM: 2**25}.items():
            _LIBC.mallopt(option, value)  # type: ignore[union-attr]


def release_freed_memory(made: object) -> None:
    """Tensors as large as ``made`` never fit in the kept blocks, which would only add to the peak."""
    if isinstance(made, torch.Tensor) and made.is_cpu and made.nbytes > _LARGE_BYTES and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]
