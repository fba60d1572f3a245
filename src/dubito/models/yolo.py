"""Gaussian YOLOv3 (Choi et al., 2019): an anchor detector that predicts the noise of each box."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.boxes import box_iou, box_sides, corners_of
from dubito.models.encoders import channels_first, create_encoder
from dubito.models.light_fpn import conv_block, resized_like
from dubito.nn.losses import gaussian_nll

ANCHORS = ((10, 13), (16, 30), (33, 23), (30, 61), (62, 45), (59, 119), (116, 90), (156, 198), (373, 326))
_LEAST_STD, _IGNORED_IOU = 0.01, 0.5


class GaussianYOLO(nn.Module):
    """Three scales with three anchors each, on any timm encoder.

    It returns a dict of (B, N, ·) ``boxes`` in pixels, ``box_stds`` of their centre and size, and ``probs``: objectness
    times class score times one less the mean standard deviation in encoded units. ``raw`` and ``cells`` serve ``loss``.

    Args:
        anchors: Nine (width, height) in pixels, the smallest first.
        fine: Use the encoder's levels at a 4th to a 16th of the input's size, not an 8th to a 32nd: for small objects.
        gaussian: If false, there are no standard deviations, and boxes are trained by squared error.
    """

    def __init__(
        self,
        encoder: str,
        num_classes: int,
        anchors: Sequence[Sequence[float]] = ANCHORS,
        fine: bool = False,
        gaussian: bool = True,
        width: int = 64,
        rate: float = 0.1,
        pretrained: bool = False,
    ) -> None:
        super().__init__()
        self.encoder, channels, source = create_encoder(encoder, 3 + fine, pretrained)
        anchors = [list(map(float, each)) for each in anchors]
        self.config: dict[str, Any] = {"encoder": source, "num_classes": num_classes, "anchors": anchors}
        self.config |= {"fine": fine, "gaussian": gaussian, "width": width, "rate": rate}
        self.laterals = nn.ModuleList(conv_block(each, width, 1) for each in channels)
        self.blends = nn.ModuleList(conv_block(width, width, 3) for _ in range(3))
        self.dropout = nn.Dropout2d(rate)
        self.classifier = nn.ModuleList(nn.Conv2d(width, 3 * (9 + num_classes), 1) for _ in range(3))
        for layer in self.classifier:
            layer.get_parameter("bias").data.view(3, -1)[:, 8] = -5  # nearly every anchor holds no object

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        encoded = channels_first(self.encoder, self.encoder(images))
        levels = [lateral(maps) for lateral, maps in zip(self.laterals, encoded, strict=True)]
        for scale in (2, 1, 0):
            coarser = resized_like(levels[scale + 1], levels[scale]) if scale + 1 < len(levels) else 0
            levels[scale] = self.blends[scale](levels[scale] + coarser)
        maps = [layer(self.dropout(features)) for layer, features in zip(self.classifier, levels, strict=False)]
        by_anchor = [each.permute(0, 2, 3, 1).reshape(len(images), -1, each.shape[1] // 3) for each in maps]
        grids = [self._cells(scale, each.shape[2:], images.shape[2:]) for scale, each in enumerate(maps)]
        raw = torch.cat(by_anchor, 1).float()
        cells = torch.cat(grids).to(raw)
        places, strides, anchors = cells[:, :2], cells[:, 2:4], cells[:, 4:6]
        sides, stds = anchors * raw[..., 2:4].clamp(max=8).exp(), _stds(raw) * self.config["gaussian"]
        return {
            "boxes": corners_of(torch.cat([(places + raw[..., :2].sigmoid()) * strides, sides], 2)),
            "box_stds": stds * torch.cat([strides.expand_as(sides), sides], 2),
            "probs": raw[..., 8:9].sigmoid() * raw[..., 9:].sigmoid() * (1 - stds.mean(2, keepdim=True)),
            "raw": raw,
            "cells": cells,
        }

    def _cells(self, scale: int, grid: Sequence[int], size: Sequence[int]) -> Tensor:
        """For each prediction: its cell's x, y, width and height, then its anchor's width, height and number."""
        rows, columns, numbers = torch.cartesian_prod(*map(torch.arange, (*grid, 3))).T
        strides = torch.tensor([size[1] / grid[1], size[0] / grid[0]]).expand(len(rows), 2)
        anchors = torch.tensor(self.config["anchors"])[3 * scale + numbers]
        return torch.cat([torch.stack([columns, rows], 1), strides, anchors, 3 * scale + numbers[:, None]], 1)

    def loss(self, output: dict[str, Tensor], boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the summed loss and the number of objects. ``boxes`` are (B, M, 5): corners and class, or NaN."""
        raw, cells = output["raw"], output["cells"]
        images, slots = boxes[..., 0].isfinite().nonzero().T
        truth, labels = boxes[images, slots, :4], boxes[images, slots, 4].long()
        sides, centres = box_sides(truth)[:, :2].clamp(min=1), (truth[:, :2] + truth[:, 2:]) / 2
        shapes = F.pad(raw.new_tensor(self.config["anchors"]), (2, 0))
        numbers = box_iou(F.pad(sides, (2, 0))[:, None], shapes).argmax(1)
        # Each anchor's first prediction says how large its cells are, and its last how many there are.
        first, last = torch.stack([(cells[:, 6] == n).nonzero()[[0, -1], 0] for n in range(9)])[numbers].T
        places = (centres / cells[first, 2:4]).floor().clamp(min=0).minimum(cells[last, :2])
        positives = first + 3 * (places[:, 1] * (cells[last, 0] + 1) + places[:, 0]).long()
        chosen = raw[images, positives]
        targets = torch.cat([centres / cells[first, 2:4] - places, (sides / cells[first, 4:6]).log()], 1)
        means = torch.cat([chosen[:, :2].sigmoid(), chosen[:, 2:4]], 1)
        shares = sides.prod(1) / ((cells[last, :2] + 1) * cells[last, 2:4]).prod(1)
        of_boxes = box_loss(means, _stds(chosen) if self.config["gaussian"] else None, targets, shares)
        # A prediction that overlaps an object well, but was not assigned to it, is not trained as background.
        pairs = zip(output["boxes"].detach(), boxes, strict=True)
        overlaps = (box_iou(found[:, None], own[own[:, 0].isfinite(), :4]) for found, own in pairs)
        is_clear = torch.stack([(each <= _IGNORED_IOU).all(1) for each in overlaps])
        is_object = torch.zeros_like(is_clear).index_put_((images, positives), is_clear.new_ones(()))
        counted = (is_clear | is_object).float()
        of_objects = F.binary_cross_entropy_with_logits(raw[..., 8], is_object.float(), counted, reduction="sum")
        classes = labels[:, None] == torch.arange(chosen.shape[1] - 9, device=labels.device)
        of_classes = F.binary_cross_entropy_with_logits(chosen[:, 9:], classes.float(), reduction="sum")
        return of_boxes + of_objects + of_classes, raw.new_tensor(len(truth))


def box_loss(means: Tensor, stds: Tensor | None, targets: Tensor, shares: Tensor) -> Tensor:
    """The loss of (N, 4) encoded boxes. One that covers a smaller share of its image weighs more."""
    each = (means - targets).square() * 10 if stds is None else gaussian_nll(means, 2 * stds.log(), targets)
    return ((2 - shares[:, None]) / 2 * each).sum()


def _stds(raw: Tensor) -> Tensor:
    return _LEAST_STD + (1 - _LEAST_STD) * raw[..., 4:8].sigmoid()


def fitted_anchors(sides: Tensor) -> list[list[float]]:
    """Nine anchors for objects of (N, 2) widths and heights, by k-means on their logs."""
    logs = sides.clamp(min=2).log()
    centres = logs[logs.sum(1).argsort()[((torch.arange(9) + 0.5) / 9 * len(logs)).long()]]
    for _ in range(30):
        nearest = torch.cdist(logs, centres).argmin(1)
        centres = torch.stack([logs[nearest == n].mean(0) if (nearest == n).any() else centres[n] for n in range(9)])
    return centres[centres.sum(1).argsort()].exp().tolist()
