"""Boxes, as (N, 4) x1, y1, x2, y2 with exclusive ends, and the mask patches that are stretched over them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def box_sides(boxes: Tensor) -> Tensor:
    """(N, 4) width, height, width, height: the size that each coordinate runs along."""
    sides = boxes[..., 2:] - boxes[..., :2]
    return torch.cat([sides, sides], -1)


def corners_of(centres_and_sides: Tensor) -> Tensor:
    centres, sides = centres_and_sides.chunk(2, -1)
    return torch.cat([centres - sides / 2, centres + sides / 2], -1)


def shared_areas(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes that broadcast together."""
    overlap = torch.minimum(first[..., 2:], second[..., 2:]) - torch.maximum(first[..., :2], second[..., :2])
    return overlap.clamp(min=0).prod(-1)


def box_iou(first: Tensor, second: Tensor) -> Tensor:
    """Of boxes that broadcast together: ``first[:, None]`` gives every pair. Boxes with no area have 0."""
    shared = shared_areas(first, second)
    return shared / (shared_areas(first, first) + shared_areas(second, second) - shared).clamp(min=1e-20)


def mask_iou(first: Tensor, second: Tensor) -> Tensor:
    """Over the last two axes. Two empty masks agree."""
    union = (first | second).sum((-2, -1))
    return ((first & second).sum((-2, -1)) / union.clamp(min=1)).where(union > 0, 1)


def frame_of(size: Sequence[int]) -> Tensor:
    """What each coordinate runs up to, in an image of (H, W) ``size``."""
    return torch.tensor([size[1], size[0], size[1], size[0]], dtype=torch.float32)


def coverage_of(boxes: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The (N, h) and (N, w) shares of each row and column of a map that lie in boxes, given as shares of the image."""

    def along(axis: int, cells: int) -> Tensor:
        starts, (low, high) = torch.arange(cells).to(boxes), (boxes[:, axis::2, None] * cells).unbind(1)
        return (high.minimum(starts + 1) - low.maximum(starts)).clamp(min=0)

    return along(1, size[0]), along(0, size[1])


def moved_patches(patches: Tensor, boxes: Tensor, windows: Tensor, size: Sequence[int]) -> Tensor:
    """(N, h, w) patches that cover ``boxes``, as seen in ``windows`` of (H, W) ``size``. Around a patch is 0."""

    def weights(axis: int, cells: int, new_cells: int) -> Tensor:
        steps = (torch.arange(new_cells).to(patches) + 0.5) / new_cells
        places = windows[:, axis, None] + steps * box_sides(windows)[:, axis, None]
        in_cells = (places - boxes[:, axis, None]) / box_sides(boxes)[:, axis, None].clamp(min=1e-12) * cells - 0.5
        return (1 - (in_cells[:, :, None] - torch.arange(cells).to(patches)).abs()).clamp(min=0)

    boxes, windows = boxes.to(patches), windows.to(patches)
    return weights(1, patches.shape[1], size[0]) @ patches @ weights(0, patches.shape[2], size[1]).mT
