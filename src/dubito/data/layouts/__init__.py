"""Labelled data sets, recognised by how their files are laid out."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.files import natural_key
from dubito.data.images import PixelRange
from dubito.data.layouts import (
    camvid,
    cityscapes,
    class_folders,
    coco,
    depth_folders,
    instance_folders,
    mask_folders,
    mnist,
    sunrgbd,
    voc,
    yolo,
)
from dubito.data.layouts.split import Example, Layout, Options, Split

__all__ = ["IGNORE", "LAYOUTS", "Example", "Split", "open_split", "split_names", "tasks_in"]

# The first that fits is taken, so the particular come before the general.
LAYOUTS: tuple[Layout[Any], ...] = (
    cityscapes.LAYOUT,
    voc.LAYOUT,
    camvid.LAYOUT,
    mask_folders.LAYOUT,
    sunrgbd.LAYOUT,
    depth_folders.LAYOUT,
    instance_folders.LAYOUT,
    coco.LAYOUT,
    yolo.LAYOUT,
    mnist.LAYOUT,
    class_folders.LAYOUT,
)


def open_split(
    root: Path,
    split: str | None,
    *,
    default: str | None = None,
    task: str | None = None,
    ignore_index: int | None = None,
    depth_scale: float | None = None,
    pixel_range: PixelRange = None,
) -> Split:
    """One split of the data set at `root`. Call its `check` before any long work.

    Args:
        split: its name, or None for data that has one split or none.
        default: the split to take if `split` is None and the data is divided.
        task: chooses where there are both masks and depth. Without it, a `depth_scale` chooses depth.
        ignore_index: a mask id to leave out, beside the layout's own void.
        depth_scale: the stored value of one metre, such as 1000 for millimetres.
        pixel_range: the stored values of black and white in images of over 8 bits.
    """
    root = Path(root)
    if depth_scale is not None and not 1 <= depth_scale < float("inf"):
        raise DubitoError(
            f"The depth scale is {depth_scale}. Give the stored value of one metre: 1000 for millimetres."
        )
    layout, splits = _recognise(root, task or ("regression" if depth_scale else None))
    if split is None and None not in splits:
        split = default or (next(iter(splits)) if len(splits) == 1 else None)
    if split not in splits:
        names = sorted(filter(None, splits), key=natural_key)
        problem = "has several splits" if split is None else f"has no labelled split {split!r}"
        advice = f"Choose from: {', '.join(names)}" if names else "It is not divided, so leave the split out"
        raise DubitoError(f"{root} ({layout.name}) {problem}. {advice}.")
    opened = layout.load(splits[split], Options(root, ignore_index, depth_scale))
    if not opened:
        what = root if split is None else f"Split {split!r} of {root}"
        raise DubitoError(f"{what} is empty. Expected files laid out as {layout.looks_like}.")
    return replace(opened, pixel_range=pixel_range)


def split_names(root: Path, task: str | None = None) -> list[str | None]:
    """The splits of the data set at `root`, with None for data that is not divided."""
    return list(_recognise(Path(root), task)[1])


def tasks_in(root: Path) -> set[str]:
    """Those for which the data set at `root` has maps as targets."""
    return {
        layout.task
        for layout in LAYOUTS
        if layout.task not in ("classification", "detection") and layout.find(Path(root))
    }


def _recognise(root: Path, task: str | None) -> tuple[Layout[Any], Any]:
    other = None
    for layout in LAYOUTS:
        # Nearly any tree of images would pass for class folders.
        if (other and layout is class_folders.LAYOUT) or not (splits := layout.find(root)):
            continue
        if task in (None, layout.task) or {task, layout.task} == {"detection", "instances"}:
            return layout, splits
        other = other or layout
    if other:
        raise DubitoError(f"{root} holds {other.task} data ({other.name}), not {task}. Check the task and path.")
    tried = "; ".join(f"{layout.name} ({layout.looks_like})" for layout in LAYOUTS)
    raise DubitoError(f"{root} is not laid out in a known way. Arrange it as one of those tried: {tried}.")
