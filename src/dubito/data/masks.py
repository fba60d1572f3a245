"""Per-pixel targets: class masks in their several encodings, depth, and other maps of values."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from PIL import Image

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.images import is_16_bit_colour, load_orientation, open_image, turn_upright
from dubito.data.tiffs import NO_DATA_TAG
from dubito.data.volumes import is_volume, stored_voxels

Colour = tuple[int, int, int]

MAX_ID = 65535
_STRAY = IGNORE - 1
_MOST_NEGATIVE = 0.05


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
        prefer_colours: do so where all of its colours are known.
    """

    def __init__(
        self,
        classes: Mapping[int, int] | None,
        colours: Mapping[Colour, int],
        *,
        ignore: Collection[int | None] = (),
        by_colour: bool = False,
        prefer_colours: bool = False,
    ) -> None:
        stored = np.arange(MAX_ID + 1)
        table = stored.copy()
        if classes is not None:
            table[:] = _STRAY
            table[list(classes)] = list(classes.values())
        ignored = [index for index in ignore if index is not None]
        table[np.isin(np.where(table == _STRAY, stored, table), ignored)] = IGNORE
        self._table = np.append(table, IGNORE)  # A stored -1 indexes the last entry.
        self._colours = np.array(sorted(colours))
        self._colour_ids = np.array([colours[colour] for colour in sorted(colours)])
        self._by_colour, self._prefer_colours = by_colour, prefer_colours

    def __call__(self, path: Path) -> np.ndarray:
        stored = self.stored_ids(path)
        ids = self._table[stored]
        if ids.min() == _STRAY:
            raise DubitoError(
                f"{path} has ids that this data set does not define: {tally(stored[ids == _STRAY])}. "
                "List that class in the class table, or if it means unlabelled, give that id as the ignore index."
            )
        return ids

    def ids_in(self, path: Path) -> set[int]:
        stored = self.stored_ids(path).ravel("K")
        return set((np.flatnonzero(np.bincount(stored)) if stored.dtype.kind == "u" else np.unique(stored)).tolist())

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
        if not is_whole(pixels):
            raise DubitoError(
                f"{path} holds values from {pixels.min()} to {pixels.max()}, which are not all class ids. "
                f"Store whole numbers from 0 to {MAX_ID}, or give --task regression (task= in Python) for values."
            )
        return np.rint(pixels).astype(np.int32)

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
            image = _with_shape_from_alpha(image) if image.mode in ("RGBA", "LA") else image
            if image.mode in ("RGBA", "CMYK") or (image.mode in ("1", "P", "PA") and self._goes_by_colour(image)):
                image = image.convert("RGBA").convert("RGB")
            return turn_upright(np.asarray(image) // step if step > 1 else np.asarray(image), orientation)

    def _goes_by_colour(self, image: Image.Image) -> bool:
        if self._by_colour or not self._prefer_colours:
            return self._by_colour
        # A palette that only shows each index as its own grey says nothing about classes.
        palette = np.reshape(image.getpalette() or (), (-1, 3))
        if len(palette) > 1 and (palette == np.arange(len(palette))[:, None]).all():
            return False
        used = [colour for _, colour in image.convert("RGBA").convert("RGB").getcolors() or ()]
        return len(used) == len(image.getcolors() or ()) and bool(
            np.isin(_pack(np.array(used)), _pack(self._colours)).all()
        )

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


def is_whole(values: np.ndarray) -> bool:
    """Whether all could be class ids. NIfTI's slope leaves whole numbers a little off."""
    ids = np.rint(values)
    return bool(np.abs(values - ids).max() < 0.01 and ids.min() >= -1 and ids.max() <= MAX_ID)


def stored_pixels(path: Path) -> np.ndarray:
    """(*, channels) upright values of an image or a volume, as the file has them."""
    if is_volume(path):
        return stored_voxels(path)
    with open_image(path) as image:
        orientation = load_orientation(image)
        return np.atleast_3d(turn_upright(np.asarray(image), orientation))


def read_values(path: Path) -> np.ndarray:
    """(H, W) float32 as they are stored, with NaN where they are not finite or are a GeoTIFF's mark for no data."""
    values = _one_channel(path).astype(np.float32)
    if not is_volume(path):
        with open_image(path) as image:
            if mark := getattr(image, "tag_v2", {}).get(NO_DATA_TAG):
                values[values == np.float32(mark)] = np.nan
    return np.where(np.isfinite(values), values, np.float32(np.nan))


def read_depth(path: Path, scale: float, *, rotated_bits: int = 0) -> np.ndarray:
    """(H, W) float32 metres, NaN where missing. `scale` is the stored value of one metre."""
    stored = _one_channel(path) if is_volume(path) else _stored_depth(path)
    below = stored[stored < 0]
    # One negative value may mark what is missing.
    if len(below) and len(below) - np.unique(below, return_counts=True)[1].max() > _MOST_NEGATIVE * stored.size:
        raise DubitoError(
            f"{path} holds many values below 0, down to {below.min()}, so it is not depth. For other values, name the "
            "folder maps and leave the depth scale out."
        )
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
    values = stored_pixels(path)
    if values.shape[-1] > 1:
        raise DubitoError(f"{path} has {values.shape[-1]} channels. Store one value for each pixel or voxel.")
    return values[..., 0]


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


def _with_shape_from_alpha(image: Image.Image) -> Image.Image:
    """Paint on a transparent layer may be one colour throughout, so that only the transparency shows the shape."""
    pixels = np.asarray(image)
    colour, is_painted = pixels[0, 0, :-1], pixels[..., -1:] > pixels[..., -1].max() // 2
    if is_painted.all() or (pixels[..., :-1] != colour).any():
        return image
    return Image.fromarray(
        np.concatenate([is_painted * (colour if colour.any() else colour + 255), pixels[..., -1:]], 2)
    )
