import pytest
import torch
from worlds import oracle

import dubito
from dubito.evaluation.comparison import Comparison
from dubito.evaluation.state import packed, unpacked


def test_a_tasks_own_metrics_are_saved_and_merged_like_the_rest():
    predictor, rng = dubito.wrap(oracle(), "classification", "none", multilabel=True), torch.Generator().manual_seed(0)
    batches = [dubito.Batch(torch.randn(9, 4, generator=rng), torch.randint(2, (9, 4), generator=rng)) for _ in "ab"]
    whole, first, second = (Comparison(predictor, batches[0]) for _ in range(3))
    whole.add_all(batches), first.add_all(batches[:1]), second.add_all(batches[1:], 9)
    first.state.merge(unpacked(packed(second.state)))
    assert first.state.ours.result() == pytest.approx(whole.state.ours.result(), nan_ok=True)
