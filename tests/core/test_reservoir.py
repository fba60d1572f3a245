import numpy as np
import pytest

from dubito.core.reservoir import Reservoir


@pytest.mark.parametrize("slack", [0, 0.5])
@pytest.mark.parametrize("parts", [1, 3])
def test_it_keeps_the_lowest_keys_that_fit_in_any_order_and_over_any_merge(slack, parts):
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 30, 200)
    for _ in range(10):
        first, *others = reservoirs = [Reservoir(500, slack=slack) for _ in range(parts)]
        for turn, key in enumerate(rng.permutation(200).tolist()):
            reservoirs[turn % parts].add([key], keys=[key], sizes=sizes[key])
        for other in others:
            first.merge(other)
        assert first.columns(by_key=True) == [np.flatnonzero(sizes.cumsum() <= 500).tolist()]


def test_one_row_is_kept_however_large():
    reservoir = Reservoir(10)
    reservoir.add(["b", "a"], keys=[2, 1], sizes=99)
    assert reservoir.columns() == [["a"]]
