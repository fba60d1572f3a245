"""What is found out about a model by trying it, once for each input shape: how to pad its input and read its output."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch.nn.functional as F
from torch import Tensor

from dubito.core.errors import DubitoError, ModelError
from dubito.core.modules import all_modules
from dubito.core.protocols import Task
from dubito.engines.forward import Forward
from dubito.engines.inspection import Inspection
from dubito.engines.margins import Margins, measure_margins, stride_of
from dubito.nn.model_list import ModelList

Result = TypeVar("Result")
Size = tuple[int, ...]

# The strides of convolutional networks, then that of patch-14 transformers.
_MULTIPLES = (32, 64, 128, 28)
# Its sides stay odd through five halvings, rounded up or down. A model that takes it needs no padding for larger ones.
_AWKWARD_SIZE = (161, 159)


@dataclass(frozen=True)
class Plan:
    """For inputs of one shape. The last three fields are those of ``Inspection``.

    Attributes:
        padded_size: The least size that the model takes without losing the edge of its map.
        margins: What the model's map lacks around that input.
        gives_maps: Whether its output is a map over the input. It has so many ``channels``.
    """

    padded_size: Size
    margins: Margins | None
    gives_maps: bool
    channels: int
    gives_probs: bool
    writes_weights: bool
    draws_numbers: bool

    def applied_to(self, forward: Forward) -> Forward:
        return replace(
            forward,
            images=padded(forward.images, self.padded_size),
            task=forward.task.after_activation() if self.gives_probs else forward.task,
            margins=self.margins,
            weights="copied" if self.writes_weights else "shared",
            one_by_one=self.draws_numbers,
        )


class Planner:
    """It keeps its plans until the model's layers change. Each method takes a pass with no noise."""

    def __init__(self) -> None:
        self._layers: tuple[type, ...] = ()
        self._plans: dict[Size, Plan] = {}
        self._taken: dict[Size, bool] = {}
        self._takes_any_size: bool | None = None

    def task(self, asked: Task) -> Task:
        """With what the model's last steps say about its output, once there has been a call."""
        return asked.after_activation() if (first := self._first_plan()) and first.gives_probs else asked

    def plan(self, plain: Forward) -> Plan:
        if (layers := tuple(map(type, all_modules(plain.model)))) != self._layers:
            self._layers, self._plans, self._taken, self._takes_any_size = layers, {}, {}, None
        plans, shape = self._plans, tuple(plain.images.shape[1:])
        if shape not in plans:
            first = self._first_plan()
            # A trial costs a pass, which a folder of images in all sizes would pay for each.
            if first and (not first.gives_maps or self._needs_no_padding(plain)):
                plans[shape] = replace(first, padded_size=shape[1:])
            else:
                plans[shape] = plan = self._tried(plain)
                plans.setdefault((shape[0], *plan.padded_size), plan)
        return plans[shape]

    def takes(self, plain: Forward) -> bool:
        """Whether the model runs on this shape, with padding if need be. A model of one fixed size takes no other."""
        if (shape := tuple(plain.images.shape[1:])) not in self._taken:
            self._taken[shape] = self._needs_no_padding(plain) or _runs(partial(self._tried, plain))
        return self._taken[shape]

    def _first_plan(self) -> Plan | None:
        return next(iter(list(self._plans.values())), None)

    def _needs_no_padding(self, plain: Forward) -> bool:
        images = plain.images
        if images.ndim != 4 or min(images.shape[2:]) < min(_AWKWARD_SIZE):
            return False
        if self._takes_any_size is None:
            awkward = replace(plain, images=images.new_zeros(1, images.shape[1], *_AWKWARD_SIZE))
            try:
                plan, map_size = _inspected(awkward)
                self._takes_any_size = not (plan.margins or _lost_edge(map_size, _AWKWARD_SIZE, any, 0.4))
            except DubitoError:
                self._takes_any_size = False
        return self._takes_any_size and not any(each.margins for each in list(self._plans.values()))

    def _tried(self, plain: Forward) -> Plan:
        """With the least padding that works. If none does, the first error is raised."""
        own, *larger = _paddings(plain.images)
        try:
            plan, map_size = on_one_image(_inspected, plain)
        except ModelError:
            if found := next(filter(None, (self._padded_plan(plain, size) for size in larger)), None):
                return found
            raise
        # A model that rounds its map gets one step of padding, if that brings the edge back.
        return (self._padded_plan(plain, larger[0]) if larger and _lost_edge(map_size, own) else None) or plan

    def _padded_plan(self, plain: Forward, size: Size) -> Plan | None:
        """None unless the model gives a whole map for the input padded to ``size``."""
        if (
            (known := self._plans.get((plain.images.shape[1], *size)))
            and known.gives_maps
            and known.padded_size == size
        ):
            return known
        try:
            plan, map_size = on_one_image(_inspected, replace(plain, images=padded(plain.images, size)))
        except ModelError:
            return None
        return plan if plan.gives_maps and not _lost_edge(map_size, size) else None


def padded(images: Tensor, size: Sequence[int]) -> Tensor:
    """At the far edges, by repeating the last pixels."""
    sides = reversed(list(zip(size, images.shape[2:], strict=True)))
    padding = [amount for new, old in sides for amount in (0, new - old)]
    return F.pad(images, padding, mode="replicate") if any(padding) else images


def on_one_image(work: Callable[[Forward], Result], forward: Forward) -> Result:
    """On the whole batch only for a model that cannot take a single image."""
    try:
        return work(forward.first_image())
    except ModelError:
        if len(forward.images) == 1:
            raise
        return work(forward)


def _runs(work: Callable[[], object]) -> bool:
    try:
        work()
    except ModelError:
        return False
    return True


def _paddings(images: Tensor) -> Iterator[Size]:
    multiples = (1, *_MULTIPLES) if images.ndim in (4, 5) and images.is_floating_point() else (1,)
    return iter(dict.fromkeys(tuple(side + -side % multiple for side in images.shape[2:]) for multiple in multiples))


def _lost_edge(map_size: Size, size: Size, over_axes: Callable[..., bool] = all, slack: float = 0.2) -> bool:
    """A map nearly the input's size was rounded by the strides; stretching it back would shift it."""
    return map_size not in ((), size) and over_axes(abs(m / n - 1) < slack for m, n in zip(map_size, size, strict=True))


def _inspected(plain: Forward) -> tuple[Plan, Size]:
    """The plan for this very input, and the size of the model's map if it gives one."""
    members = list(plain.model) if isinstance(plain.model, ModelList) else [plain.model]
    plain, seen = replace(plain, weights="detached"), [Inspection() for _ in members]
    output, *_ = [replace(plain, model=member)(0, each) for member, each in zip(members, seen, strict=True)]
    if len({each.gives_probs for each in seen}) > 1 and plain.task.after_activation() != plain.task:
        raise DubitoError(
            "Some models of the ensemble end in a sigmoid or softmax, and some do not; give models that agree."
        )
    if seen[0].gives_probs:
        plain.task.check_activation(output)
    writes_weights, margins = any(each.writes_weights for each in seen), None
    plain = replace(plain, weights="copied") if writes_weights else plain
    gives_maps = plain.task.is_dense(output.shape, plain.images.shape)
    if gives_maps and (margins := _margins(plain, output.shape[2:], seen[0].has_unpadded_layers)):
        output = replace(plain, margins=margins)(0)
    traits = seen[0].gives_probs, writes_weights, any(each.draws_numbers for each in seen)
    plan = Plan(tuple(plain.images.shape[2:]), margins, gives_maps, output.shape[1], *traits)
    return plan, tuple(output.shape[2:]) if gives_maps else ()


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
