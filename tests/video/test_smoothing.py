import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from dubito.core.maps import Maps
from dubito.core.summary import ClassSummary, RegressionSummary
from dubito.data.render import render_drive
from dubito.video.motion import DisFlow, Motion
from dubito.video.smoothing import SMOOTHINGS, Smoother, Smoothing

GREY = np.full((4, 6, 3), 100, np.uint8)
STILL = Motion(GREY, GREY, lambda *_: np.zeros((4, 6, 2)))


def certain(label, classes=2):
    summary = ClassSummary((1, classes, 4, 6), torch.empty(0), variance=True)
    summary.add(Maps(torch.eye(classes)[label].log().view(1, 1, -1, 1, 1).expand(-1, -1, -1, 4, 6)))
    return summary


def valued(maps):
    summary = RegressionSummary(maps.shape, maps)
    summary.add(Maps(maps[None]))
    return summary


def after(smoothing, summaries, motion=STILL, fps=30):
    first, *rest = summaries
    smoother = Smoother(smoothing, first)
    return [smoother.advance(each, 1 / fps, motion).result() for each in rest][-1]


def test_the_published_weights_of_vq_bnn():
    weights = after(SMOOTHINGS["ema"], [certain(label, 8) for label in range(8)]).probs[0, :, 0, 0].flip(0)
    assert weights.tolist() == pytest.approx([0.55524, 0.24949, 0.11210, 0.05037, 0.02263, 0.01017, 0, 0], abs=1e-5)
    unbounded = Smoothing(math.exp(-0.8), follow_flow=False)
    assert after(unbounded, [certain(0) for _ in range(30)] + [certain(1)]).probs[0, 1, 0, 0] == pytest.approx(
        0.55067, abs=1e-5
    )
    assert after(unbounded, [certain(0), certain(1)]).probs[0, 1, 0, 0] == pytest.approx(1 / (1 + math.exp(-0.8)))


def test_hand_computed_ta_and_rta():
    out = after(SMOOTHINGS["rta"], [certain(0), certain(1)])
    found = [
        each[0, 0, 0].item() for each in (out.confidence, out.variance, out.variation_ratio, out.total, out.epistemic)
    ]
    assert found == pytest.approx([0.8, 0.16, 0.2, 0.5004, 0.5004], abs=1e-4)
    changed = Motion(GREY, GREY + 40, lambda *_: np.zeros((4, 6, 2)))
    for name, kept in (("rta", 0.3), ("ta", 0.8)):
        assert after(SMOOTHINGS[name], [certain(0), certain(1)], changed).probs[0, 0, 0, 0] == pytest.approx(kept)


@pytest.mark.parametrize("fps", [5, 15, 60])
def test_the_past_fades_by_time_not_by_frames(fps):
    out = after(SMOOTHINGS["ta"], [certain(0)] + [certain(1) for _ in range(fps // 5)], fps=fps)
    assert out.probs[0, 0, 0, 0] == pytest.approx(0.8**6, rel=1e-4)


def test_the_past_follows_the_flow_and_new_ground_starts_afresh():
    moved_right = Motion(GREY, GREY, lambda *_: np.tile([-1.0, 0], (2, 3, 1)))  # one pixel at half the size
    ramp = torch.arange(6.0).expand(1, 1, 4, 6)
    out = after(SMOOTHINGS["ta"], [valued(ramp), valued(ramp - 2)], moved_right)
    assert_close((out.mean, out.epistemic), (ramp - 2, torch.zeros(1, 1, 4, 6)))


@given(st.integers(0, 99), st.integers(2, 8), st.floats(0.1, 0.9))
def test_smoothed_depth_has_the_weighted_mean_and_variance(seed, count, keep):
    depths = torch.rand(count, 1, 1, 4, 6, generator=torch.Generator().manual_seed(seed))
    fading = keep ** torch.arange(count - 1, -1, -1.0)
    for follow_flow, weights in (
        (False, fading / fading.sum()),
        (True, torch.cat([fading[:1], fading[1:] * (1 - keep)])),
    ):
        out, weights = after(Smoothing(keep, follow_flow), map(valued, depths)), weights.view(-1, 1, 1, 1, 1)
        mean = (weights * depths).sum(0)
        assert_close((out.mean, out.epistemic), (mean, (weights * (depths - mean) ** 2).sum(0)))


def test_dis_finds_the_true_flow_and_tells_cuts_from_driving():
    first, second = render_drive(1, frames=2, size=(180, 240))
    error = np.linalg.norm(DisFlow()(first.image, second.image) - second.flow, axis=2)
    assert np.median(error) < 0.5 * np.median(np.linalg.norm(second.flow, axis=2))
    elsewhere = next(render_drive(2, frames=1, size=(180, 240)))
    for flow in (DisFlow(), None):
        assert not Motion(first.image, second.image, flow).is_cut()
        assert Motion(first.image, elsewhere.image, flow).is_cut()
