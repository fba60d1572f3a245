"""Which of a model's classes each of a data set's stands for: by name, or else in the order of the model's library."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.modules import is_torchvision_detector
from dubito.data.class_names import GIVE_NAMES, is_background, is_void, plain, same_names, similar_names
from dubito.data.files import natural_key
from dubito.data.layouts import Split
from dubito.nn.model_list import ModelList

LACKING = IGNORE - 1
"""In place of a label, for a class that the model does not have."""
_IMAGENET_CLASSES = 1000
_MOST_RESPELT = 200  # every name that is left over is compared with every other


@dataclass(frozen=True)
class ModelClasses:
    """What a model says about its classes.

    Attributes:
        numbering: As ``Predictor.label_numbering``.
        background_first: Whether a detector keeps class 0 for the background, as torchvision's do.
        category_ids: COCO's id for each class, if the model knows them.
    """

    count: int
    names: Sequence[str] | None = None
    numbering: str | None = None
    background_first: bool = False
    category_ids: Sequence[int] | None = None

    @classmethod
    def of(cls, predictor: Any, count: int) -> Self:
        model = predictor.model[0] if isinstance(predictor.model, ModelList) else predictor.model
        ids = getattr(predictor.task, "category_ids", None)
        return cls(count, predictor.class_names, predictor.label_numbering, is_torchvision_detector(model), ids)

    @property
    def all_names(self) -> list[str]:
        """The only name of a one-logit model is that of its second class."""
        return [""] * (self.count - len(self.names)) + list(self.names) if self.names else []


def model_labels(split: Split, model: ModelClasses) -> list[int]:
    """For each of the split's labels the model's, or ``IGNORE``, or ``LACKING``."""
    if not (names := names_to_match(split, model)):
        return _by_number(split, model)
    in_order = {"classification": _folders_in_order, "segmentation": _masks_in_order}.get(split.task, _objects_in_order)
    if model.names:
        places = None
        with suppress(DubitoError):
            places = in_order(split, names, model)
        if labels := _by_name(split, names, model, places):
            return labels
    return in_order(split, names, model)


def names_to_match(split: Split, model: ModelClasses) -> Sequence[str] | None:
    """Other data borrows the folders of VOC and CamVid, so their names hold only if the model bears them out."""
    if split.class_names and split.names_are_assumed:
        shared = same_names(split.class_names, model.all_names)
        return split.class_names if 2 * len(shared) > len(split.class_names) else None
    return split.class_names


def _by_name(split: Split, names: Sequence[str], model: ModelClasses, places: list[int] | None) -> list[int] | None:
    """None if the names say nothing. ``places`` are the labels that the order alone would give."""
    theirs, has_objects = model.all_names, split.task == "detection"
    pairs = {}
    for index, options in same_names(names, theirs).items():
        if has_objects and len(options) > 1:  # class 0 is then a parent category, or the background
            options = [option for option in options if option]
        if len(options) == 1:
            pairs[index] = options[0]
        elif places and places[index] in options:
            pairs[index] = places[index]
    has_matches, taken = bool(pairs), set(pairs.values())
    free = {label: name for label, name in enumerate(theirs) if label not in taken and plain(name) != "na"}
    left = {index: name for index, name in enumerate(names) if index not in pairs}
    if has_objects:
        free = {label: name for label, name in free.items() if not _is_models_background(label, name, model)}
    if len(left) != len(free):
        spare = _spare(split, names, model)
        left = {index: name for index, name in left.items() if index not in spare}
    if len(left) == len(free) <= _MOST_RESPELT:
        respelt = similar_names(left, free)
        if len(respelt) == len(left) or (places and not _bear_out(respelt, places)):
            pairs |= respelt
        elif has_matches and places and _bear_out(pairs | respelt, places):
            pairs |= {index: places[index] for index in left if places[index] in free}
    if not pairs:
        is_other_data = has_objects and len(free) > 1 and not all(name.isdecimal() for name in names)
        return [LACKING] * len(names) if is_other_data else None
    left_out = _spare(split, names, model) if split.task == "segmentation" else set()
    if split.task == "segmentation" and len(set(pairs.values())) == model.count:
        left_out |= {index for index, name in enumerate(names) if is_background(name)}
    return [pairs.get(index, IGNORE if index in left_out else LACKING) for index in range(len(names))]


def _bear_out(pairs: dict[int, int], places: list[int]) -> bool:
    return all(places[index] == label for index, label in pairs.items())


def _is_models_background(label: int, name: str, model: ModelClasses) -> bool:
    return is_background(name) or (model.background_first and not label)


def _spare(split: Split, names: Sequence[str], model: ModelClasses) -> set[int]:
    """The classes of the data that a model need not have."""
    if split.task == "detection":
        return set(split.parent_classes) | {index for index, name in enumerate(names) if is_background(name)}
    if split.task == "classification":
        return set()
    ids = split.category_ids or range(len(names))
    return {
        index for index, name in enumerate(names) if is_void(name) or (model.numbering, ids[index]) == ("reduced", 0)
    }


def _folders_in_order(split: Split, folders: Sequence[str], model: ModelClasses) -> list[int]:
    are_numbers = all(folder.isdecimal() for folder in folders)
    if len(folders) == model.count:
        naturally = sorted(folders, key=natural_key)
        if model.numbering == "natural":
            return _ranks([naturally.index(folder) for folder in folders])
        if are_numbers and naturally != list(folders):
            raise DubitoError(
                "Class folder 10 comes after 9 by number, but before 2 for a model trained with ImageFolder; give "
                f"--label-numbering natural for the first order (label_numbering= in Python), or {GIVE_NAMES}."
            )
        return list(range(model.count))
    if are_numbers:
        return _within([int(folder) - (model.numbering == "reduced") for folder in folders], model)
    if model.count == _IMAGENET_CLASSES:
        from timm.data import ImageNetInfo

        synsets = {synset: label for label, synset in enumerate(ImageNetInfo().label_names())}
        if set(folders) <= synsets.keys():
            return [synsets[folder] for folder in folders]
    raise DubitoError(
        f"There are {len(folders)} class folders for the model's {model.count} classes, and it has no class called "
        f"{folders[0]!r}; name the folders by class name or number, or {GIVE_NAMES}."
    )


def _masks_in_order(split: Split, names: Sequence[str], model: ModelClasses) -> list[int]:
    ids = list(split.category_ids or range(len(names)))
    if model.numbering == "reduced":
        return [
            label if number else IGNORE for number, label in zip(ids, _within([n - 1 for n in ids], model), strict=True)
        ]
    if max(ids) < model.count:
        return ids
    if len(ids) == model.count:
        return _ranks(ids)
    spare = _spare(split, names, model)
    labels = _counted(len(ids), spare, 0) if len(ids) - len(spare) == model.count else _within(ids, model)
    return [IGNORE if index in spare and label < 0 else label for index, label in enumerate(labels)]


def _objects_in_order(split: Split, names: Sequence[str], model: ModelClasses) -> list[int]:
    ids, spare = split.category_ids, _spare(split, names, model)
    if ids and model.category_ids:
        labels = {number: label for label, number in enumerate(model.category_ids)}
        return [labels.get(number, LACKING) for number in ids]
    if ids:
        real = [number for index, number in enumerate(ids) if index not in spare]
        shift = 1 if model.background_first and 0 in real else -(model.numbering == "reduced")
        if max(ids) + shift < model.count:
            return _within([number + shift for number in ids], model)
    for skipped in (set(), spare):
        first = model.count - len(names) + len(skipped)
        if first in (0, 1):
            return _counted(len(names), skipped, first)
    background = " beside its background" * model.background_first
    raise DubitoError(
        f"The data has {len(names)} classes and the model {model.count - model.background_first}{background}; "
        f"check that they belong together, or {GIVE_NAMES}."
    )


def _by_number(split: Split, model: ModelClasses) -> list[int]:
    """For labels without names. A model whose names are the labels' numbers says where each one goes."""
    named = {int(name): label for label, name in enumerate(model.all_names) if name.isdecimal()}
    if named and sorted(named) == list(range(len(named))) and any(each != label for each, label in named.items()):
        labels = [named[number] for number in range(len(named))]
    elif model.background_first and model.numbering != "reduced" and not _has_last_class(split, model):
        labels = list(range(1, model.count))
    else:
        labels = list(range(model.count))
    # Black and white masks have their own ids, which no processor reduces.
    if model.numbering == "reduced" and not split.category_ids:
        return [IGNORE if split.task == "segmentation" else LACKING, *labels]
    return labels


def _has_last_class(split: Split, model: ModelClasses) -> bool:
    """If so, the labels are the model's own, and leave no room to count from 1."""
    return any(model.count - 1 in split.target_of(record).labels for record in split.records)


def _within(numbers: Sequence[int], model: ModelClasses) -> list[int]:
    return [number if 0 <= number < model.count else LACKING for number in numbers]


def _ranks(numbers: Sequence[int]) -> list[int]:
    ranks = {number: rank for rank, number in enumerate(sorted(numbers))}
    return [ranks[number] for number in numbers]


def _counted(count: int, skipped: set[int], first: int) -> list[int]:
    labels = iter(range(first, first + count))
    return [LACKING if index in skipped else next(labels) for index in range(count)]
