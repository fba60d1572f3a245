import math

import numpy as np
import pytest
from pytest import approx

from dubito.core.errors import DubitoError
from dubito.metrics import kendall_tau, ranking_iou


def test_hand_computed_tau():
    assert kendall_tau([1, 2, 3, 4], [1, 3, 2, 4]) == approx(2 / 3)
    assert kendall_tau([1, 2, 3, 4, math.nan], [4, 3, 2, 1, 9]) == approx(-1)
    assert math.isnan(kendall_tau([1, 2, 3], [5, 5, 5]))
    assert math.isnan(kendall_tau([1], [1]))


def test_tau_equals_counting_pairs():
    errors, uncertainties = np.random.default_rng(0).integers(20, size=(2, 200))
    first, second = (np.sign(values[:, None] - values) for values in (errors, uncertainties))
    expected = (first * second).sum() / np.sqrt(np.abs(first).sum() * np.abs(second).sum())
    assert kendall_tau(errors, uncertainties) == approx(expected)


def test_unrelated_orders_score_chance():
    errors, uncertainties = np.random.default_rng(0).random((2, 100_000))
    assert kendall_tau(errors, uncertainties) == approx(0, abs=0.01)
    assert ranking_iou(errors, uncertainties, 0.5) == approx(1 / 3, abs=0.01)


def test_hand_computed_ranking_iou():
    assert ranking_iou([4, 3, 2, 1], [1, 4, 3, 2], 0.5) == approx(1 / 3)
    assert ranking_iou([4, 3, 2, 1], [4, 1, 2, 3], 0.01) == 1
    assert ranking_iou(np.arange(100), np.roll(np.arange(100), -1), 0.29) == approx(28 / 30)
    assert math.isnan(ranking_iou([], [], 0.5))


def test_constant_uncertainty_scores_chance_whatever_the_order():
    assert ranking_iou([4, 3, 2, 1], [0] * 4, 0.5) == ranking_iou([1, 2, 3, 4], [0] * 4, 0.5) == approx(1 / 3)


def test_bad_input_is_named():
    with pytest.raises(DubitoError, match="share of 10"):
        ranking_iou([1], [1], 10)
    with pytest.raises(DubitoError, match="for every frame"):
        kendall_tau([1, 2], [1])
