"""Running out of memory, said as such."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from dubito.core.errors import DubitoError, first_line, is_out_of_memory


class OutOfMemoryError(DubitoError, torch.OutOfMemoryError):
    """It is torch's own error too, for code that then tries a smaller batch."""


@contextmanager
def naming_lack_of_memory(
    shape: Sequence[int], advice: str = "give fewer images at once, or use tiles"
) -> Iterator[None]:
    """Around the work on an input of that shape."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, DubitoError) or not is_out_of_memory(error):
            raise
        raise OutOfMemoryError(
            f"The device ran out of memory on an input of shape {tuple(shape)} ({first_line(error)[:80]}); {advice}."
        ) from error
