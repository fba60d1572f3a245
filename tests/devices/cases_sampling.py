"""Samplers and optimizers. They draw on the device, so they are held to known answers and to their seeds."""

import math
import warnings

import pytest
import torch
from devices.samples import IMAGES, always, batches, net, same_weights
from pytest import approx

import dubito
from dubito import mcmc
from dubito.neural_processes import NeuralProcess, function_episodes, image_episodes


def normal(points):
    return -points.square().sum(1) / 2


@pytest.mark.parametrize("sampler", [mcmc.hmc, mcmc.metropolis_hastings, mcmc.gibbs])
def test_chains_find_a_gaussian(repeats, sampler):
    starts = torch.randn(2000, 2, generator=torch.Generator().manual_seed(0))

    def case(device):
        with warnings.catch_warnings(action="ignore", category=mcmc.NotMixedWarning):
            chains = sampler(normal, starts.to(device), 4, warmup=4 if sampler is mcmc.gibbs else 26, until_mixed=False)
        return chains.samples[-1]

    (samples,) = repeats(case)
    assert (samples.mean(), samples.std()) == approx((0, 1), abs=0.07) and (samples != starts).float().mean() > 0.9


def test_independent_samples_find_a_gaussian(repeats):
    def case(device):
        proposal = torch.distributions.Normal(torch.zeros(2, device=device), 2.0)
        weighted = mcmc.importance_sampling(normal, proposal)
        assert weighted.mean().device == proposal.mean.device
        return [weighted.mean(), weighted.log_evidence, mcmc.rejection_sampling(normal, proposal, 4.0)]

    mean, log_evidence, exact = repeats(case)
    assert mean.abs().max() < 0.05 and (log_evidence, exact.std()) == approx((math.log(2 * math.pi), 1), abs=0.05)


@pytest.mark.parametrize("kind", always(["np", "banp"], "np"))
def test_a_neural_process_learns(repeats, kind):
    def case(device):
        x = torch.tensor([[[-1.0], [0.0], [1.5]]])
        with same_weights():
            process = NeuralProcess(kind, width=8).to(device)
        process.fit(function_episodes("rbf"), steps=2).save("process")
        return process.predict(x, x.sin(), x).total

    repeats(case)


def test_a_neural_process_completes_images(agrees):
    def case(device):
        with same_weights():
            process = NeuralProcess("cnp", 2, 3, 8).to(device)
        images = IMAGES.to(device)
        return process.fit(image_episodes(images), steps=1).complete(images, images[0, 0] > 1).mean

    agrees(case)


@pytest.mark.parametrize("kind", [dubito.optim.SGLD, dubito.optim.PSGLD, dubito.optim.SGHMC])
def test_langevin_noise_follows_its_seed_on_each_device(repeats, kind):
    def case(device):
        weights = [torch.zeros(2000, device=each, requires_grad=True) for each in ("cpu", device)]
        for each in weights:
            each.grad = torch.ones_like(each)
        kind(weights, 1e-2, 1).step()
        return weights

    on_cpu, on_device = repeats(case)
    assert on_device.std() / on_cpu.std() == approx(1, abs=0.1) and not on_device.equal(on_cpu)


def test_a_loop_of_ones_own(repeats):
    def case(device):
        torch.manual_seed(0)  # the Bayesian layers draw from it, as dropout would
        model = dubito.nn.to_bayesian(net("classification")).to(device).train()
        optimizer, collector = dubito.optim.SGHMC(model.parameters(), 1e-4, 100), dubito.optim.Collector(model)
        for images, labels in batches("classification", 0, device):
            (dubito.nn.class_nll(model(images), labels).mean() + dubito.nn.penalty(model) / 100).backward()
            optimizer.step()
            collector.step()
        predictors = dubito.wrap(collector.models(), "classification"), dubito.wrap(model, "classification", "bbb")
        return [p(IMAGES).total for p in predictors]

    repeats(case)
