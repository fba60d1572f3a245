from dataclasses import replace

import nets
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dubito
from benchmarks.cases import CASES
from dubito.engines.forward import Turn
from dubito.engines.frozen import OnnxEngine
from dubito.engines.hooks import FeatureCapture, FeatureHook
from dubito.engines.plain import PlainEngine

pytest.importorskip("onnxscript")
pytest.importorskip("onnxruntime")


def is_frozen(model, frames, task="segmentation", samples=1, hooks=(), **options):
    """Also asserts that every frame equals the plain loop's."""
    predictor, engine, firsts = dubito.wrap(model, task, **options), OnnxEngine(), []
    for index, images in enumerate([*frames, frames[-1], frames[-1]]):
        ours, theirs = FeatureCapture(hooks), FeatureCapture(hooks)
        forward = replace(predictor.forward_for(images, 3, samples), turn=Turn(4 * index, 7), captures=[ours])
        found = torch.cat([maps.whole() for maps in engine.draws(forward)])
        expected = torch.cat([maps.whole() for maps in PlainEngine().draws(replace(forward, captures=[theirs]))])
        assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max())
        assert_close(ours.features, theirs.features, rtol=0, atol=1e-4)
        assert (ours.input_size, len(ours.features)) == (theirs.input_size, len(hooks))
        firsts.append(expected[0])
    assert any(not firsts[-1].equal(each) for each in firsts[-3:-1]) == predictor.posterior.stochastic
    return "is frozen" in engine.explain(forward)


def frames(*size):
    return [nets.images(1, *size) + 1, nets.images(1, *size, seed=1) - 1]


@pytest.mark.parametrize("name", [name for name in CASES if name != "segnet"])  # unpooling runs in PyTorch
def test_benchmark_models(name):
    assert is_frozen(CASES[name].model(), frames(64, 96), CASES[name].task)


FREEZABLE = [
    nets.residual_in_place,
    nets.clean_changed_after_use,
    nets.input_changed_in_place,
    nets.reused_modules,
    nets.convolution_read_twice,
    nets.flattened_by_view,
    nets.resized_twice,
    nets.auxiliary_head,
]


@pytest.mark.parametrize("function", nets.AWKWARD)
@pytest.mark.parametrize("samples", [1, 3, 12])
def test_awkward_models(function, samples):
    assert is_frozen(nets.Custom(function), frames(), samples=samples) or function not in FREEZABLE


LAYERS = {
    "activations": lambda x: F.gelu(x) + F.silu(x) - F.relu6(9 * x) * F.leaky_relu(x) + F.hardtanh(x) / x.exp(),
    "gates": lambda x: torch.add(F.hardswish(x), F.hardsigmoid(-x), alpha=2) + x.tanh().clamp(min=0.1) + x.sigmoid(),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.sum(1, keepdim=True) + x.mean((2, 3), keepdim=True),
    "pools": lambda x: (
        F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 1).expand(-1, -1, 10, 12)
    ),
    "pads": lambda x: F.pad(x, (1, 2, 0, 1), value=2.0) + F.pad(x, (2, 1, 1, 0), mode="replicate"),
    "pieces": lambda x: torch.cat(x.chunk(4, 2)[::-1], 2) + torch.cat(x.split([1, 5], 1)[::-1], 1) + x[:, 1:2],
    "tokens": lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [6]).movedim(-1, 1) @ x.transpose(2, 3),
    "groups": lambda x: F.group_norm(torch.stack([x, x * x]).sum(0), 2, torch.arange(6.0), torch.ones(6)),
    "uneven pool": lambda x: F.adaptive_avg_pool2d(x, (3, 7)),
    "powers": lambda x: (x.square() + 1).sqrt().log() + x.abs() ** 1.5 + F.elu(x, 0.5) + F.softplus(x),
    "picks": lambda x: x * x[:, -1, None] + x.unbind(1)[2] + F.instance_norm(x),
    "nearest": lambda x: F.interpolate(x, (31, 50)),
    "bilinear": lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"),
    "bicubic": lambda x: F.interpolate(x, (31, 50), mode="bicubic", align_corners=True),
    "transposed": nn.ConvTranspose2d(6, 6, 3, 2, 1, 1, groups=2),
    "same": nn.Conv2d(6, 6, (3, 5), padding="same", dilation=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name):
    assert is_frozen(nets.Custom(lambda net, x: net.head(net.drop(LAYERS[name](net.stem(x))))), frames())


@pytest.mark.parametrize("method", ["dropout", "none"])
def test_features_are_read_before_the_model_overwrites_them(method):
    hooks = [FeatureHook("stem", True), FeatureHook("norm", True, channel_axis=-1), FeatureHook("head", False)]
    assert is_frozen(nets.Custom(nets.residual_in_place), frames(), samples=2, hooks=hooks, method=method)


def test_a_new_size_is_frozen_once_it_stays():
    assert is_frozen(nets.segmenter(), [*frames(), *frames(30, 18), *frames(), *frames(16, 16)])


def test_a_value_smuggled_past_the_trace_is_caught():
    def smuggle(net, x):
        return net.head(net.drop(net.stem(x))) * float(repr(x.std())[7:12])

    assert not is_frozen(nets.Custom(smuggle), frames())


@pytest.mark.parametrize("hook", [FeatureHook("1", True), FeatureHook("4", False)])
def test_many_draws_with_features_before_or_after_the_noise(hook):
    assert is_frozen(nets.segmenter(), frames(), samples=20, hooks=[hook])


def test_dropout_that_is_off_is_no_obstacle():
    assert is_frozen(nets.segmenter(), frames(), method="none")


def test_a_closing_resize_is_deferred():
    forward = dubito.wrap(nets.Custom(nets.resized_twice), "segmentation").forward_for(nets.images(), samples=1)
    assert len(next(OnnxEngine().draws(forward)).resizes) == 2
