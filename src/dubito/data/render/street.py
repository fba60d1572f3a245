"""An endless street, laid out as rows of cells that are each built from their own seed when in view."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator, default_rng

from dubito.data.render import actors, scenery
from dubito.data.render.actors import BELT_HEIGHT, CABIN_INSET, CAR_LENGTH, CAR_WIDTH
from dubito.data.render.camera import CAMERA_HEIGHT, Camera
from dubito.data.render.raster import GROUND, SHADOW, Panel
from dubito.data.render.scenery import TILE
from dubito.data.render.texture import Texture

SKY, BUILDING, POLE, ROAD, SIDEWALK, TREE, SIGN, FENCE, CAR, PEDESTRIAN, BICYCLIST = range(11)
UNKNOWN = 255
UNKNOWN_INSTANCE = 1

VIEW_DISTANCE = 150.0
KERB_HEIGHT, LANE_WIDTH, PLOT_LENGTH = 0.12, 3.2, 12.0

Drawn = TypeVar("Drawn")


@dataclass
class Row:
    """Cells `spacing` metres apart that move along the street together. `build` takes a cell's start."""

    build: Callable[[Generator, float], list[Panel]]
    spacing: float
    reach: float
    speed: float = 0.0
    cells: dict[int, list[Panel]] = field(default_factory=dict)


class Street:
    """Traffic keeps left, as in CamVid. `side` is -1 on the left of the road and 1 on the right."""

    def __init__(self, seed: int) -> None:
        rng = default_rng([seed, 0])
        self.seed = seed
        self.speed = rng.uniform(4, 6)
        self.sway_phase = rng.uniform(0, 2 * math.pi)
        self.heading = rng.uniform(-0.03, 0.09)
        self.sunshine, self.sun_side = rng.uniform(0, 1) ** 0.6, int(rng.choice([-1, 1]))
        self.shadow_length = rng.uniform(0.3, 0.8)
        self.built_up = {side: rng.choice([0.35, 0.8, 0.95]) for side in (-1, 1)}
        self.parking = {side: rng.random() < 0.6 for side in (-1, 1)}

        # No vehicle enters the median, which leaves room for the unknown object.
        median = rng.uniform(0.6, 0.8)
        self.lane = median + LANE_WIDTH / 2
        lane_edge = median + LANE_WIDTH
        self.kerb = {side: lane_edge + (2.4 if self.parking[side] else 0.6) for side in (-1, 1)}
        self.walk_width = rng.uniform(2.4, 3.8)
        self.road = scenery.road(rng, sum(self.kerb.values()) / 2, self.kerb[-1], median, lane_edge)
        self.paving = scenery.paving(rng, self.walk_width)
        self.grass = scenery.plain(rng, scenery.pick_colour(rng, scenery.LEAVES), 0.1)
        self.slate = scenery.plain(rng, np.array([84, 80, 84]), 0.08)
        self.concrete = scenery.plain(rng, np.array([116, 114, 112]), 0.05)
        self.tree_line = scenery.tree_line(rng)
        self.contact_shadow = scenery.shadow(0.75, 9)
        self.cast_shadow = scenery.shadow(0.5 * self.sunshine**2, 2)
        self._variants: dict[tuple, Any] = {}

        self.rows = [
            Row(self._ground, TILE, VIEW_DISTANCE + TILE),
            Row(partial(self._traffic, -1), 26, 110, self.speed + rng.uniform(0.3, 1.2)),
            Row(partial(self._traffic, 1), 24, 110, -rng.uniform(5, 9)),
            Row(partial(self._cyclist, 0.1 - lane_edge), 15, 70, self.speed * rng.uniform(0.4, 0.65)),
        ]
        for side in (-1, 1):
            self.rows += [
                Row(partial(self._plot, side), PLOT_LENGTH, VIEW_DISTANCE),
                Row(partial(self._furniture, side), 10, 100),
                Row(partial(self._parked_car, side), 6, 80),
                Row(partial(self._pedestrian, side, 0.45), 12, 70, 1.2),
                Row(partial(self._pedestrian, side, 0.75), 14, 70, -1.2),
            ]

    def camera(self, time: float, size: tuple[int, int]) -> Camera:
        phase = 0.6 * time + self.sway_phase
        position = np.array([0.18 * math.sin(phase) - self.lane, CAMERA_HEIGHT, self.speed * time])
        return Camera(size, position, self.heading + 0.02 * math.cos(phase))

    def panels(self, time: float) -> list[Panel]:
        """Everything that may be in view, placed where it is at time zero."""
        # The tree line keeps pace with the camera to close off the far end of the street.
        corner = (-150, -0.5, VIEW_DISTANCE + 10)
        panels = [Panel(self.tree_line, TREE, corner, (300, 0, 0), (0, 20, 0), speed=self.speed)]
        for number, row in enumerate(self.rows):
            here = (self.speed - row.speed) * time
            in_view = range(math.floor(here / row.spacing) - 1, math.ceil((here + row.reach) / row.spacing))
            row.cells = {i: row.cells[i] if i in row.cells else self._cell(number, i) for i in in_view}
            panels += [panel for cell in row.cells.values() for panel in cell]
        return panels

    def unknown_object(self) -> Panel:
        """It stands on the median, where the camera passes it after about five seconds."""
        texture = actors.animal(default_rng([self.seed, 1]))
        return replace(_billboard(texture, UNKNOWN, 0, 0, 4 * self.speed + 5.5), instance=UNKNOWN_INSTANCE)

    def _cell(self, number: int, index: int) -> list[Panel]:
        row = self.rows[number]
        serial = (2 * abs(index) + (index < 0)) * len(self.rows) + number
        panels = row.build(default_rng([self.seed, 2, serial]), index * row.spacing)
        for panel in panels:
            panel.speed, panel.fades_by = row.speed, np.inf if panel.layer == GROUND else row.reach
            if panel.label in (CAR, PEDESTRIAN, BICYCLIST):
                panel.instance = UNKNOWN_INSTANCE + 1 + serial
        return panels

    def _variant(self, rng: Generator, draw: Callable[..., Drawn], *options: bool, count: int = 8) -> Drawn:
        """One of the `count` looks that `draw` has in this street, drawn on first use."""
        index = int(rng.integers(count))
        key = (draw, index, *options)
        if key not in self._variants:
            seed = [self.seed, 3, index, *options, *draw.__name__.encode()]
            self._variants[key] = draw(default_rng(seed), *options)
        return self._variants[key]

    def _light(self, side: int) -> float:
        """Brightness of a surface on `side` that faces the road."""
        return 0.92 - 0.24 * self.sunshine * side * self.sun_side

    def _ground(self, rng: Generator, z: float) -> list[Panel]:
        # Tiles overlap slightly so that rounding opens no cracks between them.
        strip = partial(Panel, across=(0, 0, TILE + 0.01), layer=GROUND)
        width = sum(self.kerb.values())
        panels = [strip(self.road, ROAD, (-self.kerb[-1], 0, z), up=(width, 0, 0))]
        for side, kerb in self.kerb.items():
            x, walk = side * kerb, side * self.walk_width
            panels += [
                strip(self.concrete, SIDEWALK, (x, -0.01, z), up=(0, KERB_HEIGHT + 0.011, 0), light=0.8),
                strip(self.paving, SIDEWALK, (x, KERB_HEIGHT, z), up=(walk, 0, 0)),
                strip(self.grass, TREE, (x + walk - side * 0.1, KERB_HEIGHT - 0.01, z), up=(side * 14, 0, 0)),
                strip(self.grass, TREE, (x + side * 15, KERB_HEIGHT - 0.02, z), up=(side * 110, 0, 0)),
            ]
        return panels

    def _plot(self, side: int, rng: Generator, z: float) -> list[Panel]:
        x, light = side * (self.kerb[side] + self.walk_width), self._light(side)
        along, panels = (0, 0, PLOT_LENGTH), []
        has_garden = rng.random() > self.built_up[side]
        if has_garden:
            fence = self._variant(rng, scenery.fence, count=2)
            panels.append(Panel(fence, FENCE, (x, KERB_HEIGHT, z), along, (0, fence.height, 0), light))
            for offset in (1, 7):
                tree = self._variant(rng, scenery.tree, count=3)
                spot = x + side * rng.uniform(1, 4), 0, z + offset + rng.uniform(0, 4)
                panels.append(_billboard(tree, TREE, *spot, rng.uniform(0.7, 1.35), rng.random() < 0.5))
        front, wall = self._variant(rng, scenery.facade)
        x += side * (rng.uniform(7, 12) if has_garden else rng.uniform(-0.3, -0.05))
        height, light = front.height * rng.uniform(0.9, 1.1), light * rng.uniform(0.9, 1.1)
        panels += [
            Panel(front, BUILDING, (x, 0, z), along, (0, height, 0), light),
            Panel(wall, BUILDING, (x, 0, z), (side * 10, 0, 0), (0, height, 0), 0.8),
            Panel(self.slate, BUILDING, (x, height - 0.25, z), along, (-side * 0.3, 0.25, 0), light),
        ]
        if side == self.sun_side:
            corner, reach = (x + side * 0.4, 0.06, z - 0.4), (-side * height * self.shadow_length, 0, 0)
            panels.append(Panel(self.cast_shadow, ROAD, corner, (0, 0, 12.8), reach, layer=SHADOW))
        return panels

    def _furniture(self, side: int, rng: Generator, z: float) -> list[Panel]:
        x, z, kind = side * (self.kerb[side] + 0.45), z + rng.uniform(0, 6), rng.random()
        if kind < 0.35:
            post = self._variant(rng, scenery.lamp_post, count=1)
            return [_billboard(post, POLE, x - side * 0.7, KERB_HEIGHT, z, mirrored=side > 0)]
        if kind < 0.62:
            return [
                Panel(self.concrete, POLE, (x - 0.05, KERB_HEIGHT, z + 0.05), (0.1, 0, 0), (0, 2.5, 0), 0.7),
                _billboard(self._variant(rng, scenery.sign), SIGN, x, 2.3, z),
            ]
        if kind < 0.76:
            tree = self._variant(rng, scenery.tree, count=3)
            return [_billboard(tree, TREE, x, 0, z, rng.uniform(0.7, 1)), self._shadow(x, 0.12, z - 0.5, 1, 1)]
        return []

    def _traffic(self, side: int, rng: Generator, z: float) -> list[Panel]:
        # The camera's own lane is empty behind it, or faster cars would drive through it.
        if rng.random() < 0.3 or (side < 0 and z < 0):
            return []
        return self._car(rng, side * (self.lane + rng.uniform(0, 0.15)), z + rng.uniform(13, 20))

    def _parked_car(self, side: int, rng: Generator, z: float) -> list[Panel]:
        if not self.parking[side] or rng.random() < 0.45:
            return []
        return self._car(rng, side * (self.kerb[side] - 1.05), z + rng.uniform(0, 1.2))

    def _car(self, rng: Generator, x: float, z: float) -> list[Panel]:
        skin = self._variant(rng, actors.car, x > 0, count=7)
        side = 1 if x > -self.lane else -1
        inner, width, light = x - side * CAR_WIDTH / 2, (side * CAR_WIDTH, 0, 0), self._light(side)
        cabin, height = (inner, BELT_HEIGHT - 0.005, z + skin.bonnet), skin.screen.height
        windows_along, windows_up = (0, 0, skin.side_windows.width), (side * CABIN_INSET, height, 0)
        return [
            self._shadow(x, 0, z - 0.6, CAR_WIDTH + 0.7, CAR_LENGTH + 1.2),
            Panel(skin.end, CAR, (inner, 0, z), width, (0, BELT_HEIGHT, 0)),
            Panel(skin.flank, CAR, (inner, 0, z), (0, 0, CAR_LENGTH), (0, BELT_HEIGHT, 0), light),
            Panel(skin.deck, CAR, (inner, BELT_HEIGHT, z), (0, 0, skin.bonnet + 0.1), width),
            Panel(skin.screen, CAR, cabin, width, (0, height, skin.rake)),
            Panel(skin.side_windows, CAR, cabin, windows_along, windows_up, light),
        ]

    def _pedestrian(self, side: int, track: float, rng: Generator, z: float) -> list[Panel]:
        if rng.random() < 0.5:
            return []
        x, z = side * (self.kerb[side] + track * self.walk_width), z + rng.uniform(0, 11)
        texture = self._variant(rng, actors.person, False)
        figure = _billboard(texture, PEDESTRIAN, x, KERB_HEIGHT, z, rng.uniform(0.9, 1.08))
        return [figure, self._shadow(x, KERB_HEIGHT, z - 0.25, 0.6, 0.5)]

    def _cyclist(self, x: float, rng: Generator, z: float) -> list[Panel]:
        if rng.random() < 0.55:
            return []
        texture, z = self._variant(rng, actors.person, True), z + rng.uniform(0, 12)
        return [_billboard(texture, BICYCLIST, x, 0, z, 1.05), self._shadow(x, 0, z - 0.3, 0.4, 1.2)]

    def _shadow(self, x: float, y: float, z: float, width: float, length: float) -> Panel:
        corner = (x - width / 2, y, z)
        return Panel(self.contact_shadow, ROAD, corner, (0, 0, length), (width, 0, 0), layer=SHADOW)


def _billboard(
    texture: Texture, label: int, x: float, y: float, z: float, scale: float = 1.0, mirrored: bool = False
) -> Panel:
    """A flat figure facing down the street, with the middle of its base at (x, y, z)."""
    width = texture.width * (-scale if mirrored else scale)
    return Panel(texture, label, (x - width / 2, y, z), (width, 0, 0), (0, texture.height * scale, 0))
