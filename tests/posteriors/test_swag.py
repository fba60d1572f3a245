import pytest
import torch
from small_tasks import fitted, world, wrapped
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.posteriors.swag import SWAG, Moments

pytestmark = pytest.mark.usefixtures("quick_fits")


def test_the_moments_are_those_of_the_paper():
    iterates = [{"w": torch.tensor([value, 1000 + value / 64])} for value in (1.0, 3.0, 8.0, 4.0)]
    moments = Moments.of(iterates, rank=3, scale=0.5)
    assert moments.means[0].tolist() == [4, 1000 + 4 / 64]
    assert moments.stds[0].tolist() == pytest.approx([6.5**0.5, 6.5**0.5 / 64], rel=1e-3)
    assert moments.deviations[0][:, 0].tolist() == [3 - 2, 8 - 4, 4 - 4]  # each less the running mean


def test_draws_have_half_of_each_covariance_across_tensors():
    # The weight and the bias move against each other, so draws that treated them apart would be too wide.
    path = torch.randn(12, 1).cumsum(0) * torch.tensor([1.0, -1.0]) + 0.3 * torch.randn(12, 2)
    learned = Moments.of([{"weight": each[:1, None], "bias": each[1:]} for each in path], rank=5, scale=0.5)
    p = dubito.wrap(nn.Linear(1, 1), "regression", "none").variant(posterior=SWAG(learned=learned), samples=1000)
    inputs = torch.tensor([[-1.0], [0.0], [1.0]])
    outs, features = [p(inputs, seed=seed) for seed in range(8)], torch.cat([inputs, torch.ones(3, 1)], 1)

    deviations = (path - path.cumsum(0) / torch.arange(1, 13)[:, None])[-5:]
    covariance = (path.var(0, correction=0).diag() + deviations.T @ deviations / 4) / 2
    assert_close(outs[0].mean[:, 0], features @ path.mean(0), atol=1e-4, rtol=0)
    found = torch.stack([out.epistemic[:, 0] for out in outs]).mean(0)
    assert_close(found, (features @ covariance @ features.T).diag(), atol=0, rtol=0.08)


def test_on_a_line_it_finds_the_optimum_and_the_stationary_variance_of_sgd():
    """That is rate / (2 * 32 examples * (1 - momentum)), by Mandt et al. (2017), even if the loader has one batch."""
    inputs = torch.randn(512, 4)
    targets = inputs.sum(1) + torch.randn(512)
    model = nn.Linear(4, 1, bias=False)
    model.weight.data.fill_(1.5)
    options = {"noise_variance": 1.0, "learning_rate": 0.03, "steps": 1500, "snapshots": 200}
    learned = dubito.wrap(model, "regression", "swag", **options).fit([(inputs, targets)]).posterior.learned
    assert_close(learned.means[0], torch.linalg.lstsq(inputs, targets[:, None]).solution.T, atol=0.03, rtol=0)
    assert learned.stds[0].square().mean() == pytest.approx(0.03 / (2 * 32 * 0.1), rel=0.25)
    assert learned.deviations[0].shape == (20, 1, 4)


def test_where_chooses_the_layers():
    assert fitted("segmentation", "swag").posterior.learned.names == ["head.weight", "head.bias"]
    p = fitted("segmentation", "swag", where="all")
    assert len(p.posterior.learned.names) == 6
    assert dubito.evaluate(p, world("segmentation").val)["accuracy"] > 0.6


@pytest.mark.parametrize("option", [{"rank": 1}, {"snapshots": 2.5}, {"steps": 1}, {"scale": 0}])
def test_bad_options_are_named(option):
    with pytest.raises(dubito.DubitoError, match=f"{next(iter(option))} is "):
        wrapped("classification", "swag", **option)
