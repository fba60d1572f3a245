"""Turn a street into frames: rasterise it, add sky, haze and sensor, and read off the ground truth."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np
from numpy.random import default_rng

from dubito.core.errors import DubitoError
from dubito.core.opencv import cv2
from dubito.data.render import scenery
from dubito.data.render.camera import Camera, backward_flow
from dubito.data.render.raster import Canvas, warp
from dubito.data.render.street import SKY, Street

NOISE_MARGIN = 64


@dataclass(frozen=True)
class RenderedFrame:
    """One frame and its ground truth.

    Attributes:
        image: (H, W, 3) uint8 RGB.
        labels: (H, W) uint8 CamVid ids 0 to 10 (sky, building, pole, road, sidewalk, tree, sign, fence,
            car, pedestrian, bicyclist), and `UNKNOWN` on the unknown object.
        instances: (H, W) int32 ids of cars, people and the unknown object, stable across frames; 0 elsewhere.
        depth: (H, W) float32 metres along the optical axis; 0 for the sky.
        flow: (H, W, 2) float32 (dx, dy) in pixels to where each point was one frame earlier, even if it
            was hidden or out of view then. The first frame looks back to time -1 / fps.
        time: Seconds since the first frame.
    """

    image: np.ndarray
    labels: np.ndarray
    instances: np.ndarray
    depth: np.ndarray
    flow: np.ndarray
    time: float


def render_drive(
    seed: int = 0,
    *,
    frames: int = 60,
    size: tuple[int, int] = (360, 480),
    fps: float = 15.0,
    unknown_object: bool = False,
) -> Iterator[RenderedFrame]:
    """Render a drive down the street that `seed` picks, one (H, W) = `size` frame at a time.

    The picture at a given time depends on neither `frames` nor `fps`. `unknown_object` puts a spotted
    animal on the road, in view for at least the first four seconds, and changes nothing else.

    >>> [frame.time for frame in render_drive(3, frames=2, size=(36, 48), fps=10)]
    [0.0, 0.1]
    """
    for name, value in (("seed", seed), ("frames", frames)):
        if not _is_whole(value, 0):
            raise DubitoError(f"{name} is {value!r}; expected a whole number, 0 or more")
    if not (isinstance(size, tuple | list) and len(size) == 2 and all(_is_whole(side, 1) for side in size)):
        raise DubitoError(f"size is {size!r}; expected (height, width) in whole pixels, such as (360, 480)")
    if not (isinstance(fps, Real) and 0 < fps < math.inf):
        raise DubitoError(f"fps is {fps!r}; expected a finite number above 0, such as 15")
    renderer = _Renderer(int(seed), (int(size[0]), int(size[1])), unknown_object)
    return (renderer.frame(index / float(fps), 1 / float(fps)) for index in range(frames))


def _is_whole(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and int(value) >= minimum


class _Renderer:
    def __init__(self, seed: int, size: tuple[int, int], unknown_object: bool) -> None:
        self.size = size
        self.street = Street(seed)
        self.extras = [self.street.unknown_object()] if unknown_object else []

        rng = default_rng([seed, 4])
        haze = rng.uniform(215, 245) * np.array([rng.uniform(0.92, 1), 0.98, 1.03])
        self.haze = np.full((*size, 3), haze.clip(0, 255), np.uint8)
        self.visibility = rng.uniform(300, 800)
        self.sky = scenery.sky(rng, haze, self.street.sunshine)

        saturation = rng.uniform(0.65, 1)
        self.colour_mix = saturation * np.eye(3) + (1 - saturation) * np.array([0.3, 0.59, 0.11])
        exposure = rng.uniform(0.55, 0.8) if rng.random() < 0.15 else rng.uniform(0.95, 1.15)
        white_balance = 1 + rng.normal(0, 0.025) * np.array([1, 0, -1])
        levels = np.linspace(0, 1, 256)[:, None, None] ** rng.uniform(0.95, 1.25)
        self.tone_curve = (255 * exposure * white_balance * levels).clip(0, 255).astype(np.uint8)
        grain = rng.standard_normal((size[0] + NOISE_MARGIN, size[1] + NOISE_MARGIN, 3), np.float32)
        self.grain = np.rint(grain * rng.uniform(0.8, 2.2)).astype(np.int8)

    def frame(self, time: float, interval: float) -> RenderedFrame:
        camera, previous = (self.street.camera(moment, self.size) for moment in (time, time - interval))
        panels = self.street.panels(time) + self.extras
        canvas = Canvas(self._sky(camera))
        canvas.draw(panels, camera, time)

        owner, inverse_depth = canvas.owner.astype(np.intp), canvas.inverse_depth
        depth = np.divide(1, inverse_depth, out=np.zeros_like(inverse_depth), where=inverse_depth > 0)
        advance = np.array([0] + [panel.speed * interval for panel in panels], np.float32)[owner]
        return RenderedFrame(
            image=self._develop(canvas.image, depth, time),
            labels=np.array([SKY] + [panel.label for panel in panels], np.uint8)[owner],
            instances=np.array([0] + [panel.instance for panel in panels], np.int32)[owner],
            depth=depth,
            flow=backward_flow(camera, previous, inverse_depth, advance),
            time=time,
        )

    def _sky(self, camera: Camera) -> np.ndarray:
        """The sky is infinitely far away, so it depends only on the direction of each ray."""
        height, width = self.sky.shape[:2]
        to_texel = np.array([[0.6 * width, 0, width / 2], [0, -2 * height, height], [0, 0, 1]])
        return warp(self.sky, to_texel @ np.linalg.inv(camera.projection), self.size)

    def _develop(self, image: np.ndarray, depth: np.ndarray, time: float) -> np.ndarray:
        clarity = np.exp(depth / np.float32(-self.visibility))
        image = cv2.blendLinear(image, self.haze, clarity, 1 - clarity)
        image = cv2.transform(cv2.GaussianBlur(image, (3, 3), 0.55), self.colour_mix)
        image = cv2.LUT(image, self.tone_curve)
        top, left = default_rng(round(time * 1e6)).integers(NOISE_MARGIN, size=2)
        grain = self.grain[top : top + self.size[0], left : left + self.size[1]]
        return (image.astype(np.int16) + grain).clip(0, 255).astype(np.uint8)
