"""The summary's fast forms against the formulas on whole tensors."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dubito.core.maps import Maps, Resize
from dubito.core.summary import ClassSummary
from dubito.engines import fused
from dubito.engines.tiled_maps import TiledMaps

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


@given(
    st.tuples(st.integers(1, 30), st.integers(1, 50)),
    st.tuples(st.integers(1, 120), st.integers(1, 300)),
    st.sampled_from([("bilinear", False), ("bilinear", True), ("bicubic", False), ("nearest", None), None]),
)
def test_tiles_equal_whole_resized_maps(source, size, mode):
    values = torch.randn(3, 2, 4, *source, generator=torch.Generator().manual_seed(0))
    maps = TiledMaps(values, (Resize((size[0] // 2 + 1, size[1] // 2 + 1), *mode),) if mode else ()).resized(size)
    assembled = torch.full(maps.shape, math.nan)
    for region, tile in maps.tiles():
        assembled[:, *region] = tile
    assert_close(assembled, maps.whole(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", [Maps, TiledMaps])
@pytest.mark.parametrize("size", [(9, 11), (70, 200)])
@pytest.mark.parametrize("scale", [1, 10, 1000])
def test_enlarging_inside_the_summary_equals_enlarging_first(kind, size, scale):
    logits = scale * torch.randn(4, 1, 5, 9, 11, generator=torch.Generator().manual_seed(0))
    probs = Maps(logits[:, :, :4].double()).resized(size).whole().softmax(2)
    summary = ClassSummary((1, 5, *size), logits, variance=True)
    summary.add(kind(logits.index_fill(2, torch.tensor(4), -math.inf)).resized(size))
    out = summary.result()
    found = out.probs[:, :4], out.class_variance[:, :4], out.aleatoric
    expected = probs.mean(0), probs.var(0, correction=0), torch.special.entr(probs).sum(2).mean(0)
    assert_close(found, expected, atol=3e-6 * scale, rtol=0, check_dtype=False)
