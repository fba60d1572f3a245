"""A depth-buffered rasteriser for the scene's one primitive, the textured parallelogram."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, floor, hypot, log

import numpy as np

from dubito.core.opencv import cv2
from dubito.data.render.camera import Camera
from dubito.data.render.texture import Texture

Vector = tuple[float, float, float]

NEAR = 0.7
MAX_STRIP_DEPTH_RATIO = 1.7
GROUND, SHADOW, UPRIGHT = range(3)


@dataclass
class Panel:
    """A texture with its bottom left at `corner`. Only `across` may run far into the distance."""

    texture: Texture
    label: int
    corner: Vector
    across: Vector
    up: Vector
    light: float = 1.0
    layer: int = UPRIGHT
    instance: int = 0
    speed: float = 0.0
    fades_by: float = np.inf


class Canvas:
    """Colour, inverse depth and, per pixel, one more than the index of the panel seen there (0 for none)."""

    def __init__(self, background: np.ndarray) -> None:
        self.image = background
        self.inverse_depth = np.zeros(background.shape[:2], np.float32)
        self.owner = np.zeros(background.shape[:2], np.int32)
        self._rows = np.arange(background.shape[0], dtype=np.float32)
        self._columns = np.arange(background.shape[1], dtype=np.float32)

    def draw(self, panels: list[Panel], camera: Camera, time: float) -> None:
        edges = np.array([(panel.across, panel.up, panel.corner) for panel in panels], float)
        edges[:, 2, 2] += [panel.speed * time for panel in panels]
        edges[:, 2] -= camera.position
        to_pixels = camera.projection @ edges.transpose(0, 2, 1)
        facing = np.abs(np.linalg.det(to_pixels)) > 1e-6
        to_panels = np.linalg.inv(np.where(facing[:, None, None], to_pixels, np.eye(3)))
        distances = to_pixels[:, 2] @ (0.5, 0.5, 1)
        # Far to near, so that soft outlines blend with what is behind them.
        for index in np.lexsort((-distances, [panel.layer for panel in panels])).tolist():
            panel = panels[index]
            opacity = min(1.0, 6 * (1 - float(distances[index]) / panel.fades_by))
            if facing[index] and opacity > 0:
                to_pixel = to_pixels[index].tolist()
                for start, stop in _strips(*to_pixel[2]):
                    self._draw_strip(panel, index + 1, opacity, to_pixel, to_panels[index], start, stop)

    def _draw_strip(
        self,
        panel: Panel,
        owner: int,
        opacity: float,
        to_pixel: list[list[float]],
        to_panel: np.ndarray,
        start: float,
        stop: float,
    ) -> None:
        (xu, xv, x0), (yu, yv, y0), (zu, zv, z0) = to_pixel
        corners = [(u, v, zu * u + zv * v + z0) for u in (start, stop) for v in (0, 1)]
        xs = [(xu * u + xv * v + x0) / z for u, v, z in corners]
        ys = [(yu * u + yv * v + y0) / z for u, v, z in corners]
        left, right = max(0, ceil(min(xs))), min(len(self._columns), floor(max(xs)) + 1)
        top, bottom = max(0, ceil(min(ys))), min(len(self._rows), floor(max(ys)) + 1)
        if left >= right or top >= bottom:
            return
        window = np.s_[top:bottom, left:right]

        # u / depth, v / depth and 1 / depth are linear in the pixel, and so are the strip's four bounds.
        forms = np.array([[0, 0, 1], [1, 0, -start], [-1, 0, stop], [0, 1, 0], [0, -1, 1]]) @ to_panel
        forms = forms.astype(np.float32)
        by_column = forms[:, 0, None, None] * self._columns[left:right]
        by_row = forms[:, 1, None, None] * self._rows[top:bottom, None] + forms[:, 2, None, None]
        inverse_depth = by_column[0] + by_row[0]
        visible = (by_column[1:] >= -by_row[1:]).all(axis=0)
        if panel.layer != SHADOW:
            visible &= inverse_depth > self.inverse_depth[window]
        if not visible.any():
            return

        # The strip's thickness on screen, not its slanted edge, limits the detail it can show across.
        rise_x, rise_y = (xs[1] - xs[0] + xs[3] - xs[2]) / 2, (ys[1] - ys[0] + ys[3] - ys[2]) / 2
        rise = hypot(rise_x, rise_y) + 1e-9
        thickness = abs((xs[2] - xs[0]) * rise_y - (ys[2] - ys[0]) * rise_x) / rise
        texels = panel.texture.shrunk_to(thickness / (stop - start), rise)
        height, width = texels.shape[:2]
        to_texel = np.array([[width, 0, -0.5], [0, -height, height - 0.5], [0, 0, 1]]) @ to_panel
        to_texel[:, 2] = to_texel @ (left, top, 1)
        sampled = warp(texels, to_texel, visible.shape)
        colour = cv2.convertScaleAbs(cv2.cvtColor(sampled, cv2.COLOR_RGBA2RGB), alpha=panel.light)

        if panel.texture.cutout or opacity < 1:
            alpha = (sampled[..., 3] * visible) * np.float32(opacity / 255)
            self.image[window] = cv2.blendLinear(colour, self.image[window], alpha, 1 - alpha)
            visible = alpha > 0.45
        else:
            cv2.copyTo(colour, visible.view(np.uint8), self.image[window])
        if panel.layer != SHADOW:
            np.copyto(self.inverse_depth[window], inverse_depth, where=visible)
            np.copyto(self.owner[window], owner, where=visible)


def warp(texels: np.ndarray, to_texel: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpPerspective(texels, to_texel, (size[1], size[0]), flags=flags, borderMode=cv2.BORDER_REPLICATE)


def _strips(depth_across: float, depth_up: float, corner_depth: float) -> Iterator[tuple[float, float]]:
    """Ranges of `across` that lie in front of the camera, each shallow enough for one level of detail."""
    first = corner_depth + min(depth_up, 0)
    near, far = sorted((first, first + depth_across))
    if near >= NEAR and far <= near * MAX_STRIP_DEPTH_RATIO:
        yield 0, 1
    elif far > NEAR:
        near = max(near, NEAR)
        count = ceil(log(far / near, MAX_STRIP_DEPTH_RATIO))
        cuts = [(near * (far / near) ** (step / count) - first) / depth_across for step in range(count + 1)]
        yield from pairwise(sorted(cuts))
