"""Labelled data sets, recognised by how their files are laid out."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.files import natural_key
from dubito.data.images import PixelRange
from dubito.data.label_kinds import LABEL_KINDS, LabelKind
from dubito.data.layouts import (
    camvid,
    cityscapes,
    class_folders,
    coco,
    depth_folders,
    instance_folders,
    label_tables,
    mask_folders,
    mnist,
    region_folders,
    sunrgbd,
    unusual_names,
    voc,
    yolo,
    yolo_yaml,
)
from dubito.data.layouts.pairing import find_folders
from dubito.data.layouts.split import Example, Layout, Options, Split
from dubito.data.multilabel import as_multilabel

__all__ = ["IGNORE", "LAYOUTS", "Example", "Split", "label_kind_of", "open_split", "split_names", "tasks_in"]

_MAP_LAYOUTS = {each.task: each for each in (mask_folders.LAYOUT, depth_folders.LAYOUT, instance_folders.LAYOUT)}
# The first that fits is taken, so the particular come before the general.
LAYOUTS: tuple[Layout[Any], ...] = (
    cityscapes.LAYOUT,
    voc.LAYOUT,
    camvid.LAYOUT,
    mask_folders.LAYOUT,
    region_folders.LAYOUT,
    sunrgbd.LAYOUT,
    depth_folders.LAYOUT,
    instance_folders.LAYOUT,
    coco.LAYOUT,
    yolo.LAYOUT,
    mnist.LAYOUT,
    class_folders.LAYOUT,
    label_tables.LAYOUT,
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
    label_numbering: str | None = None,
    num_classes: int | None = None,
) -> Split:
    """One split of the data set at `root`, which may also be a YOLO `data.yaml` or a CSV file of labels.

    Call its `check` before any long work.

    Args:
        split: its name, or None for data that has one split or none.
        default: the split to take if `split` is None and the data is divided.
        task: chooses where there are both masks and depth. Without it, a `depth_scale` chooses depth.
            `"multilabel_classification"` and `"multilabel_segmentation"` also read class folders, masks and objects.
        ignore_index: a mask id to leave out, beside the layout's own void.
        depth_scale: the stored value of one metre, such as 1000 for millimetres.
        pixel_range: the stored values of black and white in images of over 8 bits.
        label_numbering: that of the model that it is for, as in `Predictor`.
        num_classes: that model's, which chooses between CamVid's 11 classes and the 32 of its class table.
    """
    root = Path(root)
    if depth_scale is not None and not 1 <= depth_scale < float("inf"):
        raise DubitoError(
            f"The depth scale is {depth_scale}. Give the stored value of one metre: 1000 for millimetres."
        )
    layout, splits = _recognise(root, task or ("regression" if depth_scale else None))
    if split is None and None not in splits:
        first, *others = splits
        split = default or (first if all(splits[name] == splits[first] for name in others) else None)
    if split not in splits:
        names = sorted(filter(None, splits), key=natural_key)
        problem = "has several splits" if split is None else f"has no labelled split {split!r}"
        advice = f"Choose from: {', '.join(names)}" if names else "It is not divided, so leave the split out"
        raise DubitoError(f"{root} ({layout.name}) {problem}. {advice}.")
    folder = root.parent if root.is_file() else root
    opened = layout.load(splits[split], Options(folder, ignore_index, depth_scale, label_numbering, num_classes))
    if not opened:
        what = root if split is None else f"Split {split!r} of {root}"
        raise DubitoError(f"{what} is empty. Expected files laid out as {layout.looks_like}.")
    opened, kind = replace(opened, pixel_range=pixel_range), task or layout.task
    return as_multilabel(opened, kind) if LABEL_KINDS[kind].is_multilabel else opened


def split_names(root: Path, task: str | None = None) -> list[str | None]:
    """The splits of the data set at `root`, with None for data that is not divided.

    Of two names for the same files, only the first is given.
    """
    splits = _recognise(Path(root), task)[1]
    places = list(splits.values())
    return [name for index, (name, place) in enumerate(splits.items()) if places.index(place) == index]


def label_kind_of(root: Path) -> str:
    """The `task` of the splits that `open_split` gives if it is not asked for any."""
    return _recognise(Path(root), None)[0].task


def tasks_in(root: Path) -> set[str]:
    """Those for which the data set at `root` has masks, instances or depth as targets."""
    # Folders of other values are no depth, so they cannot serve a multi-task model.
    finders = {layout: layout.find for layout in LAYOUTS} | {depth_folders.LAYOUT: depth_folders.find_depth}
    return {layout.task for layout, find in finders.items() if layout.task in _MAP_LAYOUTS and find(Path(root))}


def _recognise(root: Path, task: str | None) -> tuple[Layout[Any], Any]:
    other, kind = None, LABEL_KINDS.get(task or "", LabelKind())
    is_yaml, wanted = root.suffix.lower() in yolo_yaml.SUFFIXES and root.is_file(), (task, *kind.made_from)
    # Data that was made for multi-label comes before what can be turned into that.
    layouts = sorted(LAYOUTS, key=lambda layout: layout.task != task) if kind.is_multilabel else LAYOUTS
    for layout in [yolo.LAYOUT] if is_yaml else [label_tables.LAYOUT] if root.is_file() else layouts:
        # Nearly any tree of images would pass for class folders.
        if layout is class_folders.LAYOUT:
            if other:
                continue
            of_maps = "segmentation" if "segmentation" in wanted else task
            if "classification" not in wanted and (found := _under_unusual_names(root, of_maps)):
                return found
        if not (splits := layout.find(root)):
            continue
        if (
            task is None
            and layout is mask_folders.LAYOUT
            and depth_folders.holds_fractions(next(iter(splits.values())))
        ):
            return depth_folders.LAYOUT, splits
        if task is None or layout.task in wanted:
            return layout, splits
        other = other or layout
    if other:
        advice = "; images and their masks go in folders named images and masks" * (other is class_folders.LAYOUT)
        advice += "; for several labels at once, give --multilabel" * LABEL_KINDS[other.task].is_multilabel
        raise DubitoError(
            f"{root} holds {other.task} data ({other.name}), not {task}. Check the task and path{advice}."
        )
    if is_yaml:
        raise DubitoError(f"{root} leads to no images with YOLO labels. Check its path, train, val and names.")
    tried = "; ".join(f"{layout.name} ({layout.looks_like})" for layout in LAYOUTS)
    raise DubitoError(f"{root} is not laid out in a known way. Arrange it as one of those tried: {tried}.")


def _under_unusual_names(root: Path, task: str | None) -> tuple[Layout[Any], Any] | None:
    if not (pairings := unusual_names.pairings(root)):
        return None
    images, targets, likely, is_clear = pairings[0]
    if len(pairings) == 1 and (task in _MAP_LAYOUTS or (task is None and is_clear)):
        splits = find_folders(root, [targets], [images])
        return (_MAP_LAYOUTS[task or likely], splits) if splits else None
    if task is None and class_folders.find(root):
        folder = "masks" if likely == "segmentation" else "depth or maps"
        raise DubitoError(
            f"In {root}, {targets} looks like the targets for {images}, and not like a class. If so, name the folders "
            f"images and {folder}; if they are classes, give --task classification (task= in Python)."
        )
    return None
