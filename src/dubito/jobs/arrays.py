"""The arrays that are saved for one image or volume."""

from collections.abc import Sequence

import numpy as np
import torch

from dubito.core.maps import Maps
from dubito.core.objects import ObjectPrediction
from dubito.core.prediction import ClassPrediction, Prediction, RegressionPrediction, resize_maps
from dubito.core.top_class import top_class
from dubito.objects.proofreading import instance_map, mask_entropy


def arrays(prediction: Prediction, size: Sequence[int]) -> dict[str, np.ndarray]:
    """With maps at ``size``."""
    if isinstance(prediction, ObjectPrediction):
        return _object_arrays(prediction.resized(size))
    tensors = prediction.scores()
    if isinstance(prediction, RegressionPrediction):
        tensors = {name: values.squeeze(1) for name, values in (tensors | {"mean": prediction.mean}).items()}
    if prediction.map_size:
        tensors = {name: resize_maps(values, size) for name, values in tensors.items()}
    if isinstance(prediction, ClassPrediction) and prediction.map_size:
        tensors["labels"] = _labels_at(prediction, size)
    elif isinstance(prediction, ClassPrediction):
        tensors |= {"labels": prediction.labels, "probs": prediction.probs}
    return {name: values[0].cpu().numpy() for name, values in tensors.items()}


def _object_arrays(found: ObjectPrediction) -> dict[str, np.ndarray]:
    tensors = found.scores() | {name: getattr(found, name) for name in ("boxes", "box_covariance", "labels", "probs")}
    if found.mask_patches is not None:
        tensors |= {"instances": instance_map(found).int(), "mask_entropy": mask_entropy(found)}
    return {name: values.cpu().numpy() for name, values in tensors.items()}


def _labels_at(prediction: ClassPrediction, size: Sequence[int]) -> torch.Tensor:
    """Tile by tile: a photo's probabilities at full size would take gigabytes."""
    dtype = torch.uint8 if prediction.probs.shape[1] <= 256 else torch.int32
    if prediction.probs.shape[2:] == tuple(size):
        return prediction.labels.to(dtype)
    labels = prediction.probs.new_empty((1, 1, *size), dtype=dtype)
    for region, tile in Maps(prediction.probs[None]).resized(size).tiles():
        labels[region] = top_class(tile[0])[1]
    return labels[0]
