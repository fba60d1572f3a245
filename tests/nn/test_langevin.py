import copy
import math

import pytest
import torch
from torch import nn

import dubito
from dubito.core.errors import DivergedError
from dubito.optim import PSGLD, SGHMC, SGLD, Collector, CyclicalSchedule


def run(optimizer, weights, loss, steps, schedule=None):
    for _ in range(steps):
        optimizer.zero_grad()
        loss(weights).backward()
        optimizer.step()
        if schedule:
            schedule.step()


def test_sgld_has_the_known_variance_of_its_step_size():
    chains = torch.zeros(40_000, requires_grad=True)
    run(SGLD([chains], 0.5, 1, prior_std=math.inf), chains, lambda w: w.square().sum() / 2, 40)
    assert chains.var().item() == pytest.approx(1 / (1 - 0.5 / 2), rel=0.025)


@pytest.mark.parametrize(("sampler", "lr"), [(SGLD, 0.02), (PSGLD, 0.02), (SGHMC, 0.004)])
def test_each_sampler_recovers_a_gaussian_posterior(sampler, lr):
    """y = wx at (1, 1) twice, with unit noise and prior: mean 2/3, variance 1/3."""
    chains, state = torch.zeros(8000, requires_grad=True), torch.get_rng_state()
    run(sampler([chains], lr, 2), chains, lambda w: (w - 1).square().sum() / 2, 700)
    assert chains.mean().item() == pytest.approx(2 / 3, abs=0.025)
    # The preconditioner adapts as it goes, which widens the result.
    assert chains.var().item() == pytest.approx(1 / 3, rel=0.3 if sampler is PSGLD else 0.06)
    assert torch.get_rng_state().equal(state)


def test_cycles_explore_without_noise_and_end_in_the_posterior():
    chains = torch.zeros(8000, requires_grad=True)
    optimizer = SGLD([chains], 0.3, 2)
    schedule = CyclicalSchedule(optimizer, 200, exploration=0.5)
    run(optimizer, chains, lambda w: (w - 1).square().sum() / 2, 99, schedule)
    assert not schedule.sampling and chains.var() < 1e-10
    run(optimizer, chains, lambda w: (w - 1).square().sum() / 2, 100, schedule)
    assert schedule.sampling and chains.var().item() == pytest.approx(1 / 3, rel=0.06)
    schedule.step()
    assert optimizer.param_groups[0]["lr"] == 0.3 and not schedule.sampling


@pytest.mark.parametrize("sampler", [SGLD, PSGLD, SGHMC])
def test_a_run_goes_on_from_its_state_dict(sampler):
    def loss(weights):
        return weights.square().sum()

    first = torch.ones(5, requires_grad=True)
    run(optimizer := sampler([first], 0.01, 10), first, loss, 3)
    second = first.detach().clone().requires_grad_()
    (resumed := sampler([second], 0.01, 10)).load_state_dict(copy.deepcopy(optimizer.state_dict()))
    run(optimizer, first, loss, 3)
    run(resumed, second, loss, 3)
    assert first.equal(second)


def test_a_diverging_run_stops_and_keeps_its_weights_and_samples():
    model = nn.Linear(1, 1)
    optimizer, collector = SGLD(model.parameters(), 50.0, 10), Collector(model, burn_in=2, thinning=3)
    with pytest.raises(DivergedError, match=r"diverged in step \d+.*lr 50"):
        while True:
            run(optimizer, model, lambda each: each(torch.ones(1)).square().sum(), 1)
            collector.step()
    assert model.weight.isfinite().all()
    assert len(collector.samples) == (optimizer.param_groups[0]["steps"] - 2) // 3 > 1


def test_collected_models_are_an_ensemble():
    model = nn.Linear(1, 1, bias=False)
    collector = Collector(model, burn_in=2, thinning=2)
    with pytest.raises(dubito.DubitoError, match="No sample"):
        collector.models()
    for step in range(1, 9):
        model.weight.data.fill_(step)
        collector.step()
    out = dubito.wrap(collector.models(), "regression")(torch.ones(1, 1))
    assert (out.mean.item(), out.epistemic.item()) == pytest.approx((6, 8 / 3))
