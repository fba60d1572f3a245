from contextlib import suppress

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
from dubito.engines.agreement import agrees


def assert_fast_equals_plain(model, inputs, task="segmentation", samples=7, **options):
    fast, plain = (dubito.wrap(model, task, samples=samples, runner=name, **options) for name in ("fast", "plain"))
    for images in inputs:
        found, expected = fast(images, draws=True), plain(images, draws=True)
        for name in ("draws", "probs", "aleatoric", "epistemic"):
            assert_close(getattr(found, name), getattr(expected, name), atol=1e-4, rtol=0)
        assert len(expected.draws.unique(dim=0)) > 1
    return fast


def is_replayed(predictor, images):
    return whole_passes(predictor, images) == 1


def whole_passes(predictor, images):
    passes = []
    with predictor.model.register_forward_pre_hook(lambda *_: passes.append(1)):
        predictor(images)
    return len(passes)


@pytest.mark.parametrize("name", CASES)
def test_benchmark_models(name):
    images = nets.images(2, 64, 96)
    assert is_replayed(assert_fast_equals_plain(CASES[name].model(), [images], CASES[name].task, 4), images)


RERUN = [
    nets.written_through_view,
    nets.branch_on_noise,
    nets.scale_by_item,
    nets.shape_from_noise,
    nets.through_numpy,
    nets.through_list,
    nets.own_randomness,
    nets.reshaped_in_place,
]


@pytest.mark.parametrize("function", nets.AWKWARD)
def test_awkward_models(function):
    fast = assert_fast_equals_plain(nets.Custom(function), [nets.images() + 1, nets.images(seed=1) - 1])
    fast(nets.images())
    assert is_replayed(fast, nets.images()) == (function not in RERUN)
    assert ("repeats only" in fast.explain(nets.images())) == (function not in RERUN)


@pytest.mark.parametrize("function", [each for each in nets.AWKWARD if each is not nets.written_through_view])
def test_awkward_models_need_no_help_from_the_first_call_check(function, monkeypatch):
    monkeypatch.setattr("dubito.engines.fast._fault", lambda *_: (None, True))
    assert_fast_equals_plain(nets.Custom(function), [nets.images() + 1, nets.images(seed=1) - 1])


def smuggled(values):
    """A number that depends on the noise, by a way that no operation shows."""
    with torch._C._DisableTorchDispatch():
        return float(values.std())


def smuggle(net, x):
    noisy = net.drop(net.stem(x) - net.stem(0 * x))
    return net.head(noisy) * smuggled(noisy)


def smuggle_beside_a_huge_channel(net, x):
    return smuggle(net, x) - torch.tensor([1e6, 0, 0, 0])[:, None, None]


def smuggle_on_one_branch(net, x):
    return smuggle(net, x) if x.mean() < 0 else net.head(net.drop_channels(net.stem(x)))


def smuggle_unless_the_first_draws_diverge(net, x):
    noisy = net.drop_channels(net.stem(x))
    return net.head(noisy if noisy[0, 0].any() else -noisy) * smuggled(noisy)


@pytest.mark.parametrize(
    "function", [smuggle, smuggle_beside_a_huge_channel, smuggle_on_one_branch, smuggle_unless_the_first_draws_diverge]
)
def test_a_value_smuggled_past_the_recorder_is_caught(function):
    assert_fast_equals_plain(nets.Custom(function), [nets.images() + 1, nets.images() - 1])


@pytest.mark.parametrize("value", [0, torch.nan])
def test_a_blank_or_broken_first_input_does_not_pass_for_a_check(value):
    fast, plain = (dubito.wrap(nets.Custom(smuggle), "segmentation", runner=name) for name in ("fast", "plain"))
    with suppress(dubito.DubitoError):
        fast(nets.images() * value)
    assert_close(fast(nets.images()).probs, plain(nets.images()).probs)


def test_nan_agrees_with_no_number():
    values = torch.ones(2, 3)
    broken = values.index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(torch.nan))
    assert agrees(values + 1e-6, values) and agrees(broken, broken)
    assert not any(agrees(*pair) for pair in [(broken, values), (values, broken), (values * 1.01, values)])


def test_explain_counts_the_draws_that_ran_the_whole_model():
    predictor = dubito.wrap(nets.Custom(nets.branch_on_noise), "segmentation", samples=10)
    predictor(nets.images())
    reruns = whole_passes(predictor, nets.images()) - 1
    assert reruns in (4, 6) and f"{reruns} of the 9 further draws ran the whole model" in predictor.explain(
        nets.images()
    )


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
    fast = assert_fast_equals_plain(nets.Custom(run), [images])
    assert whole_passes(fast, images) <= 2 or any(name == "branch" for name, *_ in program)


def test_bfloat16_is_close_to_float32():
    model, images = nets.Custom(nets.residual_in_place), nets.images()
    predictor = dubito.wrap(model, "segmentation", precision="bfloat16")
    reduced, exact = predictor(images), dubito.wrap(model, "segmentation")(images)
    assert reduced.probs.dtype == torch.float32
    assert 0 < (reduced.probs - exact.probs).abs().max() < 0.02
    assert is_replayed(predictor, images)
