"""What is found out about a model once, before its draws: how to read it, and where its noise goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, ModelError
from dubito.core.modules import all_modules
from dubito.core.protocols import Posterior, Task
from dubito.engines.forward import Forward
from dubito.engines.inspection import Inspection
from dubito.engines.margins import Margins, measure_margins, stride_of
from dubito.engines.sites import find_sites
from dubito.nn.model_list import ModelList
from dubito.posteriors.parts.masking import is_folded
from dubito.posteriors.point import PointEstimate

Result = TypeVar("Result")


@dataclass(frozen=True)
class _Traits:
    """Of a model whose modules are of these ``kinds``. See ``Inspection``."""

    kinds: tuple[type, ...]
    gives_probs: bool
    writes_weights: bool
    draws_numbers: bool
    has_margins: bool


class Planner:
    """All variants of a predictor share one."""

    def __init__(self) -> None:
        self._traits: _Traits | None = None
        self._margins: dict[torch.Size, Margins | None] = {}

    def task(self, asked: Task) -> Task:
        """With what the model's last steps say about its output, once there has been a call."""
        return asked.after_activation() if self._traits and self._traits.gives_probs else asked

    def planned(self, forward: Forward) -> Forward:
        """``forward``, with the care that its model needs."""
        kinds, size = tuple(map(type, all_modules(forward.model))), forward.images.shape[2:]
        if (
            (traits := self._traits) is None
            or traits.kinds != kinds
            or (traits.has_margins and size not in self._margins)
        ):
            found, margins = on_one_image(lambda each: _inspected(each, kinds), forward)
            self._margins = {size: margins} | (self._margins if traits and traits.kinds == kinds else {})
            self._traits = traits = replace(found, has_margins=any(self._margins.values()))
        return replace(
            forward,
            task=self.task(forward.task),
            margins=self._margins.get(size),
            weights="copied" if traits.writes_weights else "shared",
            one_by_one=traits.draws_numbers,
        )


class Placement:
    """Where the noise of ``posterior`` goes."""

    def __init__(self, forward: Forward, whole_batch: bool) -> None:
        def sites(candidate: Posterior) -> Sequence:
            each = replace(forward, posterior=candidate)
            return find_sites(each) if whole_batch else on_one_image(find_sites, each)

        self.posterior, self.placed = forward.posterior, forward.posterior.placed(forward.model, sites)
        self._is_folded: bool | None = None

    def applied_to(self, forward: Forward) -> Forward:
        forward = replace(forward, posterior=self.placed)
        if len(forward.images) == 1 or forward.one_by_one or not self.placed.masks_values:
            return forward
        if self._is_folded is None:
            try:
                self._is_folded = any(is_folded(site.noise) for site in find_sites(forward.first_image()))
            except ModelError:
                self._is_folded = False
        return replace(forward, one_by_one=self._is_folded)


def on_one_image(work: Callable[[Forward], Result], forward: Forward) -> Result:
    """On the whole batch only for a model that cannot take a single image."""
    try:
        return work(forward.first_image())
    except ModelError:
        if len(forward.images) == 1:
            raise
        return work(forward)


def _inspected(forward: Forward, kinds: tuple[type, ...]) -> tuple[_Traits, Margins | None]:
    members = list(forward.model) if isinstance(forward.model, ModelList) else [forward.model]
    plain, seen = replace(forward, posterior=PointEstimate(), weights="detached"), [Inspection() for _ in members]
    outputs = [replace(plain, model=member)(0, each) for member, each in zip(members, seen, strict=True)]
    if len({each.gives_probs for each in seen}) > 1 and forward.task.after_activation() != forward.task:
        raise DubitoError(
            "Some models of the ensemble end in a sigmoid or softmax, and some do not; give models that agree."
        )
    if seen[0].gives_probs:
        forward.task.check_activation(outputs[0])
    writes_weights, margins = any(each.writes_weights for each in seen), None
    if forward.task.is_dense(outputs[0].shape, forward.images.shape):
        margins = _margins(
            replace(plain, weights="copied" if writes_weights else "detached"),
            outputs[0].shape[2:],
            seen[0].has_unpadded_layers,
        )
    draws_numbers = any(each.draws_numbers for each in seen)
    return _Traits(kinds, seen[0].gives_probs, writes_weights, draws_numbers, bool(margins)), margins


def _margins(plain: Forward, map_size: Sequence[int], has_unpadded_layers: bool) -> Margins | None:
    size, other_sizes_run = plain.images.shape[2:], []

    def map_size_for(other: Sequence[int]) -> Sequence[int] | None:
        blank: Tensor = plain.images.new_zeros(*plain.images.shape[:2], *other)
        try:
            other_sizes_run.append(replace(plain, images=blank)(0).shape[2:])
        except DubitoError:
            return None
        return other_sizes_run[-1]

    margins = measure_margins(size, map_size, map_size_for)
    if has_unpadded_layers and not other_sizes_run and not stride_of(size, map_size):
        raise DubitoError(
            f"The model gives a map of {tuple(map_size)} for an input of {tuple(size)}, has convolutions without "
            "padding and takes no other size, so where its map lies is unclear; make the model pad its map to the "
            "input's size if it covers only the middle, and resize it if it covers all."
        )
    return margins
