from itertools import islice

import pytest
import torch
from torch.testing import assert_close

import dubito
from dubito.neural_processes import Episode, NeuralProcess, function_episodes, image_episodes
from dubito.neural_processes.process import KINDS

X, Y = torch.randn(2, 3, 7, 1, generator=torch.Generator().manual_seed(0))


def lines():
    """Each function is a constant, which one point gives away."""
    while True:
        yield Episode(torch.randn(16, 8, 1), torch.randn(16, 1, 1).expand(-1, 8, -1), 4)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_learns_from_its_context_and_is_saved(kind, tmp_path):
    process = NeuralProcess(kind, width=16).fit(lines(), 250, learning_rate=0.01)
    assert 0 < process.log_likelihood(next(lines())) <= 1.38365
    state, out = torch.get_rng_state(), process.predict(X, Y * 0 + 0.7, X[:, :5])
    assert isinstance(out, dubito.RegressionPrediction) and out.mean.shape == (3, 1, 5)
    assert (out.mean - 0.7).abs().max() < 0.25 and out.aleatoric.min() >= 0.01 and torch.get_rng_state().equal(state)
    assert bool(process.predict(X, Y, X).epistemic.any()) == (kind[0] != "c")
    process.save(tmp_path)
    with pytest.raises(dubito.DubitoError, match="overwrite=True"):
        NeuralProcess(kind, width=8).save(tmp_path)
    process.save(tmp_path, overwrite=True)
    assert NeuralProcess.load(tmp_path).predict(X, Y * 0 + 0.7, X[:, :5]).total.equal(out.total)


@pytest.mark.parametrize("kind", ["cnp", "canp", "np", "anp"])
def test_the_order_of_the_context_does_not_matter(kind):
    process = NeuralProcess(kind, width=16)
    assert_close(process.predict(X, Y, X).mean, process.predict(X.flip(1), Y.flip(1), X).mean)


@pytest.mark.parametrize(("kind", "base"), [("bnp", "cnp"), ("banp", "canp")])
def test_without_adaptation_a_bootstrap_is_its_base_and_one_point_gives_its_mean(kind, base):
    process, plain = NeuralProcess(kind, width=16), NeuralProcess(base, width=16)
    plain.load_state_dict(process.state_dict(), strict=False)
    assert_close(process.bootstrapped(X[:, :1], Y[:, :1], 2)[1].mT, plain.predict(X[:, :1], Y[:, :1], X[:, :1]).mean)
    for layer in process.decoder.adaptation:
        layer.weight.data.zero_()
    assert_close(process.predict(X, Y, X).total, plain.predict(X, Y, X).total)


@pytest.mark.parametrize("kernel", ["rbf", "matern", "periodic"])
def test_the_functions_have_the_benchmarks_sizes_and_variance(kernel):
    episodes = list(islice(function_episodes(kernel, 64), 60))
    assert all(3 <= each.context <= each.x.shape[1] - 3 <= 46 for each in episodes)
    assert torch.stack([each.y.square().mean() for each in episodes]).mean() == pytest.approx(0.37, abs=0.03)


def test_images_are_completed_from_the_seen_pixels_alone():
    images, seen = torch.rand(4, 3, 5, 6), torch.rand(5, 6) < 0.3
    episode = next(image_episodes(images[:1], 2))
    rows, columns = ((episode.x[0] + 1) / 2 * torch.tensor([4, 5])).round().long().T
    assert episode.y[0].equal(images[0, :, rows, columns].T)
    process = NeuralProcess("bnp", 2, 3, width=16)
    out = process.complete(images, seen)
    assert out.mean.shape == out.total.shape == images.shape and out.mean.equal(
        process.complete(images * seen, seen).mean
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:, :0], Y[:, :0], X), "context is empty"),
        ((X[0], Y[0], X), r"give \(B, N, 1\)"),
        ((X, Y / 0, X), "NaN or infinity"),
        ((X, Y, X[:1]), "3 contexts"),
    ],
)
def test_bad_points_are_named(arguments, message):
    with pytest.raises(dubito.DubitoError, match=message):
        NeuralProcess("cnp", width=8).predict(*arguments)
