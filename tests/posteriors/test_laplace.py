import copy

import laplace
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from small_tasks import fitted, world, wrapped
from timm.layers import StdConv2d
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.core.maps import Maps
from dubito.core.summary import ClassSummary
from dubito.posteriors.parts.kronecker import as_matrices, as_tensors

pytestmark = pytest.mark.usefixtures("quick_fits")


def correlation(first, second):
    return torch.stack([first.flatten(), second.flatten()]).corrcoef()[0, 1]


def test_two_points_have_the_known_variance():
    model = nn.Linear(1, 1, bias=False)
    model.weight.data.fill_(2 / 3)
    p = dubito.wrap(model, "regression", "laplace", prior_precision=1, noise_variance=1)
    out = p.fit([(torch.ones(2, 1), torch.ones(2))])(torch.ones(1, 1))
    assert (out.mean.item(), out.epistemic.item()) == pytest.approx((2 / 3, 1 / 3))


@pytest.mark.parametrize("closed_form", [True, False])
def test_it_equals_bayesian_linear_regression(closed_form):
    model, inputs, new = nn.Linear(4, 2), torch.randn(30, 4) * torch.tensor([1, 2, 0.1, 1]), 3 * torch.randn(7, 4)
    options = {"prior_precision": 2.0, "noise_variance": [0.25, 4.0], "closed_form": closed_form, "samples": 6000}
    p = dubito.wrap(model, "regression", "laplace", **options).fit([(inputs, torch.randn(30, 2))])
    design, new_design = F.pad(inputs, (0, 1), value=1), F.pad(new, (0, 1), value=1)
    covariances = [(design.T @ design / noise + 2 * torch.eye(5)).inverse() for noise in (0.25, 4.0)]
    expected = torch.stack([(new_design @ each * new_design).sum(1) for each in covariances], 1)
    assert_close(p(new).epistemic, expected, rtol=1e-4 if closed_form else 0.1, atol=0)
    assert_close(p(new).mean, model(new).detach(), atol=1e-4, rtol=0)


def test_the_chosen_prior_has_the_greatest_evidence():
    model, inputs = nn.Linear(5, 1, bias=False), torch.randn(20, 5)
    p = dubito.wrap(model, "regression", "laplace", prior_precision="evidence", noise_variance=1)
    best = p.fit([(inputs, torch.randn(20))]).posterior.learned.prior_precision

    def evidence(prior):
        precision = inputs.T @ inputs + prior * torch.eye(5)
        return -(prior * model.weight.square().sum() + (precision / prior).logdet()) / 2

    assert evidence(best) > max(evidence(best * 1.1), evidence(best / 1.1))


@pytest.mark.parametrize(
    "create",
    [
        lambda: nn.Conv2d(4, 6, 3, 1, 1, padding_mode="reflect"),
        lambda: nn.Conv2d(4, 6, (1, 3), padding="same", groups=2, bias=False),
        lambda: nn.ConvTranspose2d(4, 6, 1, groups=2, bias=False),
    ],
)
def test_a_convolution_has_the_exact_fisher_of_regression(create):
    layer, images = create(), torch.randn(5, 4, 6, 7)
    targets = torch.randn(5, 6, 6, 7).masked_fill(torch.rand(5, 1, 6, 7) < 0.3, torch.nan)
    p = dubito.wrap(layer, "regression", "laplace", prior_precision=1, noise_variance=1, pixels_per_observation=1)
    (factors,) = p.fit([(images, targets)]).posterior.learned.factors
    direction = torch.randn_like(as_matrices(layer))
    change = torch.func.functional_call(layer, as_tensors(layer, direction), images)[targets.isfinite()]
    rotated = factors.output_vectors.mT @ direction @ factors.input_vectors
    assert (rotated.square() * factors.curvatures).sum() == pytest.approx(change.square().sum().item(), rel=1e-3)


@pytest.mark.parametrize("where", ["head", "all"])
def test_it_agrees_with_laplace_torch(where):
    model = nn.Sequential(nn.Linear(4, 6, bias=False), nn.Tanh(), nn.Linear(6, 3, bias=False))
    inputs, new = torch.randn(300, 4), 2 * torch.randn(40, 4)
    data = torch.utils.data.TensorDataset(inputs, model(inputs).softmax(1).multinomial(1)[:, 0])
    loader = torch.utils.data.DataLoader(data, 50)
    theirs = laplace.Laplace(copy.deepcopy(model), "classification", where.replace("head", "last_layer"), "kron")
    theirs.prior_precision = 20.0
    theirs.fit(loader)
    draws = theirs.predictive_samples(new, pred_type="nn", n_samples=3000)
    information = torch.special.entr(draws.mean(0)).sum(1) - torch.special.entr(draws).sum(2).mean(0)
    out = dubito.wrap(model, "classification", "laplace", 3000, where=where, prior_precision=20.0).fit(loader)(new)
    assert_close(out.probs, draws.mean(0), atol=0.01, rtol=0)
    assert_close(out.epistemic, information, atol=0, rtol=0.12)


@given(seed=st.integers(0, 1000), classes=st.integers(2, 8), std=st.sampled_from([0.05, 0.5, 1.0]))
def test_the_closed_form_is_near_many_logit_draws(seed, classes, std):
    source = torch.Generator().manual_seed(seed)
    means, basis = 2 * torch.randn(1, 50, classes, generator=source), torch.randn(classes, classes, generator=source)
    basis, stds = torch.linalg.qr(basis).Q, std * (0.5 + torch.rand(1, 50, classes, generator=source))
    normals = torch.randn(4000, 1, classes, generator=source)
    closed, drawn = (ClassSummary((50, classes), means, variance=True) for _ in range(2))
    closed.add(Maps(torch.cat([means, stds], 2), basis=basis))
    drawn.add(Maps(means + (stds * torch.cat([normals, -normals])) @ basis.T))
    closed, drawn = closed.result(), drawn.result()
    assert (closed.probs - drawn.probs).abs().max() < 0.06 * std
    for found, expected in ((closed.epistemic, drawn.epistemic), (closed.variance, drawn.variance)):
        assert (found - expected).abs().mean() < (0.06 + 0.2 * std) * expected.mean()


@pytest.mark.parametrize("kind", ["segmentation", "depth"])
def test_closed_form_maps_agree_with_many_weight_draws(kind):
    images, options = world(kind).val[0][0], {"prior_precision": 10.0, "pixels_per_observation": 8}
    drawn = fitted(kind, "laplace", closed_form=False, samples=600, **options)(images)
    exact, narrow = (fitted(kind, "laplace", rank=rank, **options) for rank in (160, 36))
    assert exact.samples == 1 and "closed form" in exact.describe()
    assert correlation(exact(images).epistemic, drawn.epistemic) > 0.9
    assert correlation(narrow(images).epistemic, exact(images).epistemic) > 0.85
    assert narrow(images).epistemic.mean() == pytest.approx(exact(images).epistemic.mean().item(), rel=0.1)


@pytest.mark.parametrize("method", ["laplace", "distill"])
def test_a_model_that_ends_in_a_softmax_takes_draws_instead(method):
    each = world("classification")
    ending = nn.Sequential(each.model, nn.Softmax(1))
    options = {"prior_precision": 5.0, "samples": 2000} if method == "laplace" else {"steps": 200}
    drawn = fitted("classification", method, ending, outputs="probs", **options)
    closed = fitted("classification", method, **options)
    assert drawn.samples > 1 == closed.samples
    assert_close(drawn(each.train[0][0]).probs, closed(each.train[0][0]).probs, atol=0.04, rtol=0)
    assert correlation(drawn(each.train[0][0]).epistemic, closed(each.train[0][0]).epistemic) > 0.85


@pytest.mark.parametrize("sharpness", [0.3, 1, 5])
def test_on_fresh_data_it_helps_an_overconfident_model_and_hardly_harms_another(sharpness):
    truth = nn.Conv2d(3, 3, 1, bias=False).requires_grad_(False)
    truth.weight.copy_(1.5 * torch.eye(3)[:, :, None, None])

    def drawn(count):
        images = torch.randn(count, 3, 8, 8)
        return [(images, torch.distributions.Categorical(logits=truth(images).movedim(1, -1)).sample())]

    model, fresh = copy.deepcopy(truth), drawn(128)
    model.weight *= sharpness
    p = dubito.wrap(model, "segmentation", "laplace").fit(drawn(32), drawn(32))
    ours, plain = (dubito.evaluate(each, fresh)["nll"] for each in (p, p.plain()))
    assert ours < plain * (0.8 if sharpness > 1 else 1.005)
    if sharpness != 1:  # the noise softens the model, which suits one of the two
        assert ("That is worse" in p.notes[-1]) == (sharpness < 1)


def test_what_cannot_be_done_is_refused():
    images = world("classification").val[0][0]
    with pytest.raises(dubito.DubitoError, match="closed form needs"):
        fitted("classification", "laplace", where="all", closed_form=True)
    with pytest.raises(dubito.DubitoError, match="closed_form=False"):
        fitted("classification", "laplace")(images, draws=True)
    with pytest.raises(dubito.DubitoError, match="normalises or computes its weights"):
        fitted("segmentation", "laplace", nn.Sequential(StdConv2d(3, 3, 3)))
    with pytest.raises(dubito.DubitoError, match="learns from labels"):
        wrapped("classification", "laplace").fit([images])
    with pytest.raises(dubito.DubitoError, match="limit is 10,000"):
        dubito.wrap(nn.Linear(10_000, 1), "regression", "laplace").fit([(torch.randn(4, 10_000), torch.randn(4))])
