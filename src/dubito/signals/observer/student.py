"""A head on the model's own features that imitates the observer, so that it needs no second network."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from dubito.core.evidence import Observation
from dubito.core.links import Link
from dubito.core.maps import has_aspect, lengths, resized
from dubito.core.records import record
from dubito.engines.hooks import FeatureHook
from dubito.signals.density import narrowed
from dubito.signals.observer.probe import Probe
from dubito.signals.observer.slices import Slicing

_WIDEST, _MOST_PATCHES, _POOLED_SIDE = 192, 2048, 2
_NOVELTY_UNIT = 3.0

Features = Mapping[FeatureHook, Tensor]


@record("observer_student")
@dataclass(frozen=True)
class Student:
    """Its ``probe`` gives the outputs for the teacher's ``link``, if that has one, and then the novelty."""

    hooks: Sequence[FeatureHook]
    probe: Probe
    link: Link | None
    gives_maps: bool

    def __call__(self, features: Features, slicing: Slicing) -> Observation:
        outputs = self.probe(inputs_of(features, self.hooks, slicing, self.gives_maps))
        outputs = slicing.joined(outputs) if self.gives_maps else outputs[..., 0, 0]
        return Observation(self.link.answers(outputs[:, :-1]) if self.link else None, outputs[:, -1:] * _NOVELTY_UNIT)


def readable_hooks(features: Features, size: Sequence[int], gives_maps: bool) -> list[FeatureHook]:
    """For maps, the student can read only features that lie over the input of that ``size``."""
    return [
        hook
        for hook, each in features.items()
        if not gives_maps or (each.ndim == len(size) + 2 and has_aspect(each.shape[2:], size))
    ]


def inputs_of(features: Features, hooks: Sequence[FeatureHook], slicing: Slicing, gives_maps: bool) -> Tensor:
    """(N, h, w, D) on the finer of the encoder's grids, or with h = w = 1 for an answer to the whole image."""
    if not gives_maps:
        return torch.cat([_vectors(features[hook]) for hook in hooks], 1)[:, None, None]
    maps = [slicing.cut(features[hook]) for hook in hooks]
    grid = sorted((each.shape[2:] for each in maps), key=math.prod)[:2][-1]
    shrink = math.ceil(math.sqrt(grid.numel() / _MOST_PATCHES))
    return torch.cat([_directions(_on_grid(each, [-(-side // shrink) for side in grid])) for each in maps], -1)


def targets_of(observation: Observation, slicing: Slicing, size: Sequence[int]) -> Tensor:
    """(N, K + 1, h, w): what the student should give. An empty ``size`` is for an answer to the whole image."""
    parts = [each for each in (observation.answers, observation.novelty / _NOVELTY_UNIT) if each is not None]
    if size:
        return torch.cat([resized(slicing.cut(each), size) for each in parts], 1)
    return torch.cat([each.reshape(*each.shape[:2], -1).mean(2) for each in parts], 1)[..., None, None]


def imitation_loss(link: Link | None, outputs: Tensor, targets: Tensor) -> Tensor:
    novelty = F.smooth_l1_loss(outputs[:, -1], targets[:, -1])
    return 2 * novelty + link.loss(outputs[:, :-1], targets[:, :-1]) if link else novelty


def _on_grid(maps: Tensor, grid: Sequence[int]) -> Tensor:
    side = min(own // new for own, new in zip(maps.shape[2:], grid, strict=True))
    return resized(F.avg_pool2d(maps, side) if side > 1 else maps, grid).movedim(1, -1)


def _directions(rows: Tensor) -> Tensor:
    """With the logarithm of their length, since unfamiliar input often gives weak features."""
    rows = narrowed(rows, _WIDEST)
    length = lengths(rows, -1) + 1e-6
    return torch.cat([rows * (math.sqrt(rows.shape[-1]) / length), length.log()], -1)


def _vectors(features: Tensor) -> Tensor:
    if features.ndim == 4:
        return _directions(F.adaptive_avg_pool2d(features, _POOLED_SIDE).movedim(1, -1)).flatten(1)
    return _directions(features.reshape(*features.shape[:2], -1).mean(2))
