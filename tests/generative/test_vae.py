import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch.distributions import Normal
from torch.testing import assert_close

import dubito
from dubito.models import VAE
from dubito.nn.latent import latent_at, log_density_ratio


def test_every_log_weight_of_the_exact_posterior_is_the_evidence():
    moments, normals = torch.tensor([0.5, math.log(0.5)]), torch.randn(9, 1)
    log_weights = Normal(latent_at(moments, normals)[:, 0], 1).log_prob(torch.ones(())) + log_density_ratio(
        moments, normals
    )
    assert log_weights.tolist() == pytest.approx([-1.51551] * 9, abs=1e-4)


@pytest.mark.parametrize("likelihood", ["bernoulli", "gaussian"])
@torch.no_grad()
def test_the_bound_rises_from_the_elbo_to_the_integral(likelihood):
    model, image = VAE((1, 2, 2), 1, 8, False, likelihood), torch.tensor([[[[1.0, 0], [0, 1]]]])
    model.decoder[0].weight *= 20 if likelihood == "bernoulli" else 3
    grid = torch.linspace(-7, 7, 4001)[:, None]
    exact = (model._log_likelihood(image, grid[:, None]) + Normal(0, 1).log_prob(grid)).logsumexp(0) + math.log(
        14 / 4000
    )
    many = image.expand(20_000, -1, -1, -1)
    elbo, one, five = model.elbo(many).mean(), model.bound(many, 1).mean(), model.bound(many, 5).mean()
    assert one == pytest.approx(elbo.item(), rel=0.02) and one < five < exact
    assert model.bound(image, 100_000) == pytest.approx(exact.item(), abs=0.02)


@pytest.mark.parametrize("convolutional", [True, False])
def test_it_predicts_like_any_model(convolutional, tmp_path):
    model, images = VAE((3, 13, 27), 4, 16, convolutional).eval(), torch.rand(2, 3, 13, 27)
    p = dubito.wrap(model, samples=6)
    out = p(images)
    assert out.mean.shape == images.shape == model.sample(2).shape and out.epistemic.min() > 0 < out.aleatoric.min()
    assert_close(out.epistemic, dubito.wrap(model, samples=6, runner="plain")(images).epistemic)
    assert_close(out.mean[1:], p(images[1:]).mean)
    p.save(tmp_path)
    assert_close(dubito.load(tmp_path)(images).total, out.total)
    with pytest.raises(dubito.DubitoError, match=r"takes \(B, 3, 13, 27\)"):
        model.anomaly(images[..., :5])


def bar(place):
    pixels = np.zeros((16, 16), np.uint8)
    pixels[:, place : place + 4] = 255
    return pixels


def test_the_command_trains_on_a_bare_folder(tmp_path, monkeypatch):
    from dubito.cli import main

    (tmp_path / "data").mkdir()
    for number in range(24):
        Image.fromarray(bar(number % 12)).save(tmp_path / "data" / f"{number}.png")
    monkeypatch.chdir(tmp_path)
    command = "dubito train --task vae --data data --out run --epochs 40 --batch-size 8 --width 64 --learning-rate 0.01"
    monkeypatch.setattr("sys.argv", command.split())
    with pytest.raises(SystemExit, match="0"):
        main()
    p = dubito.load("run")
    assert p.model.is_binary and (p.predict(bar(3)).mean[0, 0].numpy() - bar(3) / 255).std() < 0.25
    usual, turned = p.model.anomaly(torch.cat([p.prepare(np.dstack([each] * 3)) for each in (bar(3), bar(3).T)]))
    assert turned > 3 * usual and len(list((tmp_path / "run/curves").glob("*.png"))) == 4
