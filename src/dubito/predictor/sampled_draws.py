"""Each draw's decoded output at a sample of the labelled pixels, to fit a temperature or a variance on."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.maps import Maps, on_grid, sparse_grid, unpadded_size
from dubito.core.prediction import Prediction
from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.predictor.pipeline import Pipeline

_PIXELS_AN_IMAGE, _VALUES_KEPT = 2048, 24_000_000


def pooled_draws(pairs: Iterable[tuple[Maps, Tensor]]) -> tuple[Maps, Tensor]:
    """(S, 1, K, N) draws and their (1, N) ids or (1, C, N) values, from decoded draws and the targets there."""
    reservoir, basis = None, None
    for draws, targets in pairs:
        rows, basis = draws.values.float().movedim((0, 2), (-2, -1)).flatten(0, -3), draws.basis
        has_channels = targets.ndim == draws.values.ndim - 1
        targets = targets.movedim(1, -1).flatten(0, -2) if has_channels else targets.flatten()
        labelled = known(targets).reshape(len(targets), -1).any(1)
        if reservoir is None:
            reservoir = Reservoir(_VALUES_KEPT // rows[0].numel(), generator(0))
        reservoir.add(rows[labelled], targets[labelled])
    if not reservoir:
        raise DubitoError("Every target is ignored or missing; check ignore_index, or give labelled data.")
    rows, targets = reservoir.columns()
    return Maps(rows.movedim(0, -1)[:, None].contiguous(), basis=basis), targets.movedim(0, -1)[None]


def sampled_draws(
    predictor: Pipeline, batches: Iterable[Batch], seen: Callable[[Prediction, Tensor], None] = lambda *_: None
) -> tuple[Maps, Tensor]:
    """``seen`` gets each whole prediction with its targets."""
    return pooled_draws(_sampled(predictor.unfitted(), batch, seed, seen) for seed, batch in enumerate(batches))


def _sampled(
    predictor: Pipeline, batch: Batch, seed: int, seen: Callable[[Prediction, Tensor], None]
) -> tuple[Maps, Tensor]:
    call, groups, grid = predictor.start(batch.images), list[Maps](), tuple[slice, ...]()

    def sample(maps: Maps) -> Maps:
        nonlocal grid
        if call.forward.task.is_dense(maps.shape[1:], batch.images.shape):
            size = unpadded_size(maps.shape[3:], call.padded_size, batch.images.shape[2:])
            grid = sparse_grid(size, _PIXELS_AN_IMAGE, generator(seed))
        groups.append(Maps(maps.at(grid).clone(), basis=maps.basis))
        return maps

    prediction, _ = predictor.with_signals(call, predictor.summarise(call, map(sample, predictor.draw(call))).result())
    targets = predictor.task.lined_up(batch, prediction).labels()
    seen(prediction, targets)
    return Maps(torch.cat([each.values for each in groups]), basis=groups[0].basis), on_grid(targets, grid)
