"""Maps that are enlarged one cache-sized tile at a time, so that no draw ever exists at full size."""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import product

import torch
from torch import Tensor

from dubito.core.maps import Maps, Region, Resize, resize_matrix
from dubito.engines import fused

# A longer side would spend most of its matrix product on zeros.
_LARGEST_CPU_TILE = (64, 160)
_BY_ROWS, _BACK = (1, 3, 0, 2, 4), (2, 0, 3, 1, 4)
_BITS_PER_NAT = math.log2(math.e)
# A logit this far below its pixel's largest still gives a normal float32 weight.
_SAFE_BITS = -100.0
# Stands in for minus infinity, which would turn a product with zero into NaN.
_FEWEST_BITS = -1e30


class TiledMaps(Maps):
    """The same results as ``Maps``, without gradients. ``python -m benchmarks.summary`` shows what it gains."""

    def add_softmaxes(self, probs: Tensor, entropy: Tensor, squares: Tensor | None) -> bool:
        if squares is None and fused.suits(self):
            fused.add_fused(self, probs, entropy)
            return True
        # Softmax ignores a shift, so the largest logit comes off before the maps are enlarged.
        values = self._copied_values()
        values.sub_(values.amax(2, keepdim=True)).mul_(_BITS_PER_NAT).clamp_(min=_FEWEST_BITS)
        may_underflow = bool(self.resizes and values.amin() < _SAFE_BITS)
        for region, bits, scratch in self._tiles_with_scratch(values):
            if may_underflow:
                bits.sub_(bits.amax(2, keepdim=True))
            # Softmax and entropy share one exponential, in base 2, which is twice as fast as base e.
            weights = torch.exp2(bits, out=scratch)
            scale = _sum(weights, 2).reciprocal_()
            negative_entropy = scale.log().addcmul_(_sum(bits.mul_(weights), 2), scale, value=1 / _BITS_PER_NAT)
            entropy[region].sub_(_sum(negative_entropy, 0)[0])
            probs[region].add_(_sum(weights.mul_(scale), 0)[0])
            if squares is not None:
                squares[region].add_(_sum(weights.square_(), 0)[0])
        return True

    def add_sigmoids(self, probs: Tensor, entropy: Tensor) -> bool:
        values = self._copied_values().clamp_(_FEWEST_BITS, -_FEWEST_BITS)
        for region, logits, scratch in self._tiles_with_scratch(values):
            probs[region].add_(_sum(torch.sigmoid(logits, out=scratch), 0)[0])
            lesser = torch.sigmoid(logits.abs_().neg_(), out=scratch)
            entropy[region].sub_(_sum(logits.mul_(lesser), 0)[0])
            # The greater probability is at least a half, so one logarithm can serve the product of many draws.
            for greater in lesser.neg_().add_(1).split(100):
                entropy[region].sub_(greater.prod(0).log_())
        return True

    def _tiles_with_scratch(self, values: Tensor) -> Iterator[tuple[Region, Tensor, Tensor]]:
        """Each tile of ``values``, and a tensor of its layout to write to. All of those share one buffer."""
        memory = self.like()
        for region, tile in TiledMaps(values, self.resizes).tiles():
            memory = memory if len(memory) >= tile.numel() else tile.new_empty(tile.numel())
            yield region, tile, memory.as_strided(tile.shape, tile.stride())

    def _copied_values(self) -> Tensor:
        """A copy to work on, laid out as ``tiles`` reads it."""
        order, back = (_BY_ROWS, _BACK) if self.values.ndim == 5 and self.resizes else [range(self.values.ndim)] * 2
        copy = self.values.permute(*order).to(self.dtype, memory_format=torch.contiguous_format, copy=True)
        return copy.permute(*back)

    def tiles(self) -> Iterator[tuple[Region, Tensor]]:
        """Resizing is linear and separable, so a tile is two matrix products over all draws and classes.

        Rows lie outermost in a tile. Every later step then gives each thread the same rows, which stay in
        its own cache.
        """
        if self.values.ndim != 5 or not self.resizes:
            yield from super().tiles()
            return
        draws, batch, channels, height, width = self.values.shape
        most_rows, most_columns = _LARGEST_CPU_TILE if self.values.is_cpu else self.shape[3:]
        column_spans = _spans(self.resizes, 1, width, most_columns, self.values.device, self.dtype)
        row_values = draws * channels * len(column_spans[0][2])
        tile_rows = max(2, min(most_rows, self.tile_values // row_values) // 2 * 2)
        row_spans = _spans(self.resizes, 0, height, tile_rows, self.values.device, self.dtype)
        by_rows = self.values.permute(_BY_ROWS).contiguous().to(self.dtype)
        # Fresh memory would cost a page fault every 4 KB, so each strip and tile overwrites the one before.
        strip_memory, tile_memory = (by_rows.new_empty(rows * row_values) for rows in (height, len(row_spans[0][2])))
        for image, (columns, source_columns, across) in product(range(batch), column_spans):
            strip = _start_of(strip_memory, height, draws * channels * len(across))
            torch.mm(by_rows[image].view(-1, width)[:, source_columns], across.T, out=strip.view(-1, len(across)))
            for rows, source_rows, down in row_spans:
                halves = 2 - len(down) % 2
                tile = _start_of(tile_memory, len(down), draws, 1, channels, len(across))
                read = strip[source_rows].expand(halves, -1, -1)
                torch.bmm(down.unflatten(0, (halves, -1)), read, out=tile.view(halves, -1, read.shape[2]))
                yield (slice(image, image + 1), slice(None), rows, columns), tile.permute(1, 2, 3, 0, 4)


def _sum(values: Tensor, axis: int) -> Tensor:
    """Keeps the axis, and the order in memory that decides which thread gets which values."""
    if axis == 0 and len(values) == 1:
        return values
    return torch.sum(values, axis, keepdim=True, out=torch.empty_like(values.narrow(axis, 0, 1)))


def _start_of(memory: Tensor, *shape: int) -> Tensor:
    return memory[: math.prod(shape)].view(shape)


@lru_cache(maxsize=32)
def _spans(
    resizes: tuple[Resize, ...], axis: int, length: int, step: int, device: torch.device, dtype: torch.dtype
) -> list[tuple[slice, slice, Tensor]]:
    """Stretches of one resized axis, each with the source stretch that it reads and the weights."""
    spans, start = [], 0
    for weights in resize_matrix(resizes, axis, length).split(step):
        read = weights.any(0).nonzero()
        source = slice(int(read[0]), int(read[-1]) + 1)
        spans.append((slice(start, start + len(weights)), source, weights[:, source].contiguous().to(device, dtype)))
        start += len(weights)
    return spans
