"""Only a gain over the calibrated plain model counts, and only beyond chance."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from objects import scenes
from scipy.optimize import minimize_scalar
from torch import nn
from worlds import labelled, noisy_line, oracle

import dubito
from dubito.evaluation.comparison import Comparison
from dubito.metrics.jackknife import Jackknife


@pytest.fixture
def judge(tmp_path, no_charts, quick_fits):
    def judge(predictor, batches):
        result = dubito.evaluate(predictor, batches, report=tmp_path / "report.html", overwrite=True)
        return result | {"headline": result["verdict"][0], "page": (tmp_path / "report.html").read_text()}

    return judge


def members():
    """Each is wrong in its own way, so their mean knows what no temperature can."""
    models = [oracle(), oracle()]
    for model, sign in zip(models, (1, -1), strict=True):
        model[0].weight.data += 0.5 * sign * torch.eye(4).roll(1, 0)
    return dubito.wrap(models, "classification")


@pytest.mark.parametrize("scale", [4, 30])
def test_a_temperature_alone_is_no_help_from_uncertainty(judge, scale):
    predictor = dubito.wrap(oracle(scale=scale), "classification", "none").calibrate(labelled(1000, seed=1, batch=500))
    ((logits, targets),) = data = labelled(2000, batch=2000)
    result = judge(predictor, data)
    best = minimize_scalar(lambda t: F.cross_entropy(logits.double() * scale / t, targets).item(), bounds=(1, 50))
    assert result["headline"] == "Uncertainty did not help here: the plain model with a temperature does as well."
    baseline = result["plain_calibrated"]
    assert (baseline["temperature"], baseline["nll"]) == pytest.approx((best.x, best.fun), rel=0.01)
    assert baseline["fitted_on"] == "the judged images" and "fitted on the judged images" in result["page"]


def test_a_real_gain_is_named_and_so_is_harm(judge):
    headline = judge(members(), labelled(3000, batch=1000))["headline"]
    assert headline.startswith("Uncertainty helped with") and "likelihood" in headline
    noisy = dubito.wrap(oracle(), "classification", rate=0.6)
    assert "the plain model did better" in judge(noisy, labelled(2000, batch=1000))["headline"]


def test_a_gain_needs_independent_images_that_were_not_learned_from(judge):
    data = labelled(3000, batch=1000)
    assert "helped" not in judge(members(), labelled(8))["headline"]
    assert "helped" not in judge(members(), [dubito.Batch(*batch, clips=[0] * 1000) for batch in data])["headline"]
    assert "cannot be judged" in judge(members().fit(data, novelty=False), data)["headline"]
    assert "counts for nothing" in judge(members().calibrate(data), data)["verdict"][1]


def test_sets_that_fail_to_cover_head_the_verdict(judge):
    easy = [(4 * logits, logits.argmax(1)) for logits, _ in labelled(100, seed=1)]
    headline = judge(members().calibrate(easy), labelled(3000, batch=1000))["headline"]
    assert headline.startswith("Uncertainty cannot be relied on here: the conformal sets hold")


def test_regression_is_held_against_a_fitted_variance_and_must_cover(judge):
    data = noisy_line(2000, lambda std: 3 * std)
    predictor = dubito.wrap(oracle(2), "regression", "none", outputs="mean_log_var")
    assert "the intervals hold 4" in judge(predictor, data)["headline"]
    result = judge(predictor.calibrate(noisy_line(1000, lambda std: 3 * std, seed=1)), data)
    assert result["headline"].endswith("the plain model with a fitted variance does as well.")
    assert result["plain_calibrated"]["variance_scale"] == pytest.approx([9], rel=0.1)
    assert result["rmse"] == pytest.approx((data[0][1] - data[0][0][:, 0]).square().mean().sqrt().item())


def test_the_jackknife_counts_units_and_not_rows():
    rng, units, found = np.random.default_rng(0), np.repeat(np.arange(12), 50), []
    jackknife = Jackknife(units)
    for _ in range(500):
        first, second = (jackknife.mean(units, rng.normal(size=12)[units]) for _ in range(2))
        found.append(first.against(second, 0))
    assert np.mean(np.array(found) == 1) == pytest.approx(0.01, abs=0.01)


def test_a_detectors_report_states_its_thresholds_and_the_matched_classes(judge, tmp_path):
    class Fixed(nn.Module):
        def forward(self, images):
            return {"boxes": torch.tensor([[[2.0, 2, 12, 12]]]), "probs": torch.tensor([[[0.9]]])}

    predictor = dubito.wrap(Fixed(), "detection", "none", min_score=0.137, nms_iou=0.61)
    batch = dubito.Batch(torch.rand(1, 3, 32, 32), objects=[scenes.truth([2, 2, 12, 13], size=(32, 32))])
    result = judge(predictor, [batch])
    assert result["settings"]["min_score"] == 0.137 and "<td>nms_iou</td><td>0.61</td>" in result["page"]
    (comparison := Comparison(predictor, batch, class_mapping=[("Auto", "car")])).add_all([batch])
    comparison.write(tmp_path / "mapped.html", "")
    assert "<td>Auto</td><td>car</td>" in (tmp_path / "mapped.html").read_text()
