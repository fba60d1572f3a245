"""Images and maps of values in two folders, paired by name: depth as NYUv2 is usually exported, or any other values."""

from functools import partial
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.files import is_nifti
from dubito.data.layouts.listing import images_in
from dubito.data.layouts.pairing import MASK_FOLDERS, Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import is_whole, read_depth, read_values, stored_pixels

_MAP_FOLDERS = ("maps", "map", "values", "density", "density_maps", "heights", "height_maps", "heatmaps")


def find(root: Path) -> dict[str | None, Folders]:
    return (
        find_depth(root)
        or {name: each for name, each in find_folders(root, _MAP_FOLDERS).items() if not _holds_bytes(each)}
        or {name: each for name, each in find_folders(root, MASK_FOLDERS).items() if _first_floats(each) is not None}
    )


def find_depth(root: Path) -> dict[str | None, Folders]:
    return find_folders(root, ("depth", "depths", "depth_maps"))


def holds_fractions(folders: Folders) -> bool:
    """Whether a folder that may be for masks or for values, such as `targets`, is for values."""
    if any(word in folders.targets.name.lower() for word in ("mask", "seg")):
        return False
    return (values := _first_floats(folders)) is not None and not is_whole(values)


def load(folders: Folders, options: Options) -> Split:
    records, place = pair(folders), folders.targets.relative_to(options.root).as_posix().lower()
    if options.depth_scale is not None:
        return Split(LAYOUT.name, LAYOUT.task, records, partial(read_depth, scale=options.depth_scale), is_depth=True)
    if "depth" in place or not (any(word in place for word in _MAP_FOLDERS) or _first_floats(folders) is not None):
        raise DubitoError(
            f"The depth maps in {folders.targets} do not say their unit. Give the depth scale: the stored value of one "
            "metre, such as 1000 for millimetres. If they are not depth, and 0 is a value, name the folder maps."
        )
    return Split("map_folders", LAYOUT.task, records, read_values)


def _holds_bytes(folders: Folders) -> bool:
    first = next(images_in(folders.targets), None)
    return first is None or stored_pixels(first).itemsize == 1


def _first_floats(folders: Folders) -> np.ndarray | None:
    first = next(images_in(folders.targets), None)
    if first is None or not (is_nifti(first) or first.suffix.lower() in (".tif", ".tiff")):
        return None
    return values if (values := stored_pixels(first)).dtype.kind == "f" else None


LAYOUT: Layout[Folders] = Layout("depth_folders", "regression", "images/ beside depth/ or maps/", find, load)
