"""A small network from the features of each patch to maps that are finer than the patches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.calibration.network import Schedule, SmallNetwork
from dubito.core.maps import resized
from dubito.core.records import record
from dubito.core.seeds import generator
from dubito.optim.descent import minimise

SCHEDULE = Schedule(hidden=192, steps=1200, batch_size=768, learning_rate=4e-3)
_MOST_EPOCHS, _CROP, _DROPOUT, _DECAY = 60, 8, 0.2, 0.05

Loss = Callable[[Tensor, Tensor], Tensor]
"""The mean loss of (N, K, h, w) outputs against such targets."""


@record("patch_probe")
@dataclass(frozen=True)
class Probe:
    """Each patch gives one value that is interpolated, and a correction for each of its ``cells`` x ``cells`` parts."""

    network: SmallNetwork
    cells: int

    def __call__(self, patches: Tensor) -> Tensor:
        """(N, K, h x cells, w x cells) for (N, h, w, D)."""
        outputs = self.network(patches).movedim(-1, 1)
        if self.cells == 1:
            return outputs
        count = outputs.shape[1] // (1 + self.cells**2)
        fine = F.pixel_shuffle(outputs[:, count:], self.cells)
        return (fine + resized(outputs[:, :count], fine.shape[2:])).contiguous()


def cells_for(outputs: int) -> int:
    """Along one side of a patch. With many outputs there are fewer, which bounds memory and time."""
    return 4 if outputs <= 24 else 2 if outputs <= 100 else 1


@torch.inference_mode(False)
@torch.enable_grad()
def fit_probe(features: Sequence[Tensor], targets: Sequence[Tensor], loss: Loss, effort: int = 1) -> Probe:
    """From each picture's (h, w, D) features and its (K, h x cells, w x cells) targets, on random crops.

    Args:
        effort: A factor on the number of steps.
    """
    rng, (outputs, height, _), width = generator(0), targets[0].shape, features[0].shape[-1]
    cells, crop = height // len(features[0]), [min(_CROP, *(each.shape[axis] for each in features)) for axis in (0, 1)]
    some = torch.cat([each.flatten(0, 1)[::7] for each in features[:: 1 + len(features) // 2000]]).float()
    mean, std = some.mean(0), some.std(0, correction=0)
    std = std.clamp(min=0.25 * float(std.mean()) + 1e-6)
    blank = SmallNetwork.blank(width, SCHEDULE.hidden, outputs * (1 + cells**2 * (cells > 1)), rng)
    probe, count = Probe(replace(blank, is_rectified=True), cells), max(1, SCHEDULE.batch_size // (crop[0] * crop[1]))
    count, patches = min(count, 256), sum(each.shape[:2].numel() for each in features)
    steps = min(effort * SCHEDULE.steps, max(SCHEDULE.steps // 6, _MOST_EPOCHS * patches // SCHEDULE.batch_size))
    # Windows of one table serve as dropout masks, since drawing each anew would take longer than its step.
    masks = torch.from_numpy(rng.random((4 * SCHEDULE.batch_size + 64, width), np.float32) > _DROPOUT)
    masks = masks / (1 - _DROPOUT) / std

    def crops() -> Iterator[tuple[Tensor, Tensor]]:
        for index in rng.integers(len(features), size=count):
            top, left = (_start(own, side, rng) for own, side in zip(features[index].shape, crop, strict=False))
            rows, columns = slice(top * cells, (top + crop[0]) * cells), slice(left * cells, (left + crop[1]) * cells)
            yield features[index][top : top + crop[0], left : left + crop[1]], targets[index][:, rows, columns]

    def loss_of(_: int) -> Tensor:
        given, wanted = (torch.stack(each).float() for each in zip(*crops(), strict=True))
        kept = masks[rng.integers(3 * SCHEDULE.batch_size) :][: given.shape[:3].numel()]
        return loss(probe(given.sub_(mean).mul_(kept.view_as(given))), wanted)

    optimizer = torch.optim.AdamW(blank.tensors, SCHEDULE.learning_rate, weight_decay=_DECAY)
    minimise(optimizer, range(steps), loss_of, "the observer's probe", steps)
    return Probe(probe.network.for_raw_rows(mean, std), cells)


def _start(length: int, side: int, rng: np.random.Generator) -> int:
    """Reaching past the ends keeps the edges from being rare in crops."""
    return min(max(int(rng.integers(-side // 2, length - side // 2 + 1)), 0), length - side)
