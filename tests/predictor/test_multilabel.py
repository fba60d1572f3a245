"""A sigmoid for each class, against answers that are known."""

import math

import pytest
import torch
from sklearn.metrics import average_precision_score, f1_score, jaccard_score, log_loss, recall_score
from torch import nn
from torch.testing import assert_close

import dubito


def too_sure(dense, *last):
    """Its logits are three times the true ones, which are its input."""
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 3 * torch.eye(3).view(3, 3, 1, 1)
    return nn.Sequential(layer, *([] if dense else [nn.Flatten()]), *last)


def wrapped(dense, *last, method="none", **options):
    task = "segmentation" if dense else "classification"
    return dubito.wrap(too_sure(dense, *last), task, method, multilabel=True, **options)


def data(dense, seed):
    generator = torch.Generator().manual_seed(seed)
    images = 2 * torch.randn((200, 3, 8, 8) if dense else (4000, 3, 1, 1), generator=generator)
    images[:, 2] -= 3  # a rare label
    targets = images.sigmoid().bernoulli(generator=generator)
    return images, targets if dense else targets.flatten(1)


both = pytest.mark.parametrize("dense", [False, True], ids=["images", "regions"])


@both
@pytest.mark.parametrize("last", [[], [nn.Sigmoid()]], ids=["logits", "sigmoid"])
def test_each_label_has_its_own_probability_and_entropy(dense, last):
    images = data(dense, 0)[0][:5] / 3
    out, expected = wrapped(dense, *last)(images), too_sure(dense)(images).sigmoid().detach()
    assert_close(out.probs, expected)
    assert_close(out.total, torch.distributions.Bernoulli(expected).entropy())
    assert out.labels.equal(expected > 0.5) and out.labels.sum(1).max() > 1


@both
def test_the_metrics_are_those_of_scikit_learn(dense):
    images, targets = data(dense, 0)
    found = dubito.evaluate(predictor := wrapped(dense), list(zip(images.split(150), targets.split(150), strict=True)))
    probs, truth = (each.movedim(1, -1).reshape(-1, 3).numpy() for each in (predictor(images).probs, targets))
    assert found["map"] == pytest.approx(average_precision_score(truth, probs), abs=0.003)
    assert found["f1"] == pytest.approx(f1_score(truth, probs > 0.5, average="macro"))
    assert found["miou"] == pytest.approx(jaccard_score(truth, probs > 0.5, average="macro"))
    assert found["class_accuracy"] == pytest.approx(recall_score(truth, probs > 0.5, average="macro"))
    assert found["nll"] == pytest.approx(log_loss(truth.ravel(), probs.ravel()), rel=0.01)


@both
def test_calibration_finds_the_temperature_and_keeps_its_coverage(dense):
    val, (images, targets) = data(dense, 1), data(dense, 2)
    val[1][::2, 1] = math.nan
    predictor = wrapped(dense).calibrate([val], coverage=0.9)
    out, is_true = predictor(images), targets == 1
    assert predictor.calibration.temperature == pytest.approx(3, rel=0.08)
    assert out.risk.mean() == pytest.approx((out.labels != is_true).float().mean().item(), abs=0.01)
    assert dubito.evaluate(predictor, [(images, targets)])["conformal_coverage"] == pytest.approx(0.9, abs=0.02)
    assert out.mask(2)[is_true[:, 2]].float().mean() == pytest.approx(0.9, abs=0.04)
    assert out.sets[:, 2][is_true[:, 2]].float().mean() < 0.8


@both
def test_the_closed_form_agrees_with_its_draws(dense):
    images, targets = (each[:12] for each in data(dense, 0))
    options = {"method": "laplace", "prior_precision": 1.0, "samples": 2000}
    closed, drawn = (
        wrapped(dense, closed_form=each, **options).fit([(images, targets)], novelty=False)(images / 4)
        for each in (True, False)
    )
    assert_close(closed.probs, drawn.probs, atol=0.03, rtol=0)
    assert closed.epistemic.mean() == pytest.approx(drawn.epistemic.mean().item(), rel=0.3)


def test_a_saved_folder_stays_multilabel_when_its_task_is_named_again(tmp_path):
    predictor = wrapped(True).calibrate([data(True, 1)])
    predictor.save(tmp_path)
    images = data(True, 2)[0][:2]
    for options in ({}, {"task": "segmentation"}, {"task": "segmentation", "multilabel": True}):
        assert_close(dubito.load(tmp_path, too_sure(True), **options)(images).risk, predictor(images).risk)
    with pytest.warns(UserWarning, match="calibration"):
        assert dubito.load(tmp_path, too_sure(True), multilabel=False)(images).labels.shape == (2, 8, 8)


@both
def test_channels_in_another_order_are_refused_with_the_cure(dense):
    images, targets = data(dense, 0)
    with pytest.raises(dubito.DubitoError, match=r"give targets\[:, \[1, 2, 0\]\]"):
        dubito.evaluate(wrapped(dense), [(3 * images, targets[:, [2, 0, 1]])])
    assert targets[:, [2, 0, 1]][:, [1, 2, 0]].equal(targets)


def test_targets_that_could_be_misread_are_refused():
    images, targets = data(True, 0)
    for wrong, words in ((targets * 255, "hold 255"), (targets[:, 0], "have shape"), (targets / 2, "hold 0.5")):
        with pytest.raises(dubito.DubitoError, match=f"{words}.*a channel for each of the 3 classes"):
            wrapped(True).calibrate([(images, wrong)])
    with pytest.raises(dubito.DubitoError, match="give multilabel=True"):
        dubito.wrap(too_sure(True, nn.Sigmoid()), "segmentation", "none")(images)
    with pytest.raises(dubito.DubitoError, match="not for regression"):
        dubito.wrap(too_sure(True), "regression", multilabel=True)
