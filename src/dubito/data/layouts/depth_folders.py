"""Images and depth maps in two folders, paired by name, as NYUv2 is usually exported."""

from functools import partial
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.layouts.pairing import Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import read_depth


def find(root: Path) -> dict[str | None, Folders]:
    return find_folders(root, ("depth", "depths", "depth_maps"))


def load(folders: Folders, options: Options) -> Split:
    if options.depth_scale is None:
        raise DubitoError(
            f"The depth maps in {folders.targets} do not say their unit. "
            "Give the depth scale: the stored value of one metre, such as 1000 for millimetres."
        )
    return Split(LAYOUT.name, LAYOUT.task, pair(folders), partial(read_depth, scale=options.depth_scale), is_depth=True)


LAYOUT: Layout[Folders] = Layout("depth_folders", "regression", "images/ beside depth/", find, load)
