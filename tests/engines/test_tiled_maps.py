"""The compiled loop against the formulas on whole tensors."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dubito.core.maps import Maps, Resize
from dubito.core.summary import ClassSummary
from dubito.engines import fused

SIDES = st.tuples(st.integers(2, 12), st.integers(2, 12))
SIZES = st.tuples(st.integers(1, 70), st.integers(1, 300))
MODES = st.sampled_from([("bilinear", False), ("bilinear", True), ("nearest", None)])


def assert_agree(draws):
    quick, plain = (ClassSummary(draws.shape[1:], draws.like()) for _ in range(2))
    fused.add_fused(draws, quick.probs, quick.entropy)
    log_probs = Maps(draws.values.double(), draws.resizes).whole().log_softmax(2)
    plain.probs, plain.entropy = log_probs.exp().sum(0), torch.special.entr(log_probs.exp()).sum((0, 2))[:, None]
    rounding = 2e-6 * len(draws.values) * max(1, float(draws.values.abs().max()))
    for name in ("probs", "entropy"):
        torch.testing.assert_close(getattr(quick, name), getattr(plain, name).float(), atol=rounding, rtol=0)


@given(st.integers(1, 40), st.integers(2, 21), SIDES, SIZES, MODES, st.sampled_from([0.1, 5, 300]), st.booleans())
def test_any_shape_layout_and_steepness(draws, classes, sides, size, mode, scale, channels_last):
    values = torch.randn(draws, 2, *sides, classes, generator=torch.Generator().manual_seed(0)).movedim(-1, 2) * scale
    assert_agree(Maps(values if channels_last else values.contiguous(), (Resize(size, *mode),)))


def test_an_impossible_class_has_no_probability_and_nan_stays_nan():
    values, summary = torch.zeros(4, 1, 3, 4, 4), ClassSummary((1, 3, 8, 8), torch.empty(0))
    values[:, :, 2], values[1, 0, 0, 0, 0] = -torch.inf, torch.nan
    fused.add_fused(Maps(values).resized((8, 8)), summary.probs, summary.entropy)
    assert summary.entropy[0, 0, 0, 0].isnan() and (summary.probs[0, :, 7, 7] / 4).tolist() == pytest.approx(
        [0.5, 0.5, 0]
    )


def test_it_takes_large_linear_enlargements_only():
    values = torch.empty(8, 1, 11, 45, 60)
    assert fused.suits(Maps(values).resized((360, 480)))
    assert not fused.suits(Maps(values).resized((90, 120)))
    assert not fused.suits(Maps(values, (Resize((360, 480), "bicubic"),)))
    with fused.switched(False):
        assert not fused.suits(Maps(values).resized((360, 480)))
