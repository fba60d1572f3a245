"""Two hints to glibc's allocator. Elsewhere they do nothing."""

import ctypes
import sys

import torch

_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None
_LARGE_BYTES = 60 * 2**20


def keep_freed_memory() -> None:
    """Once it has freed a block this large, glibc reuses smaller ones, which saves each draw its page faults."""
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def release_freed_memory(made: object) -> None:
    """Tensors as large as ``made`` never fit in the kept blocks, which would only add to the peak."""
    if isinstance(made, torch.Tensor) and made.is_cpu and made.nbytes > _LARGE_BYTES and hasattr(_LIBC, "malloc_trim"):
        _LIBC.malloc_trim(0)  # type: ignore[union-attr]
