"""From pixel embeddings to instances, in one draw (Rumberger et al., 2020)."""

import numpy as np
import torch
from torch import Tensor

from dubito.core.boxes import frame_of
from dubito.core.observations import PATCH, Candidates

CLASSES = 3  # background, foreground and overlap, before the embedding
_SHIFTS, _LEAST_PIXELS = 5, 8


def mean_shift(points: np.ndarray, bandwidth: float) -> np.ndarray:
    """The (M, E) modes of (N, E) points under a flat kernel.

    It moves the centres of small bins, all at once: scikit-learn's moves one seed at a time, and takes a second for
    what must be done in every draw.
    """
    from scipy.spatial import KDTree

    cells = np.floor(points / (bandwidth / 2)).astype(np.int64)
    keys = (cells * (2**15 + 3) ** np.arange(points.shape[1])).sum(1)
    _, bins, weights = np.unique(keys, return_inverse=True, return_counts=True)
    sums = np.stack([np.bincount(bins, axis) for axis in points.T], 1)
    tree, modes = KDTree(sums / weights[:, None]), sums / weights[:, None]
    for _ in range(_SHIFTS):
        pairs = KDTree(modes).sparse_distance_matrix(tree, bandwidth, output_type="ndarray")
        masses = np.bincount(pairs["i"], weights[pairs["j"]], len(modes)).clip(min=1)
        modes = (
            np.stack([np.bincount(pairs["i"], axis[pairs["j"]], len(modes)) for axis in sums.T], 1) / masses[:, None]
        )
    is_free, kept, tree = masses >= _LEAST_PIXELS, [], KDTree(modes)
    for index in np.argsort(-masses, kind="stable"):
        if is_free[index]:
            kept.append(index)
            is_free[tree.query_ball_point(modes[index], bandwidth)] = False
    return modes[kept]


def clustered(maps: Tensor, bandwidth: float) -> Candidates:
    """From (3 + E, H, W) class logits and embeddings. An instance's score is its mean chance of being no background."""
    from scipy import ndimage
    from scipy.spatial import KDTree

    probs, embeddings = maps[:CLASSES].softmax(0).cpu().numpy(), maps[CLASSES:].movedim(0, -1).cpu().numpy()
    inside, ids = probs[0] < 0.5, np.zeros(maps.shape[1:], np.int32)
    alone = inside & (probs[1] >= probs[2])
    if alone.any() and len(modes := mean_shift(embeddings[alone], bandwidth)):
        distances, nearest = KDTree(modes).query(embeddings[inside], distance_upper_bound=2 * bandwidth)
        ids[inside] = np.where(np.isfinite(distances), nearest + 1, 0)
    boxes, scores, patches = [], [], []
    for number, place in enumerate(ndimage.find_objects(ids), 1):
        if place:
            mask = ids[place] == number
            rows, columns = (((np.arange(PATCH) + 0.5) * length / PATCH).astype(int) for length in mask.shape)
            boxes.append([place[1].start, place[0].start, place[1].stop, place[0].stop])
            scores.append(1 - probs[0][place][mask].mean())
            patches.append(mask[rows][:, columns])
    found = (torch.tensor(np.array(each)).float() for each in (boxes, scores, patches))
    box_rows, score_rows, patch_rows = (
        each.reshape(len(boxes), n) for each, n in zip(found, (4, 1, PATCH**2), strict=True)
    )
    return Candidates.of(box_rows / frame_of(ids.shape), score_rows, masks=patch_rows)
