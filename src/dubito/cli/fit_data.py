"""Which images ``dubito fit`` learns from, which it calibrates on, and whether the model may have trained on those."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dubito.calibration.conformal import check_units
from dubito.calibration.seen import is_training_set
from dubito.cli.labelled import held_back, open_for, usual_splits
from dubito.core.errors import DubitoError
from dubito.core.files import identity
from dubito.data.files import Input
from dubito.data.layouts import Split, split_names
from dubito.predictor.predictor import Predictor

_TRAINING = re.compile(r"(?<![a-z])train(ing|val|aug|set)?(?![a-z])|^imagestr$", re.IGNORECASE)
_HELD_OUT = re.compile(r"(val|valid|validation|dev|test|testing)(_?\d+)?", re.IGNORECASE)
_ADVICE = "Name a held-out split with --val-split, or add --held-out if the model never trained on these images."


@dataclass(frozen=True)
class FitData:
    """``doubt`` says why ``val`` cannot be taken as held out, if that is so."""

    unlabelled: Sequence[Input]
    train: Split | None = None
    val: Split | None = None
    doubt: str = ""
    advice: str = _ADVICE

    def warning(self) -> str:
        return f"{self.doubt}, so there can be no coverage and no risk. {self.advice}"

    def check(self, coverage: float | None) -> None:
        """Refuse a coverage that cannot be had."""
        if coverage is None or self.val is None:
            return
        if self.doubt:
            raise DubitoError(self.warning())
        clips = [record.clip for record in self.val.records]
        check_units(coverage, clips.count(None) + len(set(clips) - {None}))


def choose_data(
    predictor: Predictor,
    data: Path,
    split: str | None,
    val_split: str | None,
    held_out: bool,
    unlabelled: Sequence[Input],
    depth_scale: float | None,
) -> FitData:
    """``held_out`` is the user's word, which outranks the names of splits, but not what else the user says."""
    usual_train, usual_val = usual_splits(data, predictor.task.label_kind)
    # A split that is said to be held out is not the one that the model learned from, whatever it is called.
    train_name = split or (None if held_out and val_split == usual_train else usual_train)
    val_name = val_split or usual_val
    is_one_set = not (train_name and val_name) or train_name == val_name
    name = val_name or train_name
    val = open_for(predictor, data, name, depth_scale)
    train = None if unlabelled or is_one_set else open_for(predictor, data, train_name, depth_scale)
    trained = [str(each.path) for each in unlabelled] or [record.source for record in (train.records if train else ())]
    if (split and split == name) or _overlaps(trained, val, is_strict=bool(unlabelled)):
        source = "--images" if unlabelled and split != name else f"the split {train_name!r}"
        doubt = f"The images to calibrate on are among those that the model learned from, in {source}"
        advice = "Give other images as --val-split, or as --data beside --images."
        if held_out:
            raise DubitoError(f"{doubt}, but --held-out says that they are not; leave one of the two out.")
    else:
        is_named = bool(val_split or unlabelled)
        doubt, advice = "" if held_out else _doubt_by_name(predictor, data, name, is_named), _ADVICE
    if unlabelled or train:
        return FitData(unlabelled, train, val, doubt, advice)
    if len(val) < 3:
        raise DubitoError(f"{data} has one split of {len(val)} images, too few to keep any back; give more.")
    if doubt:
        return FitData((), val, val.subset(held_back(val, 5)[1]), doubt, advice)
    print("There is one set of held-out images, so half of it is kept back to calibrate on.")
    kept, back = held_back(val, 2)
    return FitData((), val.subset(kept), val.subset(back))


def _doubt_by_name(predictor: Predictor, data: Path, name: str | None, is_named: bool) -> str:
    """``is_named``: the user has set these images apart from the training images."""
    name = name or next(filter(None, split_names(data, predictor.task.label_kind)), None) or data.resolve().name
    if _TRAINING.search(name):
        return f"There is only {name!r} to calibrate on, which is a name for training images"
    if is_named or _HELD_OUT.fullmatch(name):
        return ""
    return f"{data} has no val split, and the model may have trained on it"


def _overlaps(trained: Sequence[str], val: Split, is_strict: bool) -> bool:
    """Splits may share a stray file. With ``is_strict``, one shared file shows that ``val`` is a training folder."""
    known, own = (
        {identity(each) for each in paths} - {None} for paths in (trained, {each.source for each in val.records})
    )
    shared = len(known & own)
    return shared > 0 if is_strict else is_training_set(shared, len(own), len(known))
