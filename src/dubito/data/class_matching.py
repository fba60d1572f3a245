"""Which of a model's classes each of a data set's stands for: by name, or else in the order of the model's library."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.modules import is_torchvision_detector
from dubito.data.class_names import is_background, plain, same_names, similar_names
from dubito.data.label_kinds import LACKING
from dubito.data.layouts import Split
from dubito.nn.model_list import ModelList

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
    if model.names:
        places = None
        with suppress(DubitoError):
            places = split.kind.in_order(split, names, model)
        if labels := _by_name(split, names, model, places):
            return labels
    return split.kind.in_order(split, names, model)


def names_to_match(split: Split, model: ModelClasses) -> Sequence[str] | None:
    """Other data borrows the folders of VOC and CamVid, so those names count only if the model shares most."""
    if split.class_names and split.names_are_assumed:
        shared = same_names(split.class_names, model.all_names)
        return split.class_names if 2 * len(shared) > len(split.class_names) else None
    return split.class_names


def _by_name(split: Split, names: Sequence[str], model: ModelClasses, places: list[int] | None) -> list[int] | None:
    """None if no names match. ``places`` are the labels that the order alone would give."""
    theirs, has_objects, optional = model.all_names, split.kind.has_objects, split.kind.optional(split, names, model)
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
        left = {index: name for index, name in left.items() if index not in optional}
    if len(left) == len(free) <= _MOST_RESPELT:
        respelt = similar_names(left, free)
        if len(respelt) == len(left) or (places and not _agree(respelt, places)):
            pairs |= respelt
        elif has_matches and places and _agree(pairs | respelt, places):
            pairs |= {index: places[index] for index in left if places[index] in free}
    if not pairs:
        is_other_data = has_objects and len(free) > 1 and not all(name.isdecimal() for name in names)
        return [LACKING] * len(names) if is_other_data else None
    left_out = optional if split.kind.is_per_pixel else set()
    if split.kind.is_per_pixel and len(set(pairs.values())) == model.count:
        left_out |= {index for index, name in enumerate(names) if is_background(name)}
    return [pairs.get(index, IGNORE if index in left_out else LACKING) for index in range(len(names))]


def _agree(pairs: dict[int, int], places: list[int]) -> bool:
    return all(places[index] == label for index, label in pairs.items())


def _is_models_background(label: int, name: str, model: ModelClasses) -> bool:
    return is_background(name) or (model.background_first and not label)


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
        return [IGNORE if split.kind.is_per_pixel else LACKING, *labels]
    return labels


def _has_last_class(split: Split, model: ModelClasses) -> bool:
    """If so, the labels are the model's own, and leave no room to count from 1."""
    return any(model.count - 1 in split.target_of(record).labels for record in split.records)
