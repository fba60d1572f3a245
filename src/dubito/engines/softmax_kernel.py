"""Enlarging, softmax and entropy of many draws in one compiled loop, which keeps every value in the cache."""

import numba
import numpy as np
from numpy import float32, uint64

from dubito.core.fallbacks import log_fallback

_BITS_PER_NAT, _FEWEST_BITS = float32(1 / np.log(2)), float32(-1e30)
_FLOOR = float32(-100)  # bits below the largest logit, past which a weight counts for nothing
_LEAST_SUM = float32(2.0**-28)  # so that the product of 32 such sums is a normal float64
_ROUNDER = float32(1.5 * 2**23 + 127)  # adding it leaves a power of two's exponent in the lowest bits
_A, _B, _C, _D, _E = np.array([0.69314698, 0.24022242, 0.05550734, 0.00967151, 0.00132647], float32)  # 2**x, to 1e-7

MOST_DRAWS = 32


@numba.njit(nogil=True, fastmath={"contract", "nsz"}, error_model="numpy")
def add_softmaxes(
    logits: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    probs: np.ndarray,
    entropy: np.ndarray,
) -> None:
    """Sum over the draws of (S, h, w, C) ``logits``, into zeroed (H, C, W) ``probs`` and (H, W) ``entropy``.

    Each of the H ``rows`` is a mix of the source row of that number and the next, by (2, H) ``row_weights``; and
    likewise the W ``columns``. Unsigned indices spare each read a test of its sign, which would stop vectorising.
    """
    height, classes, width = probs.shape
    top, one = rows[0], uint64(1)
    line = np.empty((classes, logits.shape[2]), float32)
    wide = np.empty((rows[-1] + 2 - top, classes, width), float32)
    weights = np.empty((classes, width), float32)
    shift, total, moment = np.empty(width, float32), np.empty(width, float32), np.empty(width, float32)
    products = np.ones((height, width))  # the sum of the draws' logarithms is one logarithm of this
    for draw in range(len(logits)):
        for row in range(len(wide)):
            source = uint64(top + row)
            for x in range(uint64(columns[0]), uint64(columns[-1] + 2)):
                largest = _FEWEST_BITS
                for c in range(classes):
                    largest = max(largest, logits[draw, source, x, c])
                for c in range(classes):
                    bits = (logits[draw, source, x, c] - largest) * _BITS_PER_NAT
                    line[c, x] = _FEWEST_BITS if bits < _FEWEST_BITS else bits  # unlike max, this keeps a NaN
            for c in range(classes):
                for x in range(width):
                    left = uint64(columns[x])
                    wide[row, c, x] = column_weights[0, x] * line[c, left] + column_weights[1, x] * line[c, left + one]
        for y in range(height):
            above, upper, lower = uint64(rows[y] - top), row_weights[0, y], row_weights[1, y]
            for x in range(width):
                shift[x] = 0
            for _ in range(2):
                for x in range(width):
                    total[x], moment[x] = 0, 0
                for c in range(classes):
                    for x in range(width):
                        bits = upper * wide[above, c, x] + lower * wide[above + one, c, x] - shift[x]
                        bits = _FLOOR if bits < _FLOOR else bits
                        whole = bits + _ROUNDER
                        rest = bits - (whole - _ROUNDER)
                        weight = float32(1) + rest * (_A + rest * (_B + rest * (_C + rest * (_D + rest * _E))))
                        weight *= np.int32(float32(whole).view(np.int32) << 23).view(float32)
                        weights[c, x] = weight
                        total[x] += weight
                        moment[x] += weight * bits
                is_faint = False
                for x in range(width):
                    is_faint |= total[x] < _LEAST_SUM
                if not is_faint:
                    break
                # Between two pixels that are sure of different classes, every logit is far below zero.
                for x in range(width):
                    shift[x] = -np.inf
                for c in range(classes):
                    for x in range(width):
                        shift[x] = max(shift[x], upper * wide[above, c, x] + lower * wide[above + one, c, x])
            for x in range(width):
                products[y, x] *= total[x]
                total[x] = float32(1) / total[x]
                entropy[y, x] -= moment[x] * total[x]
            for c in range(classes):
                for x in range(width):
                    probs[y, c, x] += weights[c, x] * total[x]
    for y in range(height):
        for x in range(width):
            entropy[y, x] = np.log(products[y, x]) + entropy[y, x] / _BITS_PER_NAT


try:
    add_softmaxes.enable_caching()
except RuntimeError:
    log_fallback("The summary's loop is compiled in each process", "Numba has no folder to write to")
# Once, for logits in any layout.
add_softmaxes.compile("void(f4[:, :, :, :], i4[::1], f4[:, ::1], i4[::1], f4[:, ::1], f4[:, :, ::1], f4[:, ::1])")
add_softmaxes.disable_compile()
