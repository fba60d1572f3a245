import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Laplace, Normal
from torch.testing import assert_close

import dubito
from dubito.nn import class_nll, gaussian_nll, laplace_nll, masked_mean, noisy_logit_nll, overlap_loss
from dubito.tasks import TASKS


@given(st.integers(0, 1000))
def test_the_regression_losses_are_the_densities(seed):
    mean, log_var, targets = torch.randn(3, 9, generator=torch.Generator().manual_seed(seed))
    std = (log_var / 2).exp()
    assert_close(gaussian_nll(mean, log_var, targets), -Normal(mean, std).log_prob(targets))
    assert_close(laplace_nll(mean, log_var, targets), -Laplace(mean, std / math.sqrt(2)).log_prob(targets))


@pytest.mark.parametrize("loss", [gaussian_nll, laplace_nll])
def test_loss_and_gradient_stay_finite_and_missing_targets_touch_nothing(loss):
    mean = torch.zeros(5, requires_grad=True)
    log_var = torch.tensor([-1e4, 1e4, -1e4, 0, 0], requires_grad=True)
    targets = torch.tensor([0, 3, 3, math.nan, math.inf])
    (value := masked_mean(loss(mean, log_var, targets), targets)).backward()
    assert value.isfinite() and mean.grad.isfinite().all() and log_var.grad.isfinite().all()
    assert log_var.grad[1] > 0 > log_var.grad[2]
    assert not mean.grad[3:].any() and not log_var.grad[3:].any()


def test_logit_noise_has_its_known_values():
    torch.manual_seed(0)
    logits, targets = torch.tensor([[0.0, 2.0]]), torch.tensor([0])
    assert noisy_logit_nll(logits, torch.full([1, 2], -40.0), targets) == pytest.approx(2.1269, abs=1e-4)
    assert noisy_logit_nll(logits, torch.zeros(1, 2), targets, 4000) == pytest.approx(1.6931, abs=0.02)
    out = dubito.wrap(nn.Identity(), "classification", "none", outputs="logits_log_var")(F.pad(logits, (0, 2)))
    assert -out.probs[0, 0].log() == pytest.approx(1.6931, abs=0.02) and out.epistemic == 0


def test_the_class_losses_skip_ignored_pixels():
    logits, targets = torch.randn(2, 4, 3, 5), torch.randint(-1, 3, (2, 3, 5))
    assert_close(masked_mean(class_nll(logits, targets), targets), F.cross_entropy(logits, targets, ignore_index=-1))
    # Class 0 has an IoU of 1/2 and class 1 of 2/3; class 2 is absent.
    sure = 50.0 * F.one_hot(torch.tensor([0, 1, 1, 1, 0]), 3)
    assert overlap_loss(sure, torch.tensor([0, 0, 1, 1, -1])) == pytest.approx(1 - (1 / 2 + 2 / 3) / 2)


@pytest.mark.parametrize(
    ("task", "options", "outputs"),
    [
        ("classification", {}, [0.3, -1.0, 2.0]),
        ("classification", {}, [0.7]),
        ("classification", {"outputs": "probs"}, [0.3]),
        ("regression", {"noise_variance": [2.0, 0.5]}, [1.0, 2.0]),
        ("regression", {"outputs": "mean_log_var"}, [1.0, 0.7]),
        ("regression", {"outputs": "mean_log_var", "noise": "laplace"}, [1.0, 0.7]),
    ],
)
def test_a_tasks_curvature_is_the_covariance_of_its_gradient(task, options, outputs):
    torch.manual_seed(0)
    selected = torch.tensor(outputs).expand(200_000, -1).clone().requires_grad_()
    out = dubito.wrap(nn.Identity(), task, "none", **options)(selected.detach())
    if task == "classification":
        targets = out.probs.multinomial(1)[:, 0]
    else:
        std = (out.aleatoric + torch.tensor(options.get("noise_variance", 0.0))).sqrt()
        targets = (Laplace(out.mean, std / math.sqrt(2)) if "noise" in options else Normal(out.mean, std)).sample()
    (gradients,) = torch.autograd.grad(TASKS[task](**options).nll(selected, targets).sum(), selected)
    root = TASKS[task](**options).curvature_root(selected.detach()[: len(outputs)], torch.eye(len(outputs)))
    assert_close(root.T @ root, gradients.T @ gradients / len(gradients), atol=0.01, rtol=0.03)
