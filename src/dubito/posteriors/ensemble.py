"""Deep ensembles (Lakshminarayanan et al., 2017): of the user's models, or of heads that ``fit`` trains."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from dubito.core.errors import DubitoError
from dubito.core.protocols import Posterior, Sampling
from dubito.core.torch_internals import unintercepted
from dubito.nn.model_list import ModelList
from dubito.posteriors.parts.members import SeparateMembers
from dubito.posteriors.parts.trainer import Tensors, Trainer
from dubito.posteriors.parts.weights import Listed, injected


@dataclass(frozen=True, kw_only=True)
class Ensemble(SeparateMembers):
    """From one model, each member starts at its own random offset and is held near it (Pearce et al., 2020).

    Members then agree where the data says how the weights must be, and keep their differences elsewhere.

    Attributes:
        spread: The size of those offsets, as a share of the weights' size.
    """

    spread: float = 0.3

    name: ClassVar[str] = "ensemble"
    positive_options: ClassVar = (*SeparateMembers.positive_options, "spread")

    def for_model(self, model: nn.Module) -> Posterior:
        return GivenMembers(len(model)) if isinstance(model, ModelList) else self

    def diversify(self, trainer: Trainer, start: Tensors, sizes: dict[str, float], number: int) -> None:
        for name, tensor in () if self.fresh else start.items():
            tensor.detach().add_(torch.randn_like(tensor), alpha=self.spread * sizes[name])


@dataclass(frozen=True)
class GivenMembers(Posterior):
    """The models of a ``ModelList``. Where they differ only in their tensors, a trunk that they share runs once."""

    members: int

    name: ClassVar[str] = Ensemble.name

    @property
    def distinct_draws(self) -> int:
        return self.members

    def active(self, model: nn.Module, sampling: Sampling) -> AbstractContextManager[object]:
        assert isinstance(model, ModelList)
        with unintercepted():
            differing = model.differing_tensors()
        if differing is None:
            choice = Listed("", torch.arange(len(model)), f"{len(model)} models of different designs")
            model.chosen = sampling.inject(choice).tolist()  # type: ignore[assignment]
            return nullcontext()
        if not differing:
            raise DubitoError("The models of the ensemble are all the same; give models that were trained apart.")
        return injected(model, {name: Listed(name, values) for name, values in differing.items()}, sampling)
