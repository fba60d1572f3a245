"""The Summary of detections: each draw's objects are matched to those seen so far, and added to their sums."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.boxes import box_iou, box_sides, mask_iou, moved_patches
from dubito.core.errors import DubitoError
from dubito.core.maps import Maps
from dubito.core.objects import ObjectPrediction
from dubito.core.summary import ClassSummary

PATCH = 28
_WINDOW_CELLS, _WINDOW_MARGIN = 42, 0.25  # of a box's size, on each side
_KEPT_DRAWS = 64  # for the spatial score, which needs each member beside the final mean
# From the centre's x and y, the width and the height, to the corners.
_TO_CORNERS = torch.tensor([[1, 0, -0.5, 0], [0, 1, 0, -0.5], [1, 0, 0.5, 0], [0, 1, 0, 0.5]], dtype=torch.float64)


@dataclass(frozen=True)
class Candidates:
    """What a detector gives, as (..., N, ·) rows. Lengths are shares of the image's width and height.

    Attributes:
        stds: Of the centre's x and y, the width and the height; 0 where the model predicts none.
        probs: For each class. They sum to at most 1.
        masks: Flat PATCH x PATCH probabilities over the box, or none.
    """

    boxes: Tensor
    stds: Tensor
    probs: Tensor
    masks: Tensor

    @classmethod
    def of(cls, boxes: Tensor, probs: Tensor, stds: Tensor | None = None, masks: Tensor | None = None) -> Self:
        return cls(boxes, boxes * 0 if stds is None else stds, probs, boxes[..., :0] if masks is None else masks)

    @classmethod
    def from_table(cls, table: Tensor, has_masks: bool) -> Self:
        mask_size = PATCH**2 * has_masks
        return cls(*table.mT.split([4, 4, table.shape[-2] - 8 - mask_size, mask_size], -1))

    def table(self) -> Tensor:
        """(..., K, N): one tensor, which engines handle like any other output."""
        return torch.cat([self.boxes, self.stds, self.probs, self.masks], -1).mT

    def only(self, kept: Tensor) -> "Candidates":
        return Candidates(self.boxes[kept], self.stds[kept], self.probs[kept], self.masks[kept])


@dataclass
class _Sums:
    """For each observation of one image, over the draws that found it."""

    members: Tensor
    probs: Tensor
    entropy: Tensor
    boxes: Tensor
    box_products: Tensor
    masks: Tensor


class _Observations:
    def __init__(self, classes: int, has_masks: bool, least_iou: float) -> None:
        self.least_iou, self.has_masks = least_iou, has_masks
        shapes = [(), (classes + 1,), (), (4,), (4, 4), (_WINDOW_CELLS * has_masks,) * 2]
        self.sums = _Sums(*(torch.zeros(0, *shape, dtype=torch.float64) for shape in shapes))
        self.sums.masks, self.windows = self.sums.masks.float(), torch.zeros(0, 4)
        self.kept: list[tuple[Tensor, Tensor]] = []

    def add(self, found: Candidates) -> None:
        places, masks = self._matched(found)
        if (is_new := places < 0).any():
            places[is_new] = torch.arange(int(is_new.sum())) + len(self.windows)
            margins = _WINDOW_MARGIN * box_sides(found.boxes[is_new]) * torch.tensor([-1, -1, 1, 1])
            self.windows = torch.cat([self.windows, found.boxes[is_new] + margins])
            masks[is_new] = self._in_windows(found.only(is_new), places[is_new])
        probs, boxes = found.probs.double(), found.boxes.double()
        probs = torch.cat([probs, (1 - probs.sum(1, keepdim=True)).clamp(min=0)], 1)
        noise = _TO_CORNERS * found.stds.double().square()[:, None] @ _TO_CORNERS.T
        products = boxes[:, :, None] * boxes[:, None] + noise
        terms = _Sums(torch.ones_like(boxes[:, 0]), probs, torch.special.entr(probs).sum(1), boxes, products, masks)
        for name in (each.name for each in fields(terms)):
            sums = getattr(self.sums, name)
            if len(sums) < len(self.windows):
                sums = torch.cat([sums, sums.new_zeros(len(self.windows) - len(sums), *sums.shape[1:])])
            setattr(self.sums, name, sums.index_add_(0, places, getattr(terms, name)))
        if len(self.kept) < _KEPT_DRAWS:
            self.kept.append((places, masks >= 0.5 if self.has_masks else boxes))

    def _matched(self, found: Candidates) -> tuple[Tensor, Tensor]:
        """Each one's observation, or -1, with at most one for each; and its mask in that observation's window."""
        from scipy.optimize import linear_sum_assignment

        members = self.sums.members
        overlaps = box_iou(found.boxes[:, None].double(), self.sums.boxes / members[:, None])
        # Classes only settle ties, as between two guesses at one object.
        alike = found.probs.double() @ (self.sums.probs[:, :-1] / members[:, None]).T
        gains = (overlaps + 0.1 * alike) * (overlaps >= self.least_iou)
        rows, columns = map(torch.from_numpy, linear_sum_assignment(gains, maximize=True))
        rows, columns = (each[gains[rows, columns] > 0] for each in (rows, columns))
        masks = torch.zeros(len(found.boxes), *self.sums.masks.shape[1:])
        masks[rows] = self._in_windows(found.only(rows), columns)
        agree = mask_iou(masks[rows] >= 0.5, self.sums.masks[columns] >= members[columns, None, None] / 2)
        places = torch.full([len(found.boxes)], -1)
        places[rows] = columns.where(agree >= self.least_iou, -1)
        return places, masks

    def _in_windows(self, found: Candidates, places: Tensor) -> Tensor:
        if not self.has_masks:
            return torch.zeros(len(places), 0, 0)
        patches = found.masks.reshape(-1, PATCH, PATCH)
        return moved_patches(patches, found.boxes, self.windows[places], self.sums.masks.shape[1:])

    def described(self, draws: int) -> dict[str, Tensor]:
        """The fields of an ``ObjectPrediction``."""
        sums, members = self.sums, self.sums.members
        boxes, masks = sums.boxes / members[:, None], sums.masks / members[:, None, None].float()
        overlaps, counted = torch.zeros_like(members), torch.zeros_like(members)
        for places, each in self.kept:
            found = mask_iou(each, masks[places] >= 0.5) if self.has_masks else box_iou(each, boxes[places])
            overlaps[places], counted[places] = overlaps[places] + found, counted[places] + 1
        missed = F.pad((draws - members)[:, None], (sums.probs.shape[1] - 1, 0))
        classes = ClassSummary.of_sums(sums.probs + missed, sums.entropy[:, None], draws).result()
        covariance = sums.box_products / members[:, None, None] - boxes[:, :, None] * boxes[:, None]
        described = {"probs": classes.probs[:, :-1], "aleatoric": classes.aleatoric, "epistemic": classes.epistemic}
        # What rounding leaves of the difference must not make a hard box a soft one.
        described |= {"boxes": boxes, "box_covariance": covariance.where(covariance.abs() > 1e-13, 0)}
        described |= {"semantic": sums.probs[:, :-1].amax(1) / members, "count": members / draws}
        described |= {"spatial": (overlaps / counted).nan_to_num(1)}
        return described | ({"mask_patches": masks, "mask_windows": self.windows} if self.has_masks else {})


class ObjectSummary:
    """From (S, B, K, N) tables. ``chosen`` picks the detections among one draw's candidates for one image."""

    def __init__(
        self, like: Maps, has_masks: bool, least_iou: float, least_score: float, chosen: Callable[[Candidates], Tensor]
    ) -> None:
        self.weight, self.has_masks, self.least_score, self.chosen = 0.0, has_masks, least_score, chosen
        self.centre, self.predicts_spread = like.like(), False
        classes = Candidates.from_table(like.values, has_masks).probs.shape[-1]
        self.images = [_Observations(classes, has_masks, least_iou) for _ in range(like.shape[1])]

    def add(self, draws: Maps) -> None:
        for tables in draws.values.float():
            for observations, table in zip(self.images, tables, strict=True):
                candidates = Candidates.from_table(table, self.has_masks)
                found = candidates.only(self.chosen(candidates))
                found = Candidates(
                    found.boxes.clamp(0, 1).cpu(), found.stds.cpu(), found.probs.cpu(), found.masks.cpu()
                )
                self.predicts_spread |= bool(found.stds.any())
                observations.add(found)
        self.weight += len(draws.values)

    def result(self) -> ObjectPrediction:
        parts = []
        for image, observations in enumerate(self.images):
            described = observations.described(int(self.weight))
            scores, order = described["probs"].amax(1).sort(descending=True, stable=True)
            order = order[scores >= self.least_score]
            parts.append(
                {name: each[order].float() for name, each in described.items()} | {"images": order * 0 + image}
            )
        joined = {name: torch.cat([part[name] for part in parts]).to(self.centre.device) for name in parts[0]}
        return ObjectPrediction(batch_size=len(parts), predicts_spread=self.predicts_spread, **joined)  # type: ignore[arg-type]

    def _over_time(self, *_: object) -> None:
        raise DubitoError("Objects are not smoothed over time; use smooth='none'.")

    merge = decay = warp = blend = _over_time
