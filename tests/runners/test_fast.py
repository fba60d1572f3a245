import nets
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import dubito
from benchmarks.cases import CASES


def assert_fast_equals_plain(model, inputs, task="segmentation", samples=7, **options):
    fast, plain = (dubito.wrap(model, task, samples=samples, runner=name, **options) for name in ("fast", "plain"))
    for images in inputs:
        found, expected = fast(images, draws=True), plain(images, draws=True)
        for name in ("draws", "probs", "aleatoric", "epistemic"):
            assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)
        assert len(expected.draws.unique(dim=0)) > 1
    return fast


def is_replayed(predictor, images):
    return "repeats only" in predictor.runner.explain(predictor.forward_for(images))


@pytest.mark.parametrize("name", CASES)
def test_benchmark_models(name):
    images = nets.images(2, 64, 96)
    assert is_replayed(assert_fast_equals_plain(CASES[name].model(), [images], CASES[name].task, 4), images)


@pytest.mark.parametrize("function", nets.AWKWARD)
def test_awkward_models(function):
    assert_fast_equals_plain(nets.Custom(function), [nets.images() + 1, nets.images(seed=1) - 1])


@pytest.mark.parametrize("function", [each for each in nets.AWKWARD if each is not nets.written_through_view])
def test_awkward_models_need_no_help_from_the_first_call_check(function, monkeypatch):
    monkeypatch.setattr("dubito.runners.fast._agrees_with_plain_loop", lambda *_: True)
    assert_fast_equals_plain(nets.Custom(function), [nets.images() + 1, nets.images(seed=1) - 1])


def test_a_value_smuggled_past_the_recorder_is_caught():
    def smuggle(net, x):
        noisy = net.drop(net.stem(x))
        return net.head(noisy) * len(repr(noisy.std())) * float(repr(noisy.std())[7:12])

    assert_fast_equals_plain(nets.Custom(smuggle), [nets.images()])


@pytest.mark.parametrize("batch_first", [True, False])
def test_transformer_layers(batch_first):
    class Tokens(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(24, 2, 16, 0.2, batch_first=batch_first)

        def forward(self, x):
            tokens = x.flatten(1, 2)
            return self.layer(tokens).mean(1) if batch_first else self.layer(tokens.transpose(0, 1)).mean(0)

    predictor = assert_fast_equals_plain(Tokens(), [nets.images(3)], "classification")
    assert_close(predictor(nets.images(3)).probs[2:], predictor(nets.images(3)[2:]).probs)


def test_the_trunk_runs_once_a_call():
    model, calls = nets.segmenter(), []
    predictor = dubito.wrap(model, "segmentation")
    predictor(nets.images())
    model[0].register_forward_hook(lambda *_: calls.append(1))
    predictor(nets.images(seed=1))
    assert len(calls) == 1


def test_reused_input_buffers_and_changed_weights_are_seen():
    model, buffer = nets.Custom(nets.residual_in_place), nets.images()

    def changing():
        yield buffer
        yield buffer.copy_(nets.images(seed=1))
        for tensor in (model.stem.weight, model.conv.weight, model.norm.running_mean):
            tensor.data.mul_(-2)
        model.drop.p = 0.1
        yield buffer

    assert_fast_equals_plain(model, changing())


OPERATIONS = {
    "conv": lambda net, a, b: net.conv(a),
    "norm": lambda net, a, b: net.norm(a),
    "drop": lambda net, a, b: net.drop(a),
    "channels": lambda net, a, b: net.drop_channels(a),
    "add": lambda net, a, b: a + b,
    "add_": lambda net, a, b: a.add_(b.clone()),
    "relu_": lambda net, a, b: F.relu(a, inplace=True),
    "slice": lambda net, a, b: (a[:, :3].copy_(b[:, 3:].clone()), a)[1],
    "branch": lambda net, a, b: a if b[0, 0].sum() > 0 else -a,
}


@given(
    st.lists(
        st.tuples(st.sampled_from(list(OPERATIONS)), st.integers(0, 9), st.integers(0, 9)),
        min_size=3,
        max_size=10,
    )
)
def test_random_programs(program):
    def run(net, x):
        values = [net.stem(x)]
        values.append(net.drop(values[0]))
        for name, first, second in program:
            values.append(OPERATIONS[name](net, values[first % len(values)], values[second % len(values)]))
        return net.head(net.drop_channels(sum(values) / len(values)))

    images = nets.images(1, 6, 8)
    assert is_replayed(assert_fast_equals_plain(nets.Custom(run), [images]), images)


def test_bfloat16_is_close_to_float32():
    model, images = nets.Custom(nets.residual_in_place), nets.images()
    predictor = dubito.wrap(model, "segmentation", precision="bfloat16")
    reduced, exact = predictor(images), dubito.wrap(model, "segmentation")(images)
    assert reduced.probs.dtype == torch.float32
    assert 0 < (reduced.probs - exact.probs).abs().max() < 0.02
    assert is_replayed(predictor, images)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_gives_what_the_cpu_gives():
    model, images = nets.Custom(nets.residual_in_place), nets.images()
    out = dubito.wrap(model, "segmentation", device="cuda")(images)
    assert_close(out.probs.cpu(), dubito.wrap(model, "segmentation")(images).probs, atol=5e-3, rtol=0)
    assert not model.stem.weight.is_cuda
