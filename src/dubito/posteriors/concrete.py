"""Concrete dropout (Gal, Hron and Kendall, 2017): dropout whose rates are learned."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self

from torch import Tensor, nn

from dubito.core.modules import channel_axis, copied, submodule, tensors_in, with_replaced
from dubito.core.protocols import FitContext, Sampling
from dubito.core.records import record
from dubito.core.torch_internals import unintercepted
from dubito.nn.concrete import ConcreteDropout, relaxation_temperature
from dubito.posteriors.parts.layers import joined, parameter_names
from dubito.posteriors.parts.masking import Masker
from dubito.posteriors.parts.trainer import Trained, sizes_of, train_converted, widened
from dubito.posteriors.parts.weights import standing_in

_RATE_STEP = 0.05  # in log odds


@record("learned_rates")
@dataclass(frozen=True, eq=False)
class LearnedRates:
    """The dropout before each of ``layers``, and the ``weights`` called ``names`` that were trained with it."""

    layers: Sequence[str]
    rates: Sequence[float]
    channels: Sequence[bool]
    names: Sequence[str] = ()
    weights: Sequence[Tensor] = ()

    @classmethod
    def of(cls, wrappers: dict[str, ConcreteDropout]) -> Self:
        rates = [float(each.rate.detach().clamp(1e-6, 1 - 1e-6)) for each in wrappers.values()]
        return cls(list(wrappers), rates, [each.channels for each in wrappers.values()])


@dataclass(frozen=True, kw_only=True)
class Concrete(Trained):
    """A model that has ``ConcreteDropout`` layers of its own needs no ``fit``. See them for the options."""

    rate: float = 0.1
    channels: bool | None = None
    length_scale: float = 1e-2
    learned: LearnedRates | None = field(default=None, repr=False)

    name: ClassVar[str] = "concrete"
    positive_options: ClassVar = (*Trained.positive_options, "length_scale")
    masks_values: ClassVar[bool] = True

    def check(self, model: nn.Module) -> None:
        super().check(model)
        ConcreteDropout(nn.Linear(1, 1, device="meta"), self.rate)

    def learns(self, model: nn.Module) -> bool:
        return not _own_wrappers(model)

    def fitted(self, fit: FitContext) -> Self:
        if not self.learns(fit.model):
            return self
        model = widened(copied(fit.model))
        layers = {name: model.get_submodule(name) for name in self.layers(fit)}
        own, sizes = tensors_in(model), sizes_of(model, parameter_names(model, layers))
        wrappers = {
            name: ConcreteDropout(each, self.rate, self.channels, self.length_scale) for name, each in layers.items()
        }
        model = with_replaced(model, {layers[name]: wrapper for name, wrapper in wrappers.items()})
        rates: dict[Tensor, float] = {each.rate_logit: _RATE_STEP for each in wrappers.values()}
        train_converted(fit, self, model, {own[name]: size for name, size in sizes.items()}, rates)
        learned = replace(LearnedRates.of(wrappers), names=list(sizes), weights=[own[name].detach() for name in sizes])
        fit.note(f"fit learned the dropout rates {', '.join(f'{rate:.3g}' for rate in learned.rates[-8:])}.")
        return replace(self, learned=learned)

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        with unintercepted():
            learned, masker = self.learned or LearnedRates.of(_own_wrappers(model)), Masker(sampling)

        def drop(rate: float, channels: bool, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
            axis = channel_axis(layer) if channels else None
            return masker.dropped(args[0], rate, axis, "learned", relaxation_temperature(channels)), *args[1:]

        with ExitStack() as stack:
            stack.enter_context(standing_in(model, dict(zip(learned.names, learned.weights, strict=True))))
            for name, rate, channels in zip(learned.layers, learned.rates, learned.channels, strict=True):
                stack.enter_context(submodule(model, name).register_forward_pre_hook(partial(drop, rate, channels)))
            yield


def _own_wrappers(model: nn.Module) -> dict[str, ConcreteDropout]:
    """By the name of the layer inside."""
    return {joined(name, "layer"): each for name, each in model.named_modules() if isinstance(each, ConcreteDropout)}
