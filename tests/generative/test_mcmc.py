import math

import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Beta, MultivariateNormal, Normal, Uniform

import dubito
from dubito import mcmc
from dubito.mcmc.adaptation import Tuning
from dubito.mcmc.hamiltonian import leapfrog, state_at

pytestmark = pytest.mark.filterwarnings("error::dubito.mcmc.NotMixedWarning")
COVARIANCE = torch.tensor([[100.0, 0.95], [0.95, 0.01]])


def coin(points):
    return 70 * points[:, 0].log() + 48 * (1 - points[:, 0]).log()


def bounded(points):
    """Its density is greatest at the edge."""
    return torch.where((points[:, 0] >= 0) & (points[:, 0] <= 2), -points[:, 0], -math.inf)


# Each target: its log density, a start, the law of its first coordinate, a proposal and a bound for it.
TARGETS = {
    "coin": (coin, [0.2], stats.beta(71, 49), Uniform(0.0, 1.0), -79.7),
    "gaussian": (
        MultivariateNormal(torch.tensor([1.0, -2.0]), COVARIANCE).log_prob,
        [0.0, 0.0],
        stats.norm(1, 10),
        MultivariateNormal(torch.tensor([1.0, -2.0]), 2 * COVARIANCE),
        math.log(2),
    ),
    "bounded": (bounded, [1.0], stats.truncexpon(2), Uniform(-1.0, 3.0), math.log(4)),
}


def assert_follows(values, law, effective):
    """Within four standard errors."""
    assert effective > 500
    assert abs(values.mean() - law.mean()) < 4 * law.std() / effective**0.5
    for share in (0.1, 0.5, 0.9):
        assert (
            abs((values < law.ppf(share)).float().mean() - share) < 4 * (share * (1 - share) / effective) ** 0.5 + 2e-3
        )


@pytest.mark.parametrize("name", TARGETS)
@pytest.mark.parametrize(("sampler", "steps"), [(mcmc.metropolis_hastings, 800), (mcmc.hmc, 300), (mcmc.gibbs, 500)])
def test_each_chain_sampler_follows_each_target(sampler, steps, name):
    log_prob, start, law, *_ = TARGETS[name]
    state = torch.get_rng_state()
    chains = sampler(log_prob, torch.tensor([start] * 48), steps=steps, seed=1)
    assert chains.samples.shape == (steps, 48, len(start)) and torch.get_rng_state().equal(state)
    assert_follows(chains.samples[..., 0], law, float(chains.effective_samples()[0]))
    if name == "gaussian":
        assert chains.samples.flatten(0, 1).T.corrcoef()[0, 1] == pytest.approx(0.95, abs=0.01)


@pytest.mark.parametrize("name", TARGETS)
def test_the_independent_samplers_follow_each_target(name):
    log_prob, _, law, proposal, bound = TARGETS[name]
    assert_follows(mcmc.rejection_sampling(log_prob, proposal, bound, 5000)[:, 0], law, 5000)
    weighted = mcmc.importance_sampling(log_prob, proposal, 40_000)
    assert abs(weighted.mean()[0] - law.mean()) < 4 * law.std() / weighted.effective_samples**0.5
    evidence = {
        "coin": math.lgamma(71) + math.lgamma(49) - math.lgamma(120),
        "gaussian": 0,
        "bounded": math.log(1 - math.exp(-2)),
    }
    assert weighted.log_evidence == pytest.approx(evidence[name], abs=0.04)
    with pytest.raises(dubito.DubitoError, match="more than log_bound"):
        mcmc.rejection_sampling(log_prob, proposal, bound - 1)


def normal(points):
    return -points.square().sum(1) / 2


def test_without_a_warmup_nothing_is_tuned_and_the_known_rate_holds():
    start = torch.randn(400, 1, generator=torch.Generator().manual_seed(0))
    chains = mcmc.metropolis_hastings(normal, start, 500, warmup=0, step_size=2.4)
    assert chains.step_size == 2.4 and chains.acceptance.mean() == pytest.approx(0.4423, abs=0.005)
    assert chains.samples.equal(mcmc.metropolis_hastings(normal, start, 500, warmup=0, step_size=2.4).samples)


def test_an_asymmetric_proposal_is_corrected():
    def scaled(points):
        factors = torch.randn_like(points).exp()
        return points * factors, factors.log()[:, 0]

    chains = mcmc.metropolis_hastings(lambda x: -x[:, 0], torch.ones(64, 1), propose=scaled)
    assert chains.samples.mean() == pytest.approx(1, abs=0.03)


def test_one_leapfrog_has_its_known_value():
    end, momentum = leapfrog(
        normal, state_at(normal, torch.ones(1, 1)), torch.zeros(1, 1), Tuning(0.1, torch.ones(1)), 1
    )
    assert (end.points.item(), momentum.item()) == pytest.approx((0.995, -0.09975))


def test_gibbs_on_its_conditionals_has_the_known_autocorrelation():
    conditionals = [lambda x, other=other: Normal(0.8 * x[:, other], 0.6).sample() for other in (1, 0)]
    first = mcmc.gibbs(conditionals, torch.zeros(100, 2), 500).samples[..., 0]
    assert first.var() == pytest.approx(1, abs=0.04) and (first[1:] * first[:-1]).mean() == pytest.approx(
        0.64, abs=0.04
    )


@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_the_warmup_finds_any_scale(scale):
    for sampler, steps in ((mcmc.metropolis_hastings, 500), (mcmc.hmc, 100)):
        assert sampler(lambda x: normal(x / scale), torch.zeros(32, 2), steps).samples.std() == pytest.approx(
            scale, rel=0.08
        )


@pytest.mark.parametrize("sampler", [mcmc.metropolis_hastings, mcmc.hmc])
def test_chains_in_different_modes_are_refused(sampler):
    arguments = lambda x: normal(x.abs() - 50), torch.tensor([[-50.0], [50.0]] * 4), 100
    with pytest.raises(mcmc.NotMixedError, match=r"1,600 steps.*until_mixed=False") as caught:
        sampler(*arguments, warmup=100)
    with pytest.warns(mcmc.NotMixedWarning, match="R-hat"):
        chains = sampler(*arguments, warmup=100, until_mixed=False)
    assert not caught.value.chains.mixed and not chains.mixed and chains.r_hat()[0] > 1.5


def test_chains_run_on_until_they_are_samples_of_the_target():
    """Untuned, they need about 200 steps to come down from their start."""
    chains = mcmc.metropolis_hastings(normal, torch.full((500, 1), 60.0), 5, warmup=0, step_size=1.0)
    assert chains.mixed and chains.thinning > 1 and chains.samples.shape == (5, 500, 1)
    assert (chains.samples.mean(), chains.samples.std()) == pytest.approx((0, 1), abs=0.1)


@pytest.mark.parametrize("sampler", [mcmc.metropolis_hastings, mcmc.hmc, mcmc.gibbs])
def test_the_seed_covers_a_density_that_draws(sampler):
    def run():
        options = {"warmup": 0, "until_mixed": False}
        with pytest.warns(mcmc.NotMixedWarning):
            return sampler(lambda x: normal(x) + torch.randn(len(x)) / 9, torch.zeros(8, 1), 3, **options).samples

    before = torch.get_rng_state()
    first = run()
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(1)
    assert run().equal(first)


def test_a_constant_coordinate_counts_as_mixed():
    assert mcmc.gibbs([lambda x: torch.randn(len(x)), lambda x: torch.ones(len(x))], torch.zeros(8, 2), 200).mixed


@pytest.mark.parametrize("sampler", [mcmc.metropolis_hastings, mcmc.hmc, mcmc.gibbs])
@pytest.mark.parametrize(
    ("log_prob", "init", "message"),
    [
        (coin, [[0.5], [2.0]], "is nan at the start of chain 1"),
        (bounded, [[5.0]], "is -inf at the start of chain 0"),
        (lambda x: -x, [[0.5]], r"gave shape \(1, 1\)"),
        (coin, [0.5, 0.6], r"shape \(chains, dimensions\)"),
        (lambda x: Beta(2.0, 2.0, validate_args=True).log_prob(x[:, 0]), [[3.0]], "minus infinity outside its support"),
    ],
)
def test_a_bad_start_or_shape_is_named(sampler, log_prob, init, message):
    with pytest.raises(dubito.DubitoError, match=message):
        sampler(log_prob, init)


def test_hmc_over_weights_is_bayesian_linear_regression():
    """y = wx at (1, 1) twice, with unit noise and prior: mean 2/3, variance 1/3."""
    p = dubito.wrap(
        nn.Linear(1, 1, bias=False), "regression", "hmc", noise_variance=1, members=1000, chains=16, steps=100
    )
    out = p.fit([(torch.ones(2, 1), torch.ones(2))], novelty=False)(torch.ones(1, 1))
    assert (out.mean.item(), out.epistemic.item()) == pytest.approx((2 / 3, 1 / 3), abs=0.05)
    assert "not mixed" not in p.notes[0]
