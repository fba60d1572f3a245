"""Lining a batch's targets up with its prediction."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.objects import ObjectPrediction, Objects
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.core.protocols import Task


class BinaryMaskCheck:
    """Masks of 0 and 255 would read as background and void, and every figure would leave the foreground out."""

    def __init__(self) -> None:
        self._saw_255, self._saw_foreground, self._saw_background = False, False, False

    def see(self, batch: Batch, prediction: Prediction) -> None:
        if isinstance(prediction, ClassPrediction) and prediction.map_size and prediction.shape[1] == 2:
            self._saw_255 |= bool((batch.labels() == 255).any())
            self._saw_foreground |= bool((batch.labels() == 1).any())
            self._saw_background |= bool((batch.labels() == 0).any())

    def finish(self) -> None:
        if self._saw_255 and self._saw_background and not self._saw_foreground:
            raise DubitoError(
                "The masks hold only 0 and 255, and 255 means unlabelled; pass (masks > 0) as the targets."
            )


def checked_targets(task: Task, batch: Batch, prediction: Prediction) -> Tensor:
    """In the form that metrics read. Only those read from files may have another size than the prediction."""
    targets, expected = (
        task.targets(batch.labels().to(prediction.total.device), prediction.shape),
        prediction.total.shape,
    )
    resizable = batch.sources is not None and len(prediction.map_size) == 2 and targets.shape[:-2] == expected[:-2]
    if targets.shape != expected and not resizable:
        raise DubitoError(
            f"The targets have shape {tuple(batch.labels().shape)}; for these images, give {tuple(expected)}."
        )
    return targets


def targets_at_working_size(task: Task, batch: Batch, prediction: Prediction) -> Tensor:
    targets = checked_targets(task, batch, prediction)
    if targets.shape == prediction.total.shape:
        return targets
    flat = targets.reshape(1, -1, *targets.shape[-2:]).float()
    return F.interpolate(flat, prediction.map_size, mode="nearest-exact").view(prediction.total.shape).to(targets.dtype)


def beside_truth(prediction: ObjectPrediction, batch: Batch) -> Iterator[tuple[ObjectPrediction, Objects]]:
    """Each image's objects at the size of its truth. A map of instance ids stands for objects of the only class."""
    truths, classes = batch.objects, prediction.shape[1]
    if truths is None:
        ids = batch.labels()
        if ids.ndim != 3 or ids.is_floating_point() or classes > 2:
            raise DubitoError(
                f"The targets are a tensor of shape {tuple(ids.shape)}; give each image a dict of boxes and labels, or "
                "for a model with one class (B, H, W) instance ids."
            )
        truths = [Objects.from_ids(each.cpu(), classes - 1) for each in ids]  # of two, the first is the background
    if len(truths) != prediction.batch_size:
        raise DubitoError(f"A batch has {prediction.batch_size} images and {len(truths)} targets; give one for each.")
    return ((prediction[index].resized(truth.size), truth) for index, truth in enumerate(truths))
