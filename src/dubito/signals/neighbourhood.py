"""What the rest of a map says about each cell. Errors gather at edges, in small regions and in unsure images."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from dubito.core.evidence import MOST_CLASSES, Cells, Evidence, error_log_odds, soft_log
from dubito.core.maps import pooled, resized
from dubito.core.protocols import Signal
from dubito.core.records import record

_SIDES = (2, 4, 16)  # in cells


@record("neighbourhood")
@dataclass(frozen=True)
class Neighbourhood(Signal):
    """It reads only the prediction, so there is nothing to fit."""

    name: ClassVar[str] = "neighbourhood"
    hooks = ()

    def risk_inputs(self, cells: Cells, evidence: Evidence) -> dict[str, Tensor]:
        is_map = cells.probs.ndim > 2
        return {
            "neighbourhood": _surroundings(cells) if is_map else cells.nothing,
            "image_entropies": soft_log(cells.image_mean(cells.entropies)),
            "place_in_image": _place_in_image(cells) if is_map else cells.nothing,
        }


def _surroundings(cells: Cells) -> Tensor:
    """How well they agree with the cell and how unsure they are, and for the widest, which classes they hold."""
    inputs, classes, around = [], cells.probs.shape[1], torch.cat([cells.probs, cells.entropies], 1)
    for side in _SIDES:
        smooth = resized(pooled(around, side), around.shape[2:])
        inputs += [error_log_odds(smooth.gather(1, cells.labels)), soft_log(smooth[:, classes:])]
    return torch.cat([*inputs, smooth[:, :classes].sqrt()] if classes <= MOST_CLASSES else inputs, 1)


def _place_in_image(cells: Cells) -> Tensor:
    """How large and how unsure the cell's class is in the whole image, and how high up the cell lies."""
    probs, labels, total = cells.probs, cells.labels, cells.entropies[:, 0]
    flat = labels.flatten(1)
    areas, entropies = (
        probs.new_zeros(probs.shape[:2]).scatter_add_(1, flat, each.flatten(1) / flat.shape[1])
        for each in (torch.ones_like(total), total)
    )
    of_class = [soft_log(each).gather(1, flat).view_as(labels) for each in (areas, entropies / (areas + 1e-6))]
    height = torch.linspace(-1, 1, probs.shape[2]).to(probs).view(1, 1, -1, *[1] * (probs.ndim - 3))
    return torch.cat([*of_class, height.expand_as(labels)], 1)
