"""A folder of images per class, numbered in the order that torchvision's `ImageFolder` uses."""

from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.class_names import same_names
from dubito.data.files import natural_key
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.pairing import has_split_names
from dubito.data.layouts.split import Layout, Options, Record, Split

_NOT_CLASSES = frozenset({"images", "image", "imgs", "img", "jpegimages", "leftimg8bit", "masks", "labels"})


def find(root: Path) -> dict[str | None, Path]:
    children = folders_in(root)
    if not _NOT_CLASSES.isdisjoint(map(str.lower, children)):
        return {}
    splits: dict[str | None, Path] = {name: path for name, path in children.items() if _holds_classes(path)}
    filled = [name for name, path in children.items() if any(images_in(path))]
    # "train" is also a vehicle, so it only marks a split while it has folders or only splits beside it.
    are_splits = has_split_names(filter(None, splits)) or all(has_split_names([name]) for name in filled)
    if len(filled) > 1 and not are_splits:
        splits[None] = root
    return splits


def load(folder: Path, options: Options) -> Split:
    classes = folders_in(folder)
    # A split that lacks a class must still number the others as the training split does.
    splits = {} if folder == options.root else find(options.root)
    named = [path for name, path in splits.items() if name and has_split_names([name])]
    training = [path for path in named if path.name.lower() in ("train", "training")]
    names = sorted({name for path in training or [*named, folder] for name in folders_in(path)})
    if options.label_numbering == "natural":
        names.sort(key=natural_key)
    labels = same_names(list(classes), names)
    if unknown := [path for index, path in enumerate(classes.values()) if len(labels.get(index, ())) != 1]:
        raise DubitoError(f"{unknown[0]} is not a class of {training[0]}. Rename or remove it.")
    ordered = sorted((labels[index][0], path) for index, path in enumerate(classes.values()))
    records = [Record(str(path), label) for label, below in ordered for path in images_in(below)]
    return Split(LAYOUT.name, LAYOUT.task, records, class_names=tuple(names))


def _holds_classes(folder: Path) -> bool:
    names = folders_in(folder)
    if not names or not _NOT_CLASSES.isdisjoint(map(str.lower, names)):
        return False
    return has_split_names([folder.name]) or any(images_in(folder))


LAYOUT: Layout[Path] = Layout("class_folders", "classification", "train/CLASS/*.jpg", find, load)
