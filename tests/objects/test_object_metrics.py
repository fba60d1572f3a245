import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from objects.scenes import grouped, truth
from scipy.stats import multivariate_normal

from dubito.calibration.objects import fit_objects
from dubito.core.evidence import Evidence
from dubito.metrics.matching import matched
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.pdq import PDQ, bivariate_cdf

BOX, STRAY = [10, 10, 20, 20], [30, 25, 40, 35]


def pdq(found, true):
    (metric := PDQ()).update(found, true)
    return metric.result() | vars(metric)


def test_pdq_equals_the_hand_computed_cases():
    assert pdq(grouped([[(BOX, [0.64])]]), truth(BOX))["pdq"] == pytest.approx(0.8, abs=1e-4)
    assert pdq(grouped([[(BOX, [0.64]), (STRAY, [0.9])]]), truth(BOX))["pdq"] == pytest.approx(0.4, abs=1e-4)
    assert pdq(grouped([[([10, 10, 19, 20], [1])]]), truth(BOX))["pdq_spatial"] == pytest.approx(0.039811, rel=1e-2)
    missing_most = pdq(grouped([[([10, 10, 14, 20], [1])]]), truth(BOX))
    assert [missing_most[key] for key in ("pdq", "true", "false", "missed")] == [0, 0, 1, 1]
    half = replace(
        grouped([[(BOX, [0.8])]]), mask_patches=torch.full([1, 10, 10], 0.5), mask_windows=torch.tensor([BOX]).float()
    )
    assert pdq(half, truth(BOX))["pdq"] == pytest.approx(0.63246, abs=1e-4)


def test_pixels_in_the_box_but_off_the_mask_are_free_and_a_crowd_counts_for_nothing():
    masks = torch.zeros(1, 40, 50, dtype=torch.bool)
    masks[0, 10:20, 10:20] = torch.eye(10, dtype=torch.bool)
    assert pdq(grouped([[(BOX, [1])]]), replace(truth(BOX), masks=masks))["pdq"] == pytest.approx(1, abs=1e-3)
    found = grouped([[(BOX, [1]), (STRAY, [1])]])
    assert pdq(found, truth(BOX, STRAY, crowd=[1]))["pdq"] == pytest.approx(1, abs=1e-3)
    assert matched(found, truth(BOX, [25, 20, 50, 40], crowd=[1])).is_right.tolist() == [True]


@given(st.floats(-0.95, 0.95))
def test_the_bivariate_cdf_is_scipys(correlation):
    xs, ys = np.array([-6, -1.2, 0.3, 2]), np.array([-0.5, 0.1, 7])
    expected = multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(np.stack(np.meshgrid(xs, ys), -1))
    np.testing.assert_allclose(bivariate_cdf(xs, ys, correlation), expected, atol=1e-4)


def test_gaussian_corners_equal_the_formula_pixel_by_pixel():
    near, far = [[2, 0.9], [0.9, 1]], [[1, -0.5], [-0.5, 3]]
    covariance = torch.block_diag(torch.tensor(near), torch.tensor(far))[None]
    found = replace(grouped([[([1, 2, 11, 10], [1])]], size=(12, 14)), box_covariance=covariance)
    pixels = np.stack(np.meshgrid(np.arange(14), np.arange(12)), -1).reshape(-1, 2)
    first = multivariate_normal([1, 2], near).cdf(pixels + 1, lower_limit=pixels * 0)
    # The reference has inclusive ends, and lets the far corner lie up to the last pixel's centre.
    second = multivariate_normal([10, 9], far).cdf(pixels * 0 + [13, 11], lower_limit=pixels - 1)
    probs = np.where((first < 0.0027) | (second < 0.0027) | (first * second < 0.0027), 0, first * second).reshape(
        12, 14
    )
    inside = np.zeros((12, 14), bool)
    inside[2:10, 2:11] = True
    expected = math.exp((np.log(probs[inside] + 1e-14).sum() + np.log(1 - probs[~inside]).sum()) / inside.sum())
    assert pdq(found, truth([2, 2, 11, 10], size=(12, 14)))["pdq_spatial"] == pytest.approx(expected, rel=1e-3)


def test_the_border_no_spread_and_empty_images_give_finite_scores():
    whole, metrics = [0, 0, 50, 40], ObjectMetrics()
    spread = grouped([[([-1, -1, 51, 39.5], [1])], [([-2, -1, 52, 40], [1])]])
    assert 0.7 < pdq(spread, truth(whole))["pdq"] <= 1
    assert pdq(grouped([[]]), truth())["pdq"] == 1
    for found, true in (
        (grouped([[]]), truth()),
        (grouped([[]]), truth(BOX)),
        (spread, truth()),
        (spread, truth(whole)),
    ):
        metrics.update(found, true)
    result = metrics.result()
    assert (result["true_positives"], result["false_positives"], result["objects"]) == (1, 1, 2)
    assert 0 < result["pdq"] < 1 / 3 and 0 < result["map"] < 1


def test_map_has_its_known_value_and_needs_no_detections():
    (metrics := ObjectMetrics()).update(grouped([[(STRAY, [0.9]), (BOX, [0.8])]]), truth(BOX))
    assert metrics.result()["map"] == pytest.approx(0.5) and metrics.result()["auroc_confidence"] == 0
    (metrics := ObjectMetrics()).update(grouped([[]]), truth(BOX))
    assert metrics.result()["map"] == 0 == metrics.result()["pdq"]


def test_scores_and_box_errors_have_their_known_values():
    metrics = ObjectMetrics()
    for box, score, risk in (([11, 10, 20, 23], 0.65, 0.1), (STRAY, 0.95, 0.9)):
        metrics.update(replace(grouped([[(box, [score])]]), risk=torch.tensor([risk])), truth(BOX))
    expected = {"auroc_confidence": 0, "auroc_risk": 1, "box_mae": 1, "ece": (0.35 + 0.95) / 2, "images": 2}
    assert {name: metrics.result()[name] for name in expected} == pytest.approx(expected)
    assert metrics.column("unit").tolist() == [0, 1]


def test_calibration_makes_scores_and_box_intervals_honest():
    rng, boxes = np.random.default_rng(0), np.array([[x, 20, x + 60, 80] for x in range(20, 900, 100)])

    def image():
        scores = rng.uniform(0.3, 0.99, len(boxes))
        moved = boxes + rng.normal(0, 2, boxes.shape)
        found = grouped([[(list(box), [score]) for box, score in zip(moved, scores, strict=True)]], size=(100, 1000))
        return found, truth(*boxes[rng.random(len(boxes)) < scores**3].tolist(), size=(100, 1000))

    calibration, units = fit_objects(((matched(*image()), None) for _ in range(100)), 0.9)
    before, after, covered = ObjectMetrics(), ObjectMetrics(), []
    for found, true in (image() for _ in range(100)):
        before.update(found, true)
        matches = after.update(calibration.after(found, Evidence()), true)
        lower, upper = matches.found.only(matches.is_right).box_interval
        covered += (matches.errors.abs() <= (upper - lower) / 2).flatten().tolist()
    before, after = before.result(), after.result()
    assert after["ece"] < 0.06 < 0.2 < before["ece"] and after["map"] == pytest.approx(before["map"])
    assert after["box_auce"] < 0.03 and np.mean(covered) == pytest.approx(0.91, abs=0.03) and units > 90
