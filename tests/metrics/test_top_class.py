import pytest
import torch

from dubito.core.top_class import top_class


@pytest.mark.parametrize("shape", [(5, 1000), (1, 1, 64, 64), (2, 11, 64, 65), (1, 300, 16, 16, 16), (0, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_equals_torch_max_with_ties(shape, dtype):
    probs = torch.randint(8, shape, generator=torch.Generator().manual_seed(0)).to(dtype) / 8
    torch.testing.assert_close(top_class(probs), tuple(probs.max(dim=1)), rtol=0, atol=0)


def test_channels_last_and_gradients():
    probs = torch.rand(1, 4, 64, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    for layout in (probs, probs.contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(top_class(layout), tuple(probs.max(dim=1)))


def test_nan_gives_a_valid_label():
    confidence, labels = top_class(torch.full((1, 3, 64, 64), torch.nan))
    assert confidence.isnan().all()
    assert labels.max() < 3
