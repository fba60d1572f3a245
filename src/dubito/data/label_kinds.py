"""The kinds of label that a data set can hold: how each is counted, and how its classes line up with a model's."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.data.class_names import GIVE_NAMES, is_background, is_void
from dubito.data.files import natural_key

if TYPE_CHECKING:
    from dubito.data.class_matching import ModelClasses
    from dubito.data.layouts import Split

LACKING = IGNORE - 1
"""In place of a label, for a class that the model does not have."""
_IMAGENET_CLASSES = 1000


class LabelKind:
    """A task names its kind in ``label_kind``, and a split in ``task``.

    Attributes:
        fewest_classes: Data in which fewer are found, and a model with fewer outputs, still count as having so many.
        has_classes: Whether its labels are classes, which have to be matched to the model's.
        is_per_image: The classes are those of whole images. Such data is often stored class by class.
        is_per_pixel: The classes are those of pixels.
        has_objects: Each image has a list of objects. A model may then keep a class for the background.
        is_multilabel: Each class has a channel of its own; see ``multilabel.py``.
        made_from: The other kinds of data that can serve as this kind.
    """

    fewest_classes = 2
    has_classes = True
    is_per_image = is_per_pixel = has_objects = is_multilabel = False
    made_from: tuple[str, ...] = ()

    def ids_in(self, target: Any) -> np.ndarray:
        """The class of each labelled image, pixel or object in one target."""
        ids = np.ravel(target)
        return ids[ids != IGNORE]

    def optional(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> set[int]:
        """The classes of the data that a model need not have."""
        return set()

    def in_order(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> list[int]:
        """The model's label for each class of the data, going by their order and not by their names."""
        raise NotImplementedError


class ImageClasses(LabelKind):
    is_per_image = True

    def in_order(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> list[int]:
        are_numbers = all(name.isdecimal() for name in names)
        if len(names) == model.count:
            naturally = sorted(names, key=natural_key)
            if model.numbering == "natural":
                return _ranks([naturally.index(name) for name in names])
            if are_numbers and naturally != list(names):
                raise DubitoError(
                    "Class folder 10 comes after 9 by number, but before 2 for a model trained with ImageFolder; give "
                    f"--label-numbering natural for the first order (label_numbering= in Python), or {GIVE_NAMES}."
                )
            return list(range(model.count))
        if are_numbers:
            return _within([int(name) - (model.numbering == "reduced") for name in names], model)
        if model.count == _IMAGENET_CLASSES:
            from timm.data import ImageNetInfo

            synsets = {synset: label for label, synset in enumerate(ImageNetInfo().label_names())}
            if set(names) <= synsets.keys():
                return [synsets[name] for name in names]
        raise DubitoError(
            f"There are {len(names)} class folders for the model's {model.count} classes, and it has no class called "
            f"{names[0]!r}; name the folders by class name or number, or {GIVE_NAMES}."
        )


class Masks(LabelKind):
    is_per_pixel = True

    def optional(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> set[int]:
        ids, void_id = split.category_ids or range(len(names)), 0 if model.numbering == "reduced" else None
        return {index for index, name in enumerate(names) if is_void(name) or ids[index] == void_id}

    def in_order(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> list[int]:
        ids = list(split.category_ids or range(len(names)))
        if model.numbering == "reduced":
            return [
                label if number else IGNORE
                for number, label in zip(ids, _within([n - 1 for n in ids], model), strict=True)
            ]
        if max(ids) < model.count:
            return ids
        if len(ids) == model.count:
            return _ranks(ids)
        optional = self.optional(split, names, model)
        labels = _counted(len(ids), optional, 0) if len(ids) - len(optional) == model.count else _within(ids, model)
        return [IGNORE if index in optional and label < 0 else label for index, label in enumerate(labels)]


class Boxes(LabelKind):
    fewest_classes = 1
    has_objects = True
    made_from = ("instances",)

    def ids_in(self, target: Any) -> np.ndarray:
        return target.labels.numpy()

    def optional(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> set[int]:
        return set(split.parent_classes) | {index for index, name in enumerate(names) if is_background(name)}

    def in_order(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> list[int]:
        ids, optional = split.category_ids, self.optional(split, names, model)
        if ids and model.category_ids:
            labels = {number: label for label, number in enumerate(model.category_ids)}
            return [labels.get(number, LACKING) for number in ids]
        if ids:
            real = [number for index, number in enumerate(ids) if index not in optional]
            shift = 1 if model.background_first and 0 in real else -(model.numbering == "reduced")
            if max(ids) + shift < model.count:
                return _within([number + shift for number in ids], model)
        for skipped in (set(), optional):
            first = model.count - len(names) + len(skipped)
            if first in (0, 1):
                return _counted(len(names), skipped, first)
        background = " beside its background" * model.background_first
        raise DubitoError(
            f"The data has {len(names)} classes and the model {model.count - model.background_first}{background}; "
            f"check that they belong together, or {GIVE_NAMES}."
        )


class InstanceIds(LabelKind):
    """All objects are of class 0."""

    fewest_classes = 1
    has_classes = False
    made_from = ("detection",)

    def ids_in(self, target: Any) -> np.ndarray:
        return np.zeros(int(target.any()), int)


class Values(LabelKind):
    """Any known value counts as class 0."""

    fewest_classes = 0
    has_classes = False

    def ids_in(self, target: Any) -> np.ndarray:
        return np.zeros(int(np.isfinite(target).any()), int)


class Multilabel(LabelKind):
    fewest_classes = 1
    is_multilabel = True

    def ids_in(self, target: Any) -> np.ndarray:
        return np.flatnonzero((target != IGNORE).reshape(len(target), -1).any(1))

    def optional(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> set[int]:
        return {index for index, name in enumerate(names) if is_void(name) or is_background(name)}

    def in_order(self, split: "Split", names: Sequence[str], model: "ModelClasses") -> list[int]:
        if all(name.isdecimal() for name in names) and len(names) != model.count:
            return _within([int(name) - (model.numbering == "reduced") for name in names], model)
        for skipped in (set(), self.optional(split, names, model)):
            if len(names) - len(skipped) == model.count:
                return _counted(len(names), skipped, 0)
        raise DubitoError(
            f"The data has {len(names)} classes ({', '.join(names)[:200]}) and the model {model.count}; check that "
            f"they belong together, or {GIVE_NAMES}."
        )


class ImageLabels(Multilabel):
    is_per_image = True
    made_from = ("classification", "detection")


class Regions(Multilabel):
    is_per_pixel = True
    made_from = ("segmentation", "detection")


LABEL_KINDS: dict[str, LabelKind] = {
    "classification": ImageClasses(),
    "segmentation": Masks(),
    "detection": Boxes(),
    "instances": InstanceIds(),
    "regression": Values(),
    "multilabel_classification": ImageLabels(),
    "multilabel_segmentation": Regions(),
}


def _within(numbers: Sequence[int], model: "ModelClasses") -> list[int]:
    return [number if 0 <= number < model.count else LACKING for number in numbers]


def _ranks(numbers: Sequence[int]) -> list[int]:
    ranks = {number: rank for rank, number in enumerate(sorted(numbers))}
    return [ranks[number] for number in numbers]


def _counted(count: int, skipped: set[int], first: int) -> list[int]:
    labels = iter(range(first, first + count))
    return [LACKING if index in skipped else next(labels) for index in range(count)]
