"""A boundary hierarchy: small regions that merge, weakest boundary first."""

import heapq
from dataclasses import dataclass
from itertools import product

import numpy as np

from dubito.core.errors import needs
from dubito.core.opencv import cv2

_CELLS = 400
# Colour is as sharp inside an object as around it, so boundaries of regions below this share of the image count less.
_LARGE, _SIZE_POWER = 0.1, 0.5


@dataclass(frozen=True)
class Hierarchy:
    """A region is a set of cells, written as the bits of an integer.

    Attributes:
        cells: (H, W) the cell of each pixel.
        edges: (E, 2) neighbouring cells.
        levels: (E,) from 0 to 1: the height in the tree at which the two first share a region.
        nodes: Every region of the tree, each after its ``children``. The cells come first and the whole image last.
    """

    cells: np.ndarray
    edges: np.ndarray
    levels: np.ndarray
    nodes: list[int]
    children: dict[int, tuple[int, int]]


def colour_boundaries(image: np.ndarray) -> np.ndarray:
    """(H, W) strengths from an RGB image of bytes: the gradient of Lab colour at three scales."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2LAB).astype(np.float32) * np.array([1, 2, 2], np.float32)
    strength = np.zeros(image.shape[:2])
    for scale in (1.0, 2.0, 4.0):
        gradients = np.gradient(cv2.GaussianBlur(lab, (0, 0), scale), axis=(0, 1))
        strength += scale * np.sqrt(sum(np.square(each).sum(2) for each in gradients))
    return strength


def _seeds(boundaries: np.ndarray) -> np.ndarray:
    """The lowest point of each square of a grid. A seed on a boundary would grow a cell along it."""
    side, seeds = max(2, round((boundaries.size / _CELLS) ** 0.5)), np.zeros(boundaries.shape, int)
    for number, (top, left) in enumerate(product(*(range(0, length, side) for length in boundaries.shape)), 1):
        square = np.s_[top : top + side, left : left + side]
        seeds[square].flat[boundaries[square].argmin()] = number
    return seeds


def build_hierarchy(boundaries: np.ndarray) -> Hierarchy:
    """Cut an (H, W) boundary map into watershed cells, and merge them by the mean strength of their borders."""
    with needs("scikit-image", "The boundary hierarchy"):
        from skimage.segmentation import watershed
    boundaries = boundaries / max(np.quantile(boundaries, 0.99), 1e-12)
    basins = watershed(boundaries, _seeds(boundaries), compactness=1e-4)
    cells = np.unique(basins, return_inverse=True)[1].reshape(boundaries.shape)
    pairs = np.concatenate([np.stack([each[:-1].ravel(), each[1:].ravel()], 1) for each in (cells, cells.T)])
    strengths = np.concatenate([np.maximum(each[:-1], each[1:]).ravel() for each in (boundaries, boundaries.T)])
    crossing = pairs[:, 0] != pairs[:, 1]
    edges, which = np.unique(np.sort(pairs[crossing], 1), axis=0, return_inverse=True)
    sums, lengths = np.bincount(which.ravel(), strengths[crossing]), np.bincount(which.ravel())
    nodes, children, levels = [1 << cell for cell in range(cells.max() + 1)], {}, np.zeros(len(edges))
    # For each region that is not merged yet: its neighbours, and the edges that it shares with each.
    shared: dict[int, dict[int, list[int]]] = {node: {} for node in nodes}
    for index, (first, second) in enumerate(edges.tolist()):
        shared[1 << first][1 << second] = shared[1 << second][1 << first] = [index]
    areas, level = dict(zip(nodes, (np.bincount(cells.ravel()) / cells.size).tolist(), strict=True)), 0.0

    def entry(first: int, second: int) -> tuple[float, int, int]:
        between = shared[first][second]
        strength = sums[between].sum() / lengths[between].sum()
        return strength * min(areas[first], areas[second], _LARGE) ** _SIZE_POWER, first, second

    queue = [entry(1 << first, 1 << second) for first, second in edges.tolist()]
    heapq.heapify(queue)
    while queue:
        strength, first, second = heapq.heappop(queue)
        if first not in shared or second not in shared:  # one of them has been merged since
            continue
        level, both = max(level, strength), first | second
        levels[shared[first][second]], areas[both] = level, areas[first] + areas[second]
        nodes.append(both)
        children[both], shared[both] = (first, second), {}
        for other in (shared.pop(first) | shared.pop(second)).keys() - {first, second}:
            shared[both][other] = shared[other][both] = shared[other].pop(first, []) + shared[other].pop(second, [])
            heapq.heappush(queue, entry(other, both))
    return Hierarchy(cells, edges, levels / max(levels.max(initial=0), 1e-12), nodes, children)
