"""Images and instance masks in two folders, paired by name. In a mask, 0 is background and k the k-th object."""

from pathlib import Path

from dubito.data.layouts.pairing import Folders, find_folders, pair
from dubito.data.layouts.split import Layout, Options, Split
from dubito.data.masks import VOC_COLOURS, MaskReader


def find(root: Path) -> dict[str | None, Folders]:
    return find_folders(root, ("instances", "instance", "instance_masks"))


def load(folders: Folders, options: Options) -> Split:
    return Split(LAYOUT.name, LAYOUT.task, pair(folders), MaskReader(None, VOC_COLOURS))


LAYOUT: Layout[Folders] = Layout("instance_folders", "instances", "images/ beside instances/", find, load)
