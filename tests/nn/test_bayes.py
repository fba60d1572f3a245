import copy
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from timm.layers import Conv2dSame, StdConv2d
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.nn import BayesLinear, ConcreteDropout, GaussianPrior, ScaleMixturePrior, penalty, to_bayesian
from dubito.nn.bayes import ESTIMATORS


def test_the_priors_have_their_known_values():
    assert GaussianPrior().divergence(torch.ones(1), torch.tensor([0.5])) == pytest.approx(0.81815, abs=1e-5)
    assert ScaleMixturePrior().log_prob(torch.zeros(())) == pytest.approx(4.39039, abs=1e-4)
    # Two equal components are one Gaussian.
    estimate = ScaleMixturePrior(0.3, 1, 1).divergence(torch.ones(200_000), torch.full([200_000], 0.5))
    assert estimate / 200_000 == pytest.approx(0.81815, abs=0.006)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_every_estimator_has_the_same_mean_and_variance(estimator):
    layer = BayesLinear(2, 20_000, bias=False, estimator=estimator)
    layer.weight.data.fill_(1)
    layer.weight_rho.data.fill_(math.log(math.expm1(0.5)))
    outputs = layer(torch.tensor([[1.0, 2.0]] * 8)).detach()
    assert outputs.mean() == pytest.approx(3, abs=0.03)
    assert outputs.var() == pytest.approx(1.25, abs=0.05)
    assert outputs[0].equal(outputs[1]) == (estimator == "weights")


LAYERS = [
    (lambda: nn.Linear(4, 3), (2, 5, 4)),
    (lambda: nn.Conv1d(4, 6, 3, padding="same", dilation=2), (2, 4, 9)),
    (lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2, padding_mode="reflect", bias=False), (2, 4, 9, 8)),
    (lambda: nn.Conv3d(4, 2, 2), (2, 4, 3, 3, 3)),
    (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 5, 4)),
    (lambda: Conv2dSame(4, 2, 3, 2), (2, 4, 7, 8)),
    (lambda: StdConv2d(4, 2, 3), (2, 4, 7, 8)),
]


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize(("create", "shape"), LAYERS)
def test_conversion_keeps_the_layer_and_its_noise_trains(create, shape, estimator):
    layer, features = create(), torch.randn(shape)
    quiet, noisy = (to_bayesian(layer, estimator=estimator, spread=spread) for spread in (1e-9, 0.5))
    assert_close(quiet.train()(features), layer(features), atol=1e-5, rtol=1e-4)
    assert_close(noisy.eval()(features), layer(features))
    assert not hasattr(layer, "weight_rho")
    noisy.train()(features).square().sum().backward()
    assert noisy.weight_rho.grad.abs().sum() > 0 and noisy.weight.grad.isfinite().all()


def test_variational_inference_finds_a_gaussian_posterior():
    """y = wx at (1, 1) twice, with unit noise and prior: mean 2/3, variance 1/3."""
    layer = BayesLinear(1, 500, bias=False)
    optimizer = torch.optim.Adam(layer.parameters(), 0.03)
    for _ in range(500):
        optimizer.zero_grad()
        ((layer(torch.ones(16, 1)) - 1).square().mean(0).sum() / 2 + penalty(layer) / 2).backward()
        optimizer.step()
    out = dubito.wrap(layer, "regression", "bbb", samples=200)(torch.ones(1, 1))
    assert out.mean.mean() == pytest.approx(2 / 3, abs=0.01)
    assert out.epistemic.mean() == pytest.approx(1 / 3, abs=0.02)


def test_the_concrete_penalty_has_its_known_value_and_favours_a_half():
    layer = nn.Linear(10, 1)
    layer.weight.data.fill_(math.sqrt(0.4))
    assert penalty(ConcreteDropout(layer, 0.5, length_scale=1)).item() / 100 == pytest.approx(-0.029315, abs=1e-6)
    at = {rate: penalty(ConcreteDropout(layer, rate, length_scale=1e-6)) for rate in (0.4, 0.5, 0.6)}
    assert min(at, key=at.get) == 0.5


@given(rate=st.floats(0.05, 0.9), channels=st.booleans())
def test_concrete_masks_drop_their_share_in_training_and_in_prediction(rate, channels):
    layer = nn.Conv2d(400, 400, 1, groups=400, bias=False)
    nn.init.ones_(layer.weight)
    wrapper = ConcreteDropout(layer, rate, channels)
    images = torch.ones(20, 400, 2, 2)
    predicted = dubito.wrap(wrapper, "regression", "concrete", samples=20)(images[:1], draws=True).draws[:, 0]
    for masks in (wrapper(images), predicted):
        assert (masks * (1 - rate) < 0.5).float().mean() == pytest.approx(rate, abs=0.025)
        assert masks[..., 0, 0].equal(masks[..., 1, 1]) == channels
    assert wrapper.eval()(images).equal(images)


def test_concrete_dropout_learns_a_lower_rate_from_more_data():
    inputs = torch.randn(256, 8)
    start, rates = ConcreteDropout(nn.Linear(8, 1)), []
    for observations in (20, 2000):
        model = copy.deepcopy(start)
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        for _ in range(200):
            optimizer.zero_grad()
            ((model(inputs)[:, 0] - inputs.sum(1)).square().mean() / 2 + penalty(model) / observations).backward()
            optimizer.step()
        rates.append(model.rate.item())
    assert rates[0] > 2 * rates[1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: penalty(nn.Linear(2, 2)), "no Bayes or concrete layers"),
        (lambda: BayesLinear(2, 2, estimator="exact"), "estimator is 'exact'"),
        (lambda: ConcreteDropout(nn.ReLU()), "not a ReLU"),
        (lambda: to_bayesian(nn.Linear(2, 2), "head"), "'head' names no module"),
        (lambda: ScaleMixturePrior(share=1), "no mixture"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(dubito.DubitoError, match=message):
        make()
