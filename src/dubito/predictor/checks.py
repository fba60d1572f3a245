"""What every call makes sure of, before and after the model."""

from collections.abc import Sequence

from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.limits import check_size
from dubito.core.objects import ObjectPrediction
from dubito.core.prediction import ClassPrediction, Prediction


def check_input(images: Tensor) -> None:
    if not isinstance(images, Tensor):
        raise DubitoError(
            f"A predictor is called on a tensor, not a {type(images).__name__}; for a path, a PIL image "
            "or an array, use .predict()."
        )
    if images.ndim == 0 or images.numel() == 0:
        raise DubitoError(f"The input has shape {tuple(images.shape)}; give a batch of at least one image.")
    check_size(images.shape[2:], "The input")


def check_output(prediction: Prediction, images: Tensor, class_names: Sequence[str] | None) -> None:
    if not (prediction.total.sum().isfinite() or prediction.total.isfinite().all()):  # the sum is the faster test
        culprit = "its weights" if images.isfinite().all() else "the input, which holds NaN or infinity too"
        raise DubitoError(f"The model's output holds NaN or infinity; check {culprit}.")
    if isinstance(prediction, ObjectPrediction):
        prediction.check_pixels()
    names, classes = len(class_names or ()), prediction.shape[1]
    named = {ClassPrediction: max(names, 2), ObjectPrediction: names}  # one name may stand for a one-logit model
    if names and named.get(type(prediction), classes) != classes:
        raise DubitoError(f"There are {names} class names for {classes} classes; give one for each.")
