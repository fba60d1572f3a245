from dataclasses import astuple
from itertools import islice

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dubito.core.errors import DubitoError
from dubito.data.render import UNKNOWN, render_drive
from dubito.data.render.camera import CAMERA_HEIGHT, FOCAL_PER_WIDTH
from dubito.data.render.street import CAR, ROAD, SKY, Street

SIZE = (180, 240)


def pull_back(previous, flow):
    """The values of `previous` that `flow` points at, and where those lie inside the image."""
    height, width = previous.shape[:2]
    rows, columns = np.rint(np.indices((height, width)) + flow.transpose(2, 0, 1)[::-1]).astype(int)
    inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    return previous[rows.clip(0, height - 1), columns.clip(0, width - 1)], inside


@pytest.fixture(scope="module", params=[1, 4])
def pair(request):
    return list(render_drive(request.param, frames=3, size=SIZE, fps=5, unknown_object=True))[1:]


@pytest.mark.parametrize("name", ["labels", "instances"])
def test_flow_carries_the_previous_frame_onto_this_one(pair, name):
    before, after = (getattr(frame, name) for frame in pair)
    warped, inside = pull_back(before, pair[1].flow)
    # What remains is outlines and newly uncovered background.
    assert (warped != after)[inside].mean() < min(0.04, 0.6 * (before != after)[inside].mean())


def test_textures_move_with_the_flow(pair):
    before, after = (frame.image.astype(float) for frame in pair)
    warped, inside = pull_back(before, pair[1].flow)
    assert np.abs(warped - after)[inside].mean() < 0.5 * np.abs(before - after)[inside].mean()


def test_flow_follows_moving_cars():
    street = Street(4)
    before, after = render_drive(4, frames=2, size=SIZE, fps=4)
    speeds = {panel.instance: panel.speed for panel in street.panels(0) if panel.label == CAR}
    warped_depth, inside = pull_back(before.depth, after.flow)
    warped_instances, _ = pull_back(before.instances, after.flow)
    checked = set()
    for instance, speed in speeds.items():
        car = (after.instances == instance) & inside
        if speed != 0 and car.sum() > 40:
            assert (warped_instances[car] == instance).mean() > 0.8
            approach = np.median((warped_depth - after.depth)[car])
            assert approach == pytest.approx((street.speed - speed) / 4, abs=0.1)
            checked.add(np.sign(speed))
    assert checked == {-1, 1}


def test_road_depth_matches_the_pinhole_formula(pair):
    rows, columns = np.nonzero(pair[0].labels == ROAD)
    expected = FOCAL_PER_WIDTH * SIZE[1] * CAMERA_HEIGHT / (rows - (SIZE[0] - 1) / 2)
    assert len(rows) > 5000
    np.testing.assert_allclose(pair[0].depth[rows, columns], expected, rtol=1e-4)


def test_a_moment_depends_on_the_seed_but_not_on_the_frame_rate():
    slow = list(render_drive(2, frames=2, size=(45, 60), fps=1))[-1]
    again = list(render_drive(2, frames=2, size=(45, 60), fps=1))[-1]
    fast = next(islice(render_drive(2, frames=10**9, size=(45, 60), fps=4), 4, None))
    other = list(render_drive(3, frames=2, size=(45, 60), fps=1))[-1]
    np.testing.assert_equal(astuple(slow), astuple(again))
    for name in ("image", "labels", "instances", "depth", "time"):
        np.testing.assert_equal(getattr(slow, name), getattr(fast, name))
    assert (slow.image != other.image).mean() > 0.9


def test_the_unknown_object_appears_on_request_and_changes_nothing_else():
    drives = (render_drive(0, frames=5, size=SIZE, fps=1, unknown_object=flag) for flag in (False, True))
    areas = []
    for plain, odd in zip(*drives, strict=True):
        unknown = odd.labels == UNKNOWN
        areas.append(unknown.mean())
        assert UNKNOWN not in plain.labels
        for name in ("labels", "instances", "depth", "flow"):
            np.testing.assert_equal(getattr(plain, name)[~unknown], getattr(odd, name)[~unknown])
        clear = cv2.dilate(unknown.astype(np.uint8), np.ones((15, 15), np.uint8)) == 0
        np.testing.assert_equal(plain.image[clear], odd.image[clear])
    assert areas == sorted(areas) and areas[0] > 0.005 and areas[-1] > 0.1


def test_a_long_drive_shows_every_class_and_forgets_what_it_has_passed():
    seen = set()
    for frame in render_drive(5, frames=8, size=(90, 120), fps=0.01):
        seen |= set(np.unique(frame.labels).tolist())
    assert seen == set(range(11))

    street = Street(5)
    counts = [len(street.panels(time)) for time in (0, 100, 1000, 10_000)]
    assert max(counts) < 1.5 * min(counts)


@settings(max_examples=10)
@given(st.integers(0, 2**70), st.tuples(st.integers(1, 50), st.integers(1, 50)), st.floats(0.01, 1000))
def test_any_drive_is_well_formed(seed, size, fps):
    for frame in render_drive(seed, frames=2, size=size, fps=fps, unknown_object=True):
        assert (frame.image.shape, frame.image.dtype) == ((*size, 3), np.uint8)
        assert (frame.labels.shape, frame.labels.dtype) == (size, np.uint8)
        assert (frame.instances.shape, frame.instances.dtype) == (size, np.int32)
        assert (frame.depth.shape, frame.depth.dtype) == (size, np.float32)
        assert (frame.flow.shape, frame.flow.dtype) == ((*size, 2), np.float32)
        assert np.isfinite(frame.flow).all() and np.isfinite(frame.depth).all()
        np.testing.assert_equal(frame.depth > 0, frame.labels != SKY)
        np.testing.assert_equal(frame.instances > 0, frame.labels >= CAR)


@pytest.mark.parametrize(
    ("name", "value"),
    [("seed", -1), ("frames", 2.5), ("size", (0, 4)), ("size", 64), ("fps", 0), ("fps", float("nan"))],
)
def test_bad_arguments_fail_before_iteration(name, value):
    with pytest.raises(DubitoError, match=f"^{name} is "):
        render_drive(**{name: value})
