"""Training a copy of the model whose chosen layers have noise and a penalty of their own."""

from collections.abc import Mapping

from torch import Tensor, nn

from dubito.core.modules import tensors_in
from dubito.core.protocols import FitContext
from dubito.nn import penalty
from dubito.posteriors.parts.trainer import Trained, Trainer
from dubito.posteriors.parts.weights import Trainable


def widened(model: nn.Module) -> nn.Module:
    """In place, to at least float32: variances and Adam's moments underflow in less."""
    return (
        model.float() if any(each.is_floating_point() and each.itemsize < 4 for each in model.parameters()) else model
    )


def train_converted(
    context: FitContext,
    options: Trained,
    model: nn.Module,
    sizes: Mapping[Tensor, float],
    rates: Mapping[Tensor, float],
) -> None:
    """In place. Weights move by their ``sizes``, and the parameters of the noise at these ``rates``."""
    for module in model.modules():
        if hasattr(type(module), "always_on"):
            module.always_on = True  # type: ignore[assignment]
    names = {tensor: name for name, tensor in tensors_in(model.requires_grad_(False)).items()}
    tensors = {names[each]: each.requires_grad_() for each in (*sizes, *rates)}
    trainer = Trainer(context, context.cached_batches(Trainable(tuple(tensors)), model), options, options.name)
    all_rates = trainer.rates({names[each]: size for each, size in sizes.items()})
    all_rates |= {names[each]: rate for each, rate in rates.items()}
    trainer.minimise(
        tensors, all_rates, lambda picked: trainer.nll(picked, tensors) + penalty(model) / trainer.observations
    )
