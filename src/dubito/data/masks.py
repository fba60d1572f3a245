"""Per-pixel targets: class masks in their several encodings, and depth maps."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.images import is_16_bit_colour, load_orientation, open_image, turn_upright
from dubito.data.volumes import is_volume, stored_voxels

Colour = tuple[int, int, int]

_MAX_ID = 65535
_STRAY = IGNORE - 1


def _voc_colour(index: int) -> Colour:
    """The bits of the index are dealt out to red, green and blue in turn, from the top bit down."""
    red, green, blue = (sum((index >> (3 * i + c) & 1) << (7 - i) for i in range(3)) for c in range(3))
    return red, green, blue


VOC_COLOURS = {_voc_colour(index): index for index in range(256)}


class MaskReader:
    """Reads grey, palette and colour masks alike, and volumes, as int64 class ids with `IGNORE` where ignored.

    Args:
        classes: the class of each stored id that may occur, or None if ids are classes.
        colours: the stored id that each colour stands for.
        ignore: classes to leave out, or stored ids that are no class.
        by_colour: go by the colours of a palette mask instead of its indices.
    """

    def __init__(
        self,
        classes: Mapping[int, int] | None,
        colours: Mapping[Colour, int],
        *,
        ignore: Collection[int | None] = (),
        by_colour: bool = False,
    ) -> None:
        stored = np.arange(_MAX_ID + 1)
        table = stored.copy()
        if classes is not None:
            table[:] = _STRAY
            table[list(classes)] = list(classes.values())
        ignored = [index for index in ignore if index is not None]
        table[np.isin(np.where(table == _STRAY, stored, table), ignored)] = IGNORE
        self._table = np.append(table, IGNORE)  # A stored -1 indexes the last entry.
        self._colours = np.array(sorted(colours))
        self._colour_ids = np.array([colours[colour] for colour in sorted(colours)])
        self._by_colour = by_colour

    def __call__(self, path: Path) -> np.ndarray:
        stored = self.stored_ids(path)
        ids = self._table[stored]
        if ids.min() == _STRAY:
            raise DubitoError(
                f"{path} has ids that this data set does not define: {tally(stored[ids == _STRAY])}. "
                "Correct the mask, or give that id as the ignore index."
            )
        return ids

    def stored_ids(self, path: Path) -> np.ndarray:
        """The ids as the file has them, before any become classes."""
        if is_volume(path):
            pixels = _one_channel(path)
        elif (pixels := np.atleast_3d(self._upright(path))).shape[2] == 3:
            return self._from_colours(pixels, path)
        else:
            pixels = pixels[..., 0]
        if pixels.dtype in (np.uint8, np.uint16):
            return pixels
        pixels = pixels.astype(np.float32, copy=False)
        ids = np.rint(pixels)  # NIfTI's slope leaves whole numbers a little off
        if not (np.abs(pixels - ids).max() < 0.01 and ids.min() >= -1 and ids.max() <= _MAX_ID):
            raise DubitoError(
                f"{path} holds values from {pixels.min()} to {pixels.max()}, which are not all class ids. "
                f"Store whole numbers from 0 to {_MAX_ID}."
            )
        return ids.astype(np.int32)

    def _upright(self, path: Path) -> np.ndarray:
        with open_image(path) as image:
            if image.format in ("JPEG", "MPO"):
                raise DubitoError(f"{path} is a JPEG, whose compression alters ids. Export masks as PNG.")
            if is_16_bit_colour(image):
                raise DubitoError(f"{path} has 16-bit colour, which is no mask. Export the ids as one channel.")
            # Pillow stretches grey of 2 or 4 bits to 0..255.
            layout = str(getattr(image, "tile", ""))
            step = 85 if "L;2" in layout else 17 if "L;4" in layout else 1
            orientation = load_orientation(image)
            if image.mode in ("RGBA", "CMYK") or (image.mode in ("P", "PA") and self._by_colour):
                image = image.convert("RGBA").convert("RGB")
            return turn_upright(np.asarray(image) // step if step > 1 else np.asarray(image), orientation)

    def _from_colours(self, rgb: np.ndarray, path: Path) -> np.ndarray:
        packed, known = _pack(rgb), _pack(self._colours)
        position = np.searchsorted(known, packed).clip(max=len(known) - 1)
        unknown = known[position] != packed
        if not unknown.any():
            return self._colour_ids[position]
        if not self._by_colour and (rgb == rgb[..., :1]).all():  # grey ids saved with three channels
            return rgb[..., 0]
        raise DubitoError(
            f"{path} has {unknown.sum():,} pixels in colours that stand for no class: {tally(rgb[unknown])}. "
            "Repaint them, or export the masks as class ids without smoothing."
        )


def is_black_and_white(masks: Iterable[np.ndarray]) -> bool:
    """Whether stored ids are only ever 0 or white, 255 or 65,535, so that white must be the object and not the void."""
    return all(
        (((stored == 0) | (stored == 255)).all() or ((stored == 0) | (stored == _MAX_ID)).all()) for stored in masks
    )


def read_depth(path: Path, scale: float, *, rotated_bits: int = 0) -> np.ndarray:
    """(H, W) float32 metres, NaN where missing. `scale` is the stored value of one metre."""
    stored = _one_channel(path) if is_volume(path) else _stored_depth(path)
    if rotated_bits:
        stored = stored.astype(np.uint16)
        stored = (stored >> rotated_bits) | (stored << (16 - rotated_bits))
    return np.where(np.isfinite(stored) & (stored > 0), stored / scale, np.nan).astype(np.float32)


def _stored_depth(path: Path) -> np.ndarray:
    with open_image(path) as image:
        if not image.mode.startswith(("I", "F")):
            raise DubitoError(
                f"{path} is an image of mode {image.mode}, not a depth map. "
                "Export depth as one channel of 16-bit PNG or float TIFF."
            )
        orientation = load_orientation(image)
        return turn_upright(np.asarray(image), orientation)


def _one_channel(path: Path) -> np.ndarray:
    voxels = stored_voxels(path)
    if voxels.shape[3] > 1:
        raise DubitoError(f"{path} has {voxels.shape[3]} channels. Store one value for each voxel.")
    return voxels[..., 0]


def align(target: np.ndarray, size: tuple[int, ...], orientation: int, *, image: str, path: Path) -> np.ndarray:
    """Fit a target to its image's upright `size`. One drawn on the stored pixels is turned as they are."""
    for candidate in (target, turn_upright(target, orientation)):
        if candidate.shape == size:
            return np.ascontiguousarray(candidate)
    raise DubitoError(
        f"{path} is {'x'.join(map(str, target.shape))} but {image} is {'x'.join(map(str, size))} (height first). "
        "Export both at one size."
    )


def tally(pixels: np.ndarray) -> str:
    """The commonest few of (N,) ids or (N, 3) colours with their counts, for an error message."""
    values, counts = np.unique(pixels, axis=0, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:3]
    listed = ", ".join(f"{values[i].tolist()} ({counts[i]:,} px)" for i in commonest)
    return listed + (f" and {len(values) - 3} more" if len(values) > 3 else "")


def _pack(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb, -1, 0).astype(np.int32)
    return red << 16 | green << 8 | blue
