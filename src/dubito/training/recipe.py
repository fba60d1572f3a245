"""Everything that decides how a model is trained."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from dubito.core.errors import DubitoError
from dubito.tasks.objectives.base import Objective

_PUBLISHED = {"optimizer": "sgd", "batch_size": 4, "weight_decay": 5e-4, "balance": True, "augment": False}
PRESETS: dict[str, dict[str, Any]] = {
    "segnet": _PUBLISHED | {"learning_rate": 1e-3, "steps": 60_000},
    "segnet_basic": _PUBLISHED | {"learning_rate": 0.1, "steps": 10_000},
}


def _is_count(value: Any) -> bool:
    return isinstance(value, Integral) and int(value) > 0


def _is_weight(value: Any) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _is_positive(value: Any) -> bool:
    return _is_weight(value) and value > 0


def _is_pair(value: Any, holds: Callable[[Any], bool]) -> bool:
    return isinstance(value, Sized) and isinstance(value, Iterable) and len(value) == 2 and all(map(holds, value))


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(("epochs", "batch_size"), (_is_count, "a whole number above 0")),
    **dict.fromkeys(("weight_decay", "overlap"), (_is_weight, "a number of at least 0")),
    **dict.fromkeys(("focus", "settle"), (lambda value: _is_weight(value) and value <= 1, "a share from 0 to 1")),
    "steps": (lambda value: value is None or _is_count(value), "a whole number above 0"),
    "learning_rate": (_is_positive, "a number above 0"),
    "seed": (lambda value: isinstance(value, Integral), "a whole number"),
    "crop": (lambda value: value is None or _is_pair(value, _is_count), "(height, width) in pixels"),
    "zoom": (lambda value: _is_pair(value, _is_positive) and value[0] <= value[1], "(least, most), such as (0.8, 1.2)"),
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Each task's ``Objective`` changes some of these defaults.

    Attributes:
        steps: In place of ``epochs``.
        batch_size: For each process.
        optimizer: ``"adamw"`` warms up, follows a cosine, and trains ``encoder`` at a quarter of the rate. ``"sgd"``
            has momentum 0.9 and a constant rate.
        frozen: Names or patterns of modules that stay as they are, their statistics too.
        precision: ``"auto"`` is mixed where the hardware has it; or ``"float32"`` or ``"bfloat16"``.
        augment: Random views and light. Without it, ``crop``, ``zoom``, ``flip`` and ``focus`` do nothing.
        crop: The size of a view, at most. By default the working size.
        focus: The share of views that are put over a rare class.
        settle: The last share of the steps, which sees whole images at nearly their own scale, as prediction will.
        depth: The maps of a regression are distances from the camera, which a zoom divides and a mirror keeps.
        balance: Weigh classes by the median frequency over their own.
        overlap: The weight of the soft IoU loss, beside the cross-entropy.
        task_weights: Fixed weights for the heads of a multi-task model. By default they are learned.
    """

    epochs: int = 40
    steps: int | None = None
    batch_size: int = 8
    learning_rate: float = 4e-3
    weight_decay: float = 0.05
    optimizer: str = "adamw"
    frozen: Sequence[str] = ()
    precision: str = "auto"
    seed: int = 0
    augment: bool = True
    crop: tuple[int, int] | None = None
    zoom: tuple[float, float] = (1.0, 1.0)
    flip: bool = True
    focus: float = 0.0
    settle: float = 0.0
    depth: bool = False
    balance: bool = False
    overlap: float = 0.0
    task_weights: Mapping[str, float] | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("optimizer", ("adamw", "sgd")), ("precision", ("auto", "float32", "bfloat16"))):
            if getattr(self, name) not in allowed:
                raise DubitoError(f"{name} is {getattr(self, name)!r}; use {' or '.join(map(repr, allowed))}.")
        for name, (holds, wanted) in _RULES.items():
            if not holds(value := getattr(self, name)):
                raise DubitoError(f"{name} is {value!r}; give {wanted}.")

    def rate_at(self, step: int, total: int) -> float:
        """As a share of the learning rate."""
        if self.optimizer == "sgd":
            return 1.0
        return min(1.0, (step + 1) / (0.05 * total)) * (1 + math.cos(math.pi * step / total)) / 2

    def settled(self) -> "Recipe":
        return replace(self, crop=None, focus=0.0, zoom=(self.zoom[0] ** 0.3, self.zoom[1] ** 0.3))


def recipe_for(objective: Objective, preset: str | None = None, **changes: Any) -> Recipe:
    """The defaults of ``objective``, or a published ``preset``, with these fields changed."""
    if preset is not None and preset not in PRESETS:
        raise DubitoError(f"There is no preset {preset!r}; use {' or '.join(map(repr, PRESETS))}.")
    base = objective.defaults(PRESETS.get(preset or "", {}), changes)
    kept = {name: value for name, value in base.items() if name != "steps" or "epochs" not in changes}
    return Recipe(**kept | changes)
