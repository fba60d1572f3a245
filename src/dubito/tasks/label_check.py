"""Refusing labels that do not mean what they would be read as."""

from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.objects import ObjectPrediction
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.tasks.multilabel import MultiLabelPrediction
from dubito.tasks.renumbering import described, likely_renumbering, remedy
from dubito.tasks.votes import Vote, class_votes, object_votes

_ZERO, _ONE, _WHITE = 1, 2, 4


class LabelCheck:
    """Refuses labels that do not mean what they are read as, so that every figure would be wrong.

    Those are masks in which 255 is the object and not the void, and classes that the model numbers otherwise. It
    holds only plain values, since it is saved with an evaluation's progress.

    Args:
        temperature: That of the predictions. Fitted to wrong labels, it hides how sure the model is.
    """

    def __init__(self, temperature: float = 1.0) -> None:
        self._temperature, self._has_channels = temperature, False
        self._marks: dict[Hashable, int] = {}
        self._votes: dict[tuple[int, int], list[float]] = {}
        self._about: tuple[int, str, Sequence[str] | None] | None = None

    def see(self, batch: Batch, prediction: Prediction) -> None:
        """A prediction that holds one value everywhere, and so no opinion, serves to check the masks."""
        if isinstance(prediction, ObjectPrediction) and batch.objects is not None and not batch.defines_classes:
            self._about = prediction.shape[1], "objects", batch.label_names
            for index, truth in enumerate(batch.objects[: prediction.batch_size]):
                self._add(object_votes(prediction[index].resized(truth.size), truth))
        if isinstance(prediction, MultiLabelPrediction) and batch.targets is not None and not batch.defines_classes:
            self._see_single_labels(batch, batch.targets, prediction)
        if not isinstance(prediction, ClassPrediction) or batch.targets is None:
            return
        targets = batch.targets.squeeze(1) if batch.targets.ndim == len(prediction.shape) else batch.targets
        if targets.ndim != len(prediction.shape) - 1 or len(targets) != prediction.shape[0] or not targets.numel():
            return  # the task says what is wrong
        if prediction.map_size and prediction.shape[1] == 2:
            self._see_masks(targets, batch.clips or [None] * len(targets))
        if any(prediction.probs.stride()) and not batch.defines_classes:
            self._about = prediction.shape[1], "pixels" if prediction.map_size else "images", batch.label_names
            self._add(class_votes(prediction.probs, targets, self._temperature))

    def merge(self, other: "LabelCheck") -> None:
        self._marks |= {key: marks | self._marks.get(key, 0) for key, marks in other._marks.items()}
        self._about, self._has_channels = self._about or other._about, self._has_channels or other._has_channels
        self._add(other._votes.items())

    def finish(self) -> None:
        self._check_masks(set(self._marks.values()))
        if self._about and (found := likely_renumbering(self._votes, *self._about[:2])):
            (classes, kind, names), (mapping, now, cured) = self._about, found
            raise DubitoError(
                f"The labels seem to be numbered otherwise than the model's classes: of the {kind} concerned, "
                f"{now:.0%} are right, but {cured:.0%} if {described(mapping, names)}; "
                f"{remedy(mapping, classes, names, kind, self._has_channels)}."
            )

    def _add(self, votes: Iterable[Vote]) -> None:
        for pair, values in votes:
            self._votes[pair] = [sum(each) for each in zip(values, self._votes.get(pair, (0, 0, 0)), strict=True)]

    def _see_single_labels(self, batch: Batch, targets: Tensor, prediction: MultiLabelPrediction) -> None:
        """An image or pixel that has exactly one label can be judged like one of exclusive classes."""
        classes, is_true = prediction.shape[1], targets == 1
        if targets.ndim == prediction.probs.ndim and targets.shape[:2] == prediction.shape[:2] and classes > 1:
            self._about = classes, "pixels" if prediction.map_size else "images", batch.label_names
            self._has_channels, ids = True, is_true.byte().argmax(1).where(is_true.sum(1) == 1, IGNORE)
            self._add(class_votes(prediction.probs, ids, self._temperature) if any(prediction.probs.stride()) else ())

    def _see_masks(self, masks: Tensor, clips: Sequence[Hashable]) -> None:
        held = [(masks == label).flatten(1).any(1) * mark for label, mark in ((0, _ZERO), (1, _ONE), (255, _WHITE))]
        for clip, marks in zip(clips, torch.stack(held).sum(0).tolist(), strict=True):
            key = marks if clip is None else (clip,)  # the tiles of one mask count together
            self._marks[key] = marks | self._marks.get(key, 0)

    def _check_masks(self, kinds: set[int]) -> None:
        with_one = [marks for marks in kinds if marks & _ONE]
        if not with_one and any(marks & _ZERO for marks in kinds) and any(marks & _WHITE for marks in kinds):
            raise DubitoError(
                "The masks hold only 0 and 255, and 255 means unlabelled; pass (masks > 0) as the targets."
            )
        if _ZERO | _WHITE in kinds and not any(marks & _WHITE for marks in with_one):
            raise DubitoError(
                "Some masks hold 0 and 1, others 0 and 255, and none has both; if 255 is the object, pass (masks > 0) "
                "as the targets, and if it is unlabelled, put -1 in its place."
            )
