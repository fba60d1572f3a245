"""Memory that a loop uses again and again: fresh megabytes cost a page fault every 4 KB."""

import math
from collections.abc import Sequence

from torch import Tensor


class Scratch:
    """Each tensor that it hands out overwrites the one before."""

    def __init__(self) -> None:
        self._memory: Tensor | None = None

    def shaped(self, shape: Sequence[int], like: Tensor) -> Tensor:
        count = math.prod(shape)
        if self._memory is None or len(self._memory) < count:
            self._memory = like.new_empty(count)
        return self._memory[:count].view(*shape)

    def like(self, dense: Tensor) -> Tensor:
        """With the shape and strides of ``dense``, which has no gaps in memory."""
        return self.shaped([dense.numel()], dense).as_strided(dense.shape, dense.stride())
