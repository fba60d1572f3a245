import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dubito.nn.masks import Masks

SHAPES = [(1, 500), (1, 64, 1, 1), (1, 24, 40, 50)]


@given(st.sampled_from(SHAPES), st.floats(0.05, 0.9), st.integers(1, 40), st.integers(-5, 99))
def test_each_unit_is_dropped_in_its_share_of_the_draws(shape, rate, samples, seed):
    masks = Masks(shape, rate, seed, 0, samples).sample(range(samples))
    assert masks.shape == (samples, *shape)
    assert set((masks == 0).sum(0).unique().tolist()) <= {
        math.floor(rate * samples),
        math.ceil(rate * samples),
    }
    assert masks[masks != 0].sub(1 / (1 - rate)).abs().le(1e-5).all()


@pytest.mark.parametrize("shape", [(1, 64), (1, 32, 60, 60)])
@pytest.mark.parametrize("stratified", [True, False])
def test_one_draw_is_ordinary_dropout(shape, stratified):
    """The number dropped is binomial: units that shared their noise would spread it wider, or narrower."""
    units, rate, repeats = math.prod(shape), 0.25, 300
    dropped = torch.stack(
        [(Masks(shape, rate, seed, 0, 30, stratified).sample(range(7, 8)) == 0).sum() for seed in range(repeats)]
    )
    scores = (dropped - units * rate) / math.sqrt(units * rate * (1 - rate))
    assert scores.mean().abs() < 4 / math.sqrt(repeats)
    assert (scores.var() - 1).abs() < 4 * math.sqrt(2 / repeats)


def test_a_mask_is_fixed_by_seed_site_and_draw():
    def masks(seed=0, site=0, draws=range(8)):
        return Masks(SHAPES[2], 0.5, seed, site, 8).sample(draws)

    assert masks()[3:5].equal(masks(draws=range(3, 5)))
    for other in (masks(seed=1), masks(site=1)):
        assert (masks() == other).float().mean() == pytest.approx(0.5, abs=0.01)
