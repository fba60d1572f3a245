"""Every engine gives what one whole pass for each draw gives."""

import logging
from dataclasses import replace

import nets
import pytest
import torch
from torch.testing import assert_close

import dubito
from dubito.core.fallbacks import log_fallback
from dubito.engines.fast import FastEngine
from dubito.engines.forward import Turn
from dubito.engines.frozen import OnnxEngine
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.engines.plain import PlainEngine
from dubito.exporting.recording import ExportEngine

ENGINES = [PlainEngine, FastEngine, OnnxEngine, ExportEngine]
HOOKS = [FeatureHook("stem", True), FeatureHook("head", False)]


def assert_gives_whole_passes(engine, forward):
    ours, theirs = FeatureCapture(HOOKS), FeatureCapture(HOOKS)
    with torch.inference_mode():
        found = torch.cat([maps.whole() for maps in engine.draws(replace(forward, captures=[ours]))])
    expected = torch.stack([replace(forward, captures=[theirs])(draw) for draw in range(forward.samples)])
    assert len(expected.unique(dim=0)) == forward.samples
    assert_close((found, ours.features), (expected, theirs.features), rtol=0, atol=1e-4)
    assert list(theirs.features) == HOOKS


@pytest.mark.parametrize("kind", ENGINES)
@pytest.mark.parametrize(
    ("method", "samples", "turn"), [("dropout", 9, None), ("dropout", 2, Turn(3, 4)), ("none", 1, None)]
)
def test_inputs_of_alternating_shapes(kind, method, samples, turn):
    predictor, engine = dubito.wrap(nets.Custom(nets.residual_in_place), "segmentation", method), kind()
    for seed, size in enumerate([(20, 24), (12, 16)] * 2):
        forward = replace(predictor.forward_for(nets.images(2, *size, seed), 5, samples), turn=turn)
        assert_gives_whole_passes(engine, forward)
    assert engine.explain(forward).endswith(".")


def random_on_one_branch(net, x):
    noisy = net.drop_channels(net.stem(x))
    return net.head(net.drop(noisy if noisy[0, 0].any() == noisy[0, 1].any() else noisy + torch.randn_like(noisy)))


@pytest.mark.parametrize("kind", [PlainEngine, FastEngine])
@pytest.mark.parametrize("function", [nets.own_randomness, nets.through_numpy, random_on_one_branch])
def test_a_models_own_random_numbers_follow_the_seed(kind, function):
    predictor = dubito.wrap(nets.Custom(function), "segmentation")
    for seed in range(4):
        assert_gives_whole_passes(kind(), predictor.forward_for(nets.images(1), seed, 6))


@pytest.mark.parametrize(
    ("kind", "function", "reasons"),
    [
        (FastEngine, nets.residual_in_place, []),
        (FastEngine, nets.through_numpy, ["outside PyTorch (numpy)"]),
        (FastEngine, nets.branch_on_noise, ["one at a time", "changes a branch"]),
        (OnnxEngine, nets.branch_on_input, ["not in ONNX Runtime, because"]),
    ],
)
def test_each_fallback_is_logged_once_with_its_reason(kind, function, reasons, caplog):
    log_fallback.cache_clear()
    forward = dubito.wrap(nets.Custom(function), "segmentation").forward_for(nets.images(), samples=10)
    with caplog.at_level(logging.INFO, "dubito"):
        for _ in range(2):
            list(kind().draws(forward))
    assert len(caplog.messages) == len(reasons)
    assert all(reason in message for reason, message in zip(reasons, caplog.messages, strict=True))
