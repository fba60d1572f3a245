"""Lining a batch's targets up with its prediction."""

from collections.abc import Iterator

from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.maps import nearest
from dubito.core.objects import ObjectPrediction, Objects
from dubito.core.prediction import ClassPrediction, Prediction
from dubito.core.protocols import Task


class BinaryMaskCheck:
    """Masks of 0 and 255 would read as background and void, and every figure would leave the foreground out."""

    def __init__(self) -> None:
        self._seen = dict.fromkeys((0, 1, 255), False)

    def see(self, batch: Batch, prediction: Prediction) -> None:
        if isinstance(prediction, ClassPrediction) and prediction.map_size and prediction.shape[1] == 2:
            self._seen = {label: seen or bool((batch.labels() == label).any()) for label, seen in self._seen.items()}

    def merge(self, other: "BinaryMaskCheck") -> None:
        self._seen = {label: seen or other._seen[label] for label, seen in self._seen.items()}

    def finish(self) -> None:
        if self._seen[0] and self._seen[255] and not self._seen[1]:
            raise DubitoError(
                "The masks hold only 0 and 255, and 255 means unlabelled; pass (masks > 0) as the targets."
            )


def checked_targets(task: Task, batch: Batch, prediction: Prediction) -> Tensor:
    """In the form that metrics read. Only those read from files may have another size than the prediction."""
    batch = batch.for_task(task.name)
    targets, expected = (
        task.targets(batch.labels().to(prediction.total.device), prediction.shape),
        prediction.total.shape,
    )
    axes = len(prediction.map_size)
    resizable = batch.sources is not None and axes and targets.shape[:-axes] == expected[:-axes]
    if targets.shape != expected and not resizable:
        raise DubitoError(
            f"The targets have shape {tuple(batch.labels().shape)}; for these images, give {tuple(expected)}."
        )
    return targets


def targets_at_working_size(task: Task, batch: Batch, prediction: Prediction) -> Tensor:
    targets = checked_targets(task, batch, prediction)
    return nearest(targets, prediction.map_size)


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
