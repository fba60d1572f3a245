"""Which stored values are black and white. It is stated or follows from the type, and is never guessed."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError

PixelRange = Sequence[float] | None
"""The stored values of black and of white, where they are not the ends of the type's range."""

_WHITE, _SLIVER = 65535, 1 / 16
_SENSOR_BITS = (8, 10, 12, 14)
_GLANCE = 4096  # values, which settle the matter for nearly any ordinary image
_PART = 2**18


def in_range(pixels: np.ndarray, pixel_range: PixelRange, name: str | Path) -> np.ndarray:
    """Stored values in a type whose range is theirs. ``pixel_range`` clips, and is not for 8-bit images."""
    if pixels.dtype.kind not in "buif":
        raise DubitoError(f"{name} holds values of type {pixels.dtype}. Convert it to plain integers or floats.")
    if isinstance(pixels, np.ma.MaskedArray):
        check_no_gaps(np.ma.getmaskarray(pixels), "masked", name)
        pixels = pixels.data
    if pixels.dtype.kind == "b":
        return pixels * np.uint8(255)
    is_16_bit = pixels.dtype.kind == "u" and pixels.itemsize == 2
    if pixels.dtype == np.uint8 or (is_16_bit and not pixel_range):
        if is_16_bit:
            check_16_bits(pixels, name)
        return np.require(pixels, f"u{pixels.itemsize}", ["C", "W"])
    low, high = pixels.min(), pixels.max()
    if not np.isfinite([low, high]).all():
        check_no_gaps(~np.isfinite(pixels), "NaN or infinite", name)
    if pixel_range:
        scaled = np.subtract(pixels, pixel_range[0], dtype=np.float32, order="C")
        return np.divide(scaled, pixel_range[1] - pixel_range[0], out=scaled).clip(0, 1, out=scaled)
    if low == high == 0 or (pixels.dtype.kind == "f" and low >= 0 and _SLIVER < high <= 1):
        return np.require(pixels, np.float32, ["C", "W"])
    if pixels.dtype.kind != "f" or low < 0 or high > 1:
        raise _needs_range(f"{name} holds {pixels.dtype} values from {low:g} to {high:g}, not floats in 0..1", "")
    if not _are_bytes(pixels, 1 / 255):
        raise _needs_range(f"{name} holds floats from {low:g} to {high:g}, a sliver of 0..1", "0,1 if it is that dark")
    return np.require(pixels, np.float32, ["C", "W"])


def check_16_bits(pixels: np.ndarray, name: str | Path) -> None:
    """Refuses values that fill a sliver of 0..65535: a sensor of fewer bits and a dark scene look alike."""
    if _fills_16_bits(pixels.flat[:: max(1, pixels.size // _GLANCE) | 1]) or _fills_16_bits(pixels):
        return
    if _are_bytes(pixels, 257) or _are_bytes(pixels, 256):  # the two ways to widen 8 bits
        return
    low, high = int(pixels.min()), _brightest(pixels)
    if low == high >= 2 ** _SENSOR_BITS[-1]:  # one even grey
        return
    sensor = next((f"0,{2**bits - 1} for {bits}-bit data, or " for bits in _SENSOR_BITS if high < 2**bits), "")
    raise _needs_range(
        f"{name} holds 16-bit values from {low} to {high}, a sliver of their range",
        f"{sensor}0,{_WHITE} if the sensor has all 16 bits",
    )


def check_no_gaps(missing: np.ndarray, kind: str, name: str | Path) -> None:
    """A model would take the places where there is no data for what it sees, and be judged on them."""
    if missing.any():
        raise DubitoError(
            f"{name} has no data in {missing.mean():.1%} of its values ({kind}), which would count as if they were "
            "real. Crop it to the part that has data, or leave it out."
        )


def _fills_16_bits(pixels: np.ndarray) -> bool:
    high = _brightest(pixels)
    return high >= 2 ** _SENSOR_BITS[-1] and high - int(pixels.min()) > _SLIVER * (_WHITE + 1)


def _brightest(pixels: np.ndarray) -> int:
    """Short of white, which marks hot pixels and padding whatever the sensor."""
    return int(pixels.max(initial=0, where=pixels < _WHITE))


def _are_bytes(pixels: np.ndarray, step: float) -> bool:
    """Whether all values are whole multiples of ``step``. Those came from 8 bits, which may be as dark as they like."""
    tolerance = 2 * np.finfo(pixels.dtype if pixels.dtype == np.float16 else np.float32).eps
    # In parts, since a volume may be large and its first values usually tell.
    parts = (pixels.flat[start : start + _PART].astype(float) / step for start in range(0, pixels.size, _PART))
    return all(np.isclose(levels, levels.round(), rtol=float(tolerance), atol=0).all() for levels in parts)


def _needs_range(found: str, choices: str) -> DubitoError:
    return DubitoError(
        f"{found}. Say which are black and white, as in training, with --pixel-range LOW,HIGH (pixel_range= in "
        f"Python){': ' if choices else ''}{choices}."
    )
