import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Categorical
from torch.testing import assert_close

from dubito.core.maps import Maps, resized
from dubito.core.prediction import resize_maps
from dubito.core.summary import ClassSummary, RegressionSummary

LIKE = torch.empty(0)


def class_summary(logits):
    summary = ClassSummary(logits.shape[1:], LIKE, variance=True)
    summary.add(Maps(logits))
    return summary


def test_hand_computed_class_measures():
    out = class_summary(torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log()).result()
    assert out.probs[0].tolist() == pytest.approx([0.7, 0.3])
    assert out.class_variance[0].tolist() == pytest.approx([0.04, 0.04], abs=1e-6)
    found = [
        out.total,
        out.aleatoric,
        out.epistemic,
        out.variance,
        out.confidence,
        out.variation_ratio,
        out.labels,
    ]
    assert [each.item() for each in found] == pytest.approx([0.61086, 0.50912, 0.10175, 0.04, 0.7, 0.3, 0], abs=1e-5)


def test_hand_computed_variance_split():
    summary = RegressionSummary((1, 1), LIKE)
    summary.add(Maps(torch.tensor([[[1.0, 0.0]], [[3.0, math.log(2)]]])))
    out = summary.result()
    assert [each.item() for each in (out.mean, out.epistemic, out.aleatoric, out.total)] == [2, 1, 1.5, 2.5]


def test_extreme_logits_stay_finite():
    out = class_summary(torch.tensor([[[1e4, -1e4, -math.inf]], [[-1e4, 1e4, -math.inf]]])).result()
    assert out.probs.tolist() == [[0.5, 0.5, 0]]
    assert out.epistemic.item() == pytest.approx(math.log(2), abs=1e-3)


@given(st.integers(0, 99), st.integers(2, 9), st.integers(2, 40), st.floats(0.1, 30))
def test_merged_class_summaries_equal_the_stacked_formulas(seed, draws, classes, scale):
    logits = scale * torch.randn(draws, 2, classes, 3, 5, generator=torch.Generator().manual_seed(seed))
    summary = class_summary(logits[:1])
    summary.merge(class_summary(logits[1:]))
    out, probs = summary.result(), logits.double().softmax(2)
    expected = {
        "probs": probs.mean(0),
        "class_variance": probs.var(0, correction=0),
        "total": Categorical(probs.mean(0).movedim(1, -1)).entropy(),
        "aleatoric": Categorical(probs.movedim(2, -1)).entropy().mean(0),
    }
    for name, values in expected.items():
        assert_close(getattr(out, name), values.float(), atol=1e-5, rtol=0)
    assert out.epistemic.min() >= 0


@given(st.integers(0, 99), st.integers(1, 7))
def test_regression_spread_survives_a_large_mean(seed, cut):
    means = 1e4 + torch.randn(8, 2, 3, generator=torch.Generator().manual_seed(seed))
    first, second = RegressionSummary((2, 3), LIKE), RegressionSummary((2, 3), LIKE)
    first.add(Maps(means[:cut]))
    second.add(Maps(means[cut:]))
    first.merge(second)
    assert_close(first.result().epistemic, means.double().var(0, correction=0).float(), atol=5e-3, rtol=0)


@given(st.tuples(st.integers(1, 40), st.integers(1, 40)))
def test_resizing_a_prediction_equals_torch_bilinear(size):
    maps = torch.rand(2, 3, 12, 16, generator=torch.Generator().manual_seed(0))
    assert_close(resize_maps(maps, size), resized(maps, size), atol=1e-5, rtol=0)
