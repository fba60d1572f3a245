"""A predictor's plan, in words."""

import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor, nn

from dubito.core.errors import ModelError
from dubito.core.maps import on_grid
from dubito.core.seeds import generator, seeded
from dubito.core.shadow import shadow_of
from dubito.engines.forward import Forward
from dubito.engines.sites import find_sites
from dubito.predictor.pipeline import Pipeline

_SITES_LISTED = 12


def describe(predictor: Pipeline) -> str:
    calibration = predictor.calibration_in_use
    parts = [
        predictor.task.name,
        _method(predictor),
        predictor.precision,
        predictor.preprocess.describe(),
        predictor.tile and f"tiles of {'x'.join(map(str, predictor.tile))}",
        calibration.describe() if calibration else "not calibrated",
        calibration and calibration.coverage and f"conformal coverage {calibration.coverage:.0%}",
        *(signal.describe() for signal in predictor.signals),
    ]
    return "; ".join(str(part) for part in parts if part) + "."


def _method(predictor: Pipeline) -> str:
    posterior = predictor.posterior
    if not predictor.is_ready:
        return f"{posterior.name}, which needs fit"
    if posterior.basis is not None:
        return f"{posterior.name}, in closed form"
    return f"{posterior.name}, {predictor.samples} draws" if posterior.stochastic else "one plain pass"


def explain(predictor: Pipeline, images: Tensor | None) -> str:
    heading = "\n".join([describe(predictor), *predictor.notes])
    if not predictor.is_ready:
        return heading
    if images is not None:
        return "\n".join([heading, *_plan(predictor, images.to(predictor.device))])
    noise = generator(0).standard_normal(predictor.last_shape or _likely_shape(predictor), "float32")
    try:
        return "\n".join([heading, *_plan(predictor, torch.from_numpy(noise).to(predictor.device, predictor.dtype))])
    except ModelError:
        return f"{heading}\nThe noise is placed on the first call; pass a batch to explain() to see where."


def _plan(predictor: Pipeline, images: Tensor) -> list[str]:
    images = on_grid(images, tiles[0].region) if (tiles := predictor.tiles_for(images)) else images

    forward = predictor.placed_afresh(predictor.forward_for(images))
    sites = find_sites(forward)
    lines = ["Noise:" if sites else "No noise: the epistemic uncertainty is zero."]
    if predictor.posterior.augmentations and predictor.samples > 1:
        lines = ["Each draw runs the whole model on a mirrored or resized input."]
    lines += [f"  {site.module or type(predictor.model).__name__}: {site.noise.describe()}" for site in sites]
    if len(sites) > _SITES_LISTED:
        lines[1 + _SITES_LISTED :] = [f"  and {len(sites) - _SITES_LISTED} more sites"]
    plain = _plain_seconds(forward)
    whole = _seconds(lambda: predictor(images), images)
    return [
        *lines,
        *([predictor.engine.explain(forward)] if sites and predictor.samples > 1 else []),
        f"On {'x'.join(map(str, images.shape))}, a plain pass takes {plain * 1e3:.1f} ms and a whole call "
        f"{whole * 1e3:.1f} ms: {whole / plain:.2f} passes, or {whole / plain / predictor.samples:.2f} a draw.",
    ]


def _plain_seconds(forward: Forward) -> float:
    """As the user's own code would run the model: with none of dubito's watching, unless it draws random numbers."""
    model = shadow_of(forward.model, forward.weights)
    images = forward.margins.mirrored(forward.images) if forward.margins else forward.images
    with torch.inference_mode(), forward.precision(), seeded() if forward.one_by_one else nullcontext():
        return _seconds(lambda: forward.task.call(model, images.clone()), forward.images)


def _likely_shape(predictor: Pipeline) -> tuple[int, ...]:
    for module in predictor.model.modules():
        if isinstance(module, nn.Linear):
            return 1, module.in_features
        if isinstance(module, (nn.Conv1d, nn.Conv3d)):
            return 1, module.in_channels, *[32] * len(module.kernel_size)
        if isinstance(module, nn.Conv2d):
            return 1, module.in_channels, *(predictor.preprocess.size or (224, 224))
    return 1, 3, 224, 224


def _seconds(work: Callable[[], object], images: Tensor) -> float:
    """The second of two runs: the first warms up."""
    for _ in range(2):
        start = time.perf_counter()
        work()
        if images.is_cuda:
            torch.cuda.synchronize(images.device)
    return time.perf_counter() - start
