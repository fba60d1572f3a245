"""Monte Carlo dropout (Gal and Ghahramani, 2016), without changing a module of the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dubito.core.errors import DubitoError
from dubito.core.modules import matching
from dubito.core.protocols import FindSites, FitContext, Posterior, Sampling
from dubito.posteriors.parts.masking import Masker
from dubito.posteriors.point import PointEstimate

ADDED_RATE = 0.1
"""The rate of dropout that the model was not trained with: mild, so that accuracy holds."""
_ADDED_RATES = (ADDED_RATE, 0.02, 0.05, 0.2, 0.4)

# Each dropout function, and whether it drops whole channels.
_FUNCTIONS: dict[Callable[..., Tensor], bool] = {
    F.dropout: False,
    torch.dropout: False,
    F.dropout1d: True,
    F.dropout2d: True,
    F.dropout3d: True,
    torch.feature_dropout: True,
}
_CHANNEL_MODULES = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


@dataclass(frozen=True)
class Dropout(Posterior):
    """Dropout kept on at prediction time.

    Attributes:
        where: ``"own"`` for the model's own dropout, as a module or a function; ``"head"`` to add dropout
            before its last layer; ``"auto"`` for the first of these that reaches the output; or module
            names and patterns, each a dropout module to switch on or a module to add dropout before.
        rate: Replaces the rate at every site.
        stratified: Drop each unit in its exact share of the draws, which makes the mean more accurate.
        within: Names or patterns of modules. Of the model's own dropout, only that inside them is switched on.
    """

    where: str | Sequence[str] = "auto"
    rate: float | None = None
    stratified: bool = True
    within: Sequence[str] | None = None

    name: ClassVar[str] = "dropout"
    masks_values: ClassVar[bool] = True

    def check(self, model: nn.Module) -> None:
        if self.rate is not None and not 0 < self.rate < 1:
            raise DubitoError(f"rate is {self.rate}; give a share between 0 and 1, or method='none' for no noise.")
        if isinstance(model, torch.jit.ScriptModule):
            raise DubitoError("Dropout cannot reach inside a TorchScript model; pass the nn.Module it was made from.")
        self._named_modules(model)
        matching(model, self.within or ())

    def placed(self, model: nn.Module, find_sites: FindSites) -> Posterior:
        if self.where in ("auto", "head"):
            if self.where == "auto" and find_sites(own := replace(self, where="own")):
                return own
            layers = [name for name, module in model.named_modules() if _is_layer(module)]
            if sites := find_sites(replace(self, where=layers)):
                return replace(self, where=[sites[-1].module])
        elif find_sites(self):
            return self
        raise DubitoError(
            f"No dropout reaches the model's output with where={self.where!r}; name a module on the way "
            "to the output with where=, or use method='none'."
        )

    def fitted(self, fit: FitContext) -> Posterior:
        """Only a guessed rate is open to choice."""
        if self.rate is not None or self.where not in ("auto", "head") or not fit.has_labels:
            return self
        placed = self.placed(fit.model, fit.find_sites)
        assert isinstance(placed, Dropout)
        if placed.where == "own":
            return self
        nlls = {rate: fit.score(replace(self, rate=rate), quick=True).nll for rate in _ADDED_RATES}
        best, plain = min(nlls, key=nlls.__getitem__), fit.score(PointEstimate(), quick=True).nll
        fit.note(
            f"fit chose rate {best}: NLL {nlls[best]:.4f}, against {nlls[ADDED_RATE]:.4f} before and {plain:.4f} with "
            "no noise."
        )
        return replace(self, rate=best)

    @contextmanager
    def active(self, model: nn.Module, sampling: Sampling) -> Iterator[None]:
        dropper = _Dropper(self, sampling)
        with ExitStack() as stack:
            for module in self._named_modules(model):
                stack.enter_context(module.register_forward_pre_hook(dropper.before_module, with_kwargs=True))
            for module in matching(model, self.within or ()).values():
                stack.enter_context(module.register_forward_pre_hook(partial(dropper.cross, 1)))
                stack.enter_context(module.register_forward_hook(partial(dropper.cross, -1)))
            stack.enter_context(dropper)
            yield

    def _named_modules(self, model: nn.Module) -> list[nn.Module]:
        if self.where in ("auto", "own", "head"):
            return []
        return list(matching(model, self.where, "'auto', 'own', 'head' or ").values())


class _Dropper(TorchFunctionMode):
    """Applies the masks during one pass."""

    def __init__(self, dropout: Dropout, sampling: Sampling) -> None:
        super().__init__()
        self.dropout, self.masker = dropout, Masker(sampling, dropout.stratified)
        self.depth = 0 if dropout.within else 1

    def cross(self, step: int, *_: object) -> None:
        self.depth += step

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FUNCTIONS:
            return func(*args, **kwargs)
        given = dict(zip(("input", "p"), args, strict=False)) | kwargs
        if self.dropout.where != "own" or not self.depth or not 0 < given["p"] < 1:
            return given["input"]
        return self._drop(given["input"], given["p"], 1 if _FUNCTIONS[func] else None, added=False)

    def before_module(self, module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
        features = next(iter((*args, *kwargs.values())), None)
        if not (isinstance(features, Tensor) and features.is_floating_point() and features.ndim):
            return None
        if isinstance(module, (nn.Dropout, *_CHANNEL_MODULES)):
            axis = 1 if isinstance(module, _CHANNEL_MODULES) else None
            dropped = self._drop(features, module.p or ADDED_RATE, axis, added=not module.p)
        else:
            last = isinstance(module, nn.Linear) or (features.ndim < 4 and not isinstance(module, nn.Conv1d))
            dropped = self._drop(features, ADDED_RATE, features.ndim - 1 if last else 1, added=True)
        return ((dropped, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): dropped})

    def _drop(self, features: Tensor, rate: float, channel_axis: int | None, added: bool) -> Tensor:
        origin = "added before it" if added else "the model's own"
        return self.masker.dropped(features, self.dropout.rate or rate, channel_axis, origin)


def _is_layer(module: nn.Module) -> bool:
    weight = getattr(module, "weight", None)
    lookup_or_norm = isinstance(module, (nn.Embedding, nn.LayerNorm, torch.jit.ScriptModule))
    return isinstance(weight, Tensor) and weight.ndim > 1 and not lookup_or_norm
