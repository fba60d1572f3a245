"""Open-set instance segmentation (Pham et al., 2018): every region is a detected object, or an unknown one.

The energies are those of the authors' code, but a region's boundary strengths are measured afresh, not inherited,
so that a partition's energy does not depend on the moves that led to it.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from dubito.core.boxes import box_iou
from dubito.core.errors import DubitoError
from dubito.core.objects import ObjectPrediction
from dubito.core.opencv import cv2
from dubito.data.images import ImageSource, read_image, to_uint8
from dubito.data.ranges import PixelRange
from dubito.mcmc import anneal
from dubito.objects.hierarchy import Hierarchy, build_hierarchy, colour_boundaries

Regions = frozenset[int]
UNKNOWN = -1

_LONGEST_SIDE, _LEAST_SCORE, _TYPICAL_FILL = 320, 0.25, 0.6
_START_TEMPERATURE = 1e-3  # of the number of pixels, with which energies grow


@dataclass(frozen=True)
class Partition:
    """An image, cut into regions.

    Attributes:
        regions: (H, W) ids from 0 up.
        objects: For each region, the index of its object in the prediction, or -1 if it is unknown.
    """

    regions: np.ndarray
    objects: np.ndarray
    energy: float

    @property
    def unknown(self) -> np.ndarray:
        """(H, W) whether each pixel is explained by no detection."""
        return (self.objects == UNKNOWN)[self.regions]


def unknown_energy(pixels: float, image_pixels: float, inner: float, outer: float) -> float:
    """Low for a region with a strong ``outer`` boundary and no strong ``inner`` one."""
    return pixels * ((inner / 0.3) ** 2 + ((1 - outer) / 0.7) ** 2 + 1.5 + min(0, pixels / image_pixels - 0.01) ** 2)


def best_cut(nodes: Iterable[int], children: dict[int, tuple[int, int]], energy: Callable[[int], float]) -> Regions:
    """The partition of least energy among those made of the tree's nodes. A tie keeps the parent."""
    best: dict[int, tuple[float, Regions]] = {}
    for node in nodes:
        best[node] = energy(node), frozenset([node])
        if node in children and (split := sum(best[child][0] for child in children[node])) < best[node][0]:
            best[node] = split, frozenset().union(*(best[child][1] for child in children[node]))
    return best[node][1]


def open_set(
    image: ImageSource,
    prediction: ObjectPrediction,
    *,
    steps: int = 2000,
    seed: int = 0,
    boundaries: np.ndarray | None = None,
    pixel_range: PixelRange = None,
) -> Partition:
    """Cut an image into detected and unknown objects, by annealing from the best cut of a boundary hierarchy.

    Args:
        prediction: The prediction for this image, as from ``predict``. Objects with a confidence above 0.25 take part.
        steps: The number of annealing steps. With 0 the result is the cut of the hierarchy.
        boundaries: An (H, W) map of boundary strength, in place of the gradient of colour.
        pixel_range: The stored values of black and white, as given to ``wrap``.
    """
    pixels = to_uint8(read_image(image, pixel_range))
    if prediction.batch_size != 1 or min(pixels.shape[:2]) < 8:
        raise DubitoError(
            "Open-set segmentation takes one image of at least 8x8 pixels, and its prediction, as out[0]."
        )
    scale = min(1.0, _LONGEST_SIDE / max(pixels.shape[:2]))
    size = [max(2, round(length * scale)) for length in pixels.shape[1::-1]]
    small = cv2.resize(pixels if boundaries is None else np.float32(boundaries), size, interpolation=cv2.INTER_AREA)  # type: ignore[arg-type]
    tree = build_hierarchy(colour_boundaries(small) if boundaries is None else small)
    taking_part = (prediction.confidence > _LEAST_SCORE).nonzero()[:, 0]
    scene = _Scene(tree, prediction.only(taking_part).resized(tree.cells.shape).map(lambda each: each.cpu()))
    start = best_cut(tree.nodes, tree.children, lambda node: scene.explained(node).energy)
    result = anneal(
        scene.energy, start, scene.moved, steps=steps, temperature=_START_TEMPERATURE * tree.cells.size, seed=seed
    )
    regions, by_cell = sorted(result.state), np.zeros(scene.count, np.int32)
    for number, region in enumerate(regions):
        by_cell[scene.cells_of(region)] = number
    claims = scene.claims(result.state)
    objects = np.array([int(taking_part[claims[region]]) if region in claims else UNKNOWN for region in regions])
    ids = cv2.resize(by_cell[tree.cells], pixels.shape[1::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    return Partition(ids, objects, result.energy)


class _Explanation(NamedTuple):
    """A region's least energy, the detection that gives it or UNKNOWN, and its energy as an unknown object."""

    energy: float
    detection: int
    unknown: float


class _Scene:
    """The energies and moves of one image. All that they need is summed over each cell beforehand."""

    def __init__(self, tree: Hierarchy, found: ObjectPrediction) -> None:
        from scipy.ndimage import find_objects

        self.tree, self.count, cells = tree, int(tree.cells.max()) + 1, tree.cells.ravel()
        self.areas, self.boxes, self.costs = np.bincount(cells), found.boxes.double(), -found.confidence.log().numpy()
        self.cell_boxes = np.array([[x.start, y.start, x.stop, y.stop] for y, x in find_objects(tree.cells + 1)])
        places, strays, covered = np.indices(tree.cells.shape)[::-1] + 0.5, [], []
        for index, box in enumerate(self.boxes.numpy().reshape(-1, 2, 2, 1, 1)):
            distances = np.square((places - box.mean(0)) / np.maximum((box[1] - box[0]) / 2, 0.5)).sum(0) / 2
            strays.append(np.bincount(cells, np.where(distances > 1.1, 100, distances).ravel() / 2))
            if found.mask_patches is not None:
                covered.append(np.bincount(cells, found.mask_of(index).numpy().ravel()))
        self.strays, self.covered = (np.reshape(each, (-1, self.count)) for each in (strays, covered))
        self.explained = cache(self._explained)
        node_boxes = torch.from_numpy(np.stack([self._box(self.cells_of(node)) for node in tree.nodes]))
        self.likely_nodes = box_iou(self.boxes[:, None], node_boxes).argsort(1, descending=True)[:, :5].tolist()

    def cells_of(self, region: int) -> np.ndarray:
        packed = np.frombuffer(region.to_bytes(self.count // 8 + 1, "little"), np.uint8)
        return np.unpackbits(packed, count=self.count, bitorder="little").view(bool)

    def _box(self, inside: np.ndarray) -> np.ndarray:
        return np.concatenate([self.cell_boxes[inside, :2].min(0), self.cell_boxes[inside, 2:].max(0)]).astype(float)

    def _explained(self, region: int) -> _Explanation:
        inside, tree = self.cells_of(region), self.tree
        ends, area = inside[tree.edges].sum(1), float(self.areas[inside].sum())
        inner, outer = tree.levels[ends == 2].max(initial=0), tree.levels[ends == 1].min(initial=1)
        unknown, box, boxes = unknown_energy(area, tree.cells.size, inner, outer), self._box(inside), self.boxes.numpy()
        if not len(boxes):
            return _Explanation(unknown, UNKNOWN, unknown)
        overlaps = box_iou(torch.from_numpy(box), self.boxes).numpy()
        if len(self.covered):
            shared = self.covered[:, inside].sum(1)
            overlaps = np.sqrt(overlaps * shared / (area + self.covered.sum(1) - shared))
        fill = area / (np.prod(boxes[:, 2:] - boxes[:, :2], 1) * _TYPICAL_FILL + 1e-9)
        distances = np.linalg.norm(boxes.reshape(-1, 2, 2) - (box[:2] + box[2:]) / 2, axis=2).mean(1)
        per_pixel = self.costs - np.log(overlaps + 1e-30) + 2 * (fill - 1) ** 2 + 6 * distances / sum(tree.cells.shape)
        energies = area * per_pixel + self.strays[:, inside].sum(1)
        best = int(energies.argmin()) if energies.min() < unknown else UNKNOWN
        return _Explanation(min(unknown, float(energies.min())), best, unknown)

    def claims(self, regions: Regions) -> dict[int, int]:
        """The detection of each known region. If several want the same one, the region that gains most gets it."""
        known = {region: each for region in regions if (each := self.explained(region)).detection != UNKNOWN}
        winners: dict[int, int] = {}
        for region in sorted(known, key=lambda region: (known[region].energy - known[region].unknown, region)):
            winners.setdefault(known[region].detection, region)
        return {region: detection for detection, region in winners.items()}

    def energy(self, regions: Regions) -> float:
        claims = self.claims(regions)
        return sum(self.explained(each).energy if each in claims else self.explained(each).unknown for each in regions)

    def moved(self, regions: Regions, rng: np.random.Generator) -> Regions:
        """Propose a partition with one new region pasted over it, which splits or merges what was there."""
        known, kind = sorted(self.claims(regions)), rng.integers(4)
        if kind == 0 and self.likely_nodes:
            pasted = self.tree.nodes[rng.choice(self.likely_nodes[rng.integers(len(self.likely_nodes))])]
        elif kind <= 1:
            pasted = self.tree.nodes[rng.integers(len(self.tree.nodes))]
        else:
            choices = known if known and rng.random() < 0.7 else sorted(regions)
            pasted = choices[rng.integers(len(choices))]
            inside = self.cells_of(pasted)[self.tree.edges]
            if len(around := self.tree.edges[~inside & inside[:, ::-1]]):
                cell = 1 << int(rng.choice(around))
                pasted |= cell if kind == 2 else next(region for region in regions if region & cell)
        return frozenset(filter(None, [pasted, *(region & ~pasted for region in regions)]))
