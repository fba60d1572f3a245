import math
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.integrate import trapezoid
from scipy.stats import norm
from sklearn import metrics as sk

from dubito.core.errors import DubitoError
from dubito.metrics import RegressionMetrics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def batch(shape, seed=0):
    generator = torch.Generator().manual_seed(seed)
    mean = 2 + 2 * torch.randn(shape, generator=generator)
    std = 0.1 + torch.rand(shape, generator=generator)
    targets = mean + 1.3 * std * torch.randn(shape, generator=generator)
    targets[torch.rand(shape, generator=generator) < 0.1] = torch.nan
    return mean, std.square(), targets


def measure(mean, variance, targets):
    metrics = RegressionMetrics()
    metrics.update(mean, variance, targets, {"total": variance})
    return metrics


def test_equals_scipy_and_sorting(sorted_ause, mean_kept):
    tensors = batch((3, 100, 100))
    metrics = measure(*tensors)
    mean, variance, targets = (values[tensors[2].isfinite()].double().numpy() for values in tensors)
    error, std, positive = np.abs(mean - targets), np.sqrt(variance), targets > 0
    factor = np.where(mean > 0, np.maximum(mean / targets, targets / mean), np.inf)[positive]
    levels = np.arange(1, 100) / 100
    coverage = (error <= std * norm.ppf((1 + levels[:, None]) / 2)).mean(axis=1)
    assert metrics.result() == {
        "rmse": approx(sk.root_mean_squared_error(targets, mean)),
        "mae": approx(sk.mean_absolute_error(targets, mean)),
        "rel": approx(sk.mean_absolute_percentage_error(targets[positive], mean[positive])),
        **{f"delta{k}": approx((factor < 1.25**k).mean()) for k in (1, 2, 3)},
        "nll": approx(-norm.logpdf(targets, mean, std).mean()),
        "auce": approx(trapezoid(np.abs(coverage - levels), levels)),
        **{f"coverage_{percent}": approx(coverage[percent - 1]) for percent in (50, 90, 95)},
        "ause_total": approx(sorted_ause(error**2, variance, np.sqrt), abs=1e-4),
    }
    assert metrics.calibration().coverage == approx(coverage)
    assert metrics.rmse_kept("total").error == approx(np.sqrt(mean_kept(error**2, variance)), abs=1e-3)


@pytest.mark.parametrize(("std", "auce"), [(1, 0), (0.5, 0.2033), (2, 0.2047), (0, 0.49)])
def test_hand_computed_auce(std, auce):
    targets = torch.from_numpy(norm.ppf((np.arange(50_000) + 0.5) / 50_000))
    result = measure(torch.zeros_like(targets), torch.full_like(targets, std**2), targets).result()
    assert result["auce"] == approx(auce, abs=1e-4)
    assert all(map(math.isfinite, result.values()))


def test_an_exact_prediction_with_zero_variance_is_covered():
    result = measure(torch.ones(3), torch.zeros(3), torch.ones(3)).result()
    assert (result["rmse"], result["ause_total"], result["coverage_50"], result["delta1"]) == (0, 0, 1, 1)
    assert math.isfinite(result["nll"])


def test_image_sums_and_missing_targets():
    nan = torch.nan
    mean, variance = torch.tensor([[1, 2, nan], [0, 0, 0]]), torch.tensor([[1, 2, nan], [1, 1, 1]])
    metrics = RegressionMetrics()
    sums = metrics.update(mean, variance, torch.tensor([[-1, -1, nan], [nan, nan, torch.inf]]), {})
    assert np.array(astuple(sums)).T.tolist() == [[2, 13, 5, 3], [0, 0, 0, 0]]
    undefined = {key for key, value in metrics.result().items() if math.isnan(value)}
    assert undefined == {"rel", "delta1", "delta2", "delta3"}
    assert all(map(math.isnan, RegressionMetrics().result().values()))


@given(seed=st.integers(0, 1000), cut=st.integers(0, 6))
def test_split_and_merge_equals_one_pass(seed, cut):
    tensors = batch((6, 5), seed)
    first, second = (measure(*(values[part] for values in tensors)) for part in (slice(cut), slice(cut, 6)))
    assert first.merge(second).result() == approx(measure(*tensors).result())


@pytest.mark.parametrize(
    ("mean", "variance", "message"),
    [
        ([[1.0]], [1.0], "mean of shape"),
        ([math.nan], [1.0], "nan in mean"),
        ([1.0], [-2.0], "-2 in variance"),
    ],
)
def test_bad_input_is_named(mean, variance, message):
    with pytest.raises(DubitoError, match=message):
        measure(torch.tensor(mean), torch.tensor(variance), torch.ones(1))


def test_an_unknown_noise_is_refused():
    with pytest.raises(DubitoError, match="noise is 'normal'; use 'gaussian' or 'laplace'"):
        RegressionMetrics("normal")
