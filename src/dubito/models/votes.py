"""Instances as votes: each pixel of an object points at its centroid."""

import math

import numpy as np
from torch import Tensor

from dubito.core.errors import needs

_MOST_VOTES, _LEAST_VOTES = 1500, 5


def centroid_offsets(instances: np.ndarray) -> np.ndarray:
    """(2, H, W) offsets in x and y from (H, W) instance ids. They are NaN where the id is 0 or ignored."""
    ids = np.unique(instances, return_inverse=True)[1].reshape(instances.shape)
    places = np.indices(instances.shape)[::-1]
    centroids = np.stack([np.bincount(ids.ravel(), axis.ravel()) for axis in places]) / np.bincount(ids.ravel())
    return np.where(instances > 0, centroids[:, ids] - places, np.nan).astype(np.float32)


def instances_from_votes(offsets: np.ndarray | Tensor, objects: np.ndarray | Tensor, reach: float = 4.0) -> np.ndarray:
    """(H, W) instance ids from 1 up, and 0 off ``objects``, by OPTICS on the votes of (2, H, W) ``offsets``.

    Args:
        objects: (H, W) truth values, as from the predicted classes that are things.
        reach: Votes this many pixels apart can still join. Each pixel then takes the cluster nearest its vote.
    """
    with needs("scikit-learn", "Clustering votes"):
        from sklearn.cluster import OPTICS
    from scipy.spatial import KDTree

    offsets, objects = (each.numpy(force=True) if isinstance(each, Tensor) else each for each in (offsets, objects))
    objects, instances = np.asarray(objects, bool), np.zeros(objects.shape, np.int64)
    votes = (np.asarray(offsets) + np.indices(objects.shape)[::-1])[:, objects].T
    sample = votes[:: max(1, math.ceil(len(votes) / _MOST_VOTES))]
    if len(sample) >= _LEAST_VOTES:
        clusters = OPTICS(min_samples=_LEAST_VOTES, max_eps=reach, cluster_method="dbscan").fit_predict(sample)
        if (found := clusters >= 0).any():
            instances[objects] = clusters[found][KDTree(sample[found]).query(votes)[1]] + 1
    return instances
