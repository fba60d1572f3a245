"""Textures for everything that stands still."""

import numpy as np
from numpy.random import Generator

from dubito.core.opencv import cv2
from dubito.data.render.texture import Texture, noise

TILE = 36.0
WALLS = [(150, 92, 72), (122, 78, 64), (196, 172, 132), (222, 216, 202), (150, 144, 136), (176, 140, 104)]
SHOPS = [(28, 48, 96), (128, 28, 34), (26, 74, 56), (30, 30, 34), (224, 220, 208), (190, 140, 40)]
LEAVES = [(74, 104, 48), (54, 82, 46), (104, 122, 56), (88, 100, 58), (136, 112, 54)]


def pick_colour(rng: Generator, palette: list[tuple[int, int, int]]) -> np.ndarray:
    return np.array(palette[rng.integers(len(palette))]) * rng.uniform(0.85, 1.1) + rng.normal(0, 3, 3)


def sky(rng: Generator, haze: np.ndarray, sunshine: float) -> np.ndarray:
    """(H, W, 3) image whose bottom row is the horizon."""
    shape = (160, 200)
    altitude = np.linspace(1, 0, shape[0], dtype=np.float32)[:, None, None]
    billows = noise(rng, shape, 40, 22) + 0.45 * noise(rng, shape, 11, 6) + 0.15 * noise(rng, shape, 3)
    cover = np.clip(0.6 * billows + 1.4 - 1.6 * sunshine, 0, 1)[..., None]
    cloud = np.clip(248 - (32 - 16 * sunshine) * (np.roll(billows, -3, 0)[..., None] + 0.6), 120, 255)
    blue = np.array([105, 165, 238]) + rng.uniform(15, 95) * np.array([1, 0.8, 0.3])
    overhead = blue + cover * (cloud * (0.97, 0.98, 1) - blue)
    return (overhead + np.exp(-4 * altitude) * (haze - overhead)).clip(0, 255).astype(np.uint8)


def road(rng: Generator, half_width: float, centre: float, median: float, lane_edge: float) -> Texture:
    """Runs left to right. The median and the lane edges are measured from the line at `centre`."""
    grey = rng.uniform(84, 138) * np.array([1, 1, rng.uniform(0.99, 1.1)])
    paint, kerb_paint = (205, 205, 200), (196, 172, 92) if rng.random() < 0.6 else grey * 0.8
    texture = Texture(TILE, 2 * half_width, 26, grey)
    for x, y, length, width in rng.random((6, 4)) * (TILE - 8, 2 * half_width, 7, 1.5):
        texture.box(x, y, length + 1, width + 0.4, grey * rng.uniform(0.86, 1.08))
    hatched, dash = rng.random() < 0.25, rng.uniform(2, 4)
    for side in (-1, 1):
        for inset in (0.25, 0.48):
            texture.box(0, half_width + side * (half_width - inset), TILE, 0.05, kerb_paint)
        for x in np.arange(0, TILE, 6).tolist():
            texture.box(x, centre + side * median * hatched, dash, 0.09, paint)
            texture.box(x, centre + side * lane_edge, 1.5, 0.06, paint)
            if hatched:
                texture.stroke(paint, 0.12, (x, centre - median + 0.2), (x + 2, centre + median - 0.1))
    for x, y in rng.random((3, 2)) * (TILE - 2, 2 * half_width):
        texture.oval(x + 1, y, 0.3, 0.3, grey * 0.8)
    tyre_wear = 1 + 0.04 * noise(rng, (len(texture.texels), 1), 20, 6)
    texture.shade(tyre_wear + 0.045 * noise(rng, texture.texels.shape, 60, 9, 1.5))
    return texture


def paving(rng: Generator, width: float) -> Texture:
    stone = rng.uniform(120, 165) * np.array([rng.uniform(1, 1.1), 1, rng.uniform(0.9, 1)])
    texture = Texture(TILE, width, 24, stone * 0.78)
    for x in np.arange(0, TILE, 0.9).tolist():
        for y in np.arange(0.25, width, 0.65).tolist():
            texture.box(x, y, 0.82, 0.57, stone * rng.uniform(0.92, 1.06))
        texture.box(x, 0, 0.82, 0.16, stone.mean() * rng.uniform(1.1, 1.25))
    texture.weather(rng, 0.05, 30, 2)
    return texture


def plain(rng: Generator, colour: np.ndarray, roughness: float) -> Texture:
    texture = Texture(8, 4, 24, colour)
    texture.weather(rng, roughness, 16, 4, 1.5)
    return texture


def facade(rng: Generator) -> tuple[Texture, Texture]:
    """The street front of a building, and its side wall."""
    wall, trim, shop = pick_colour(rng, WALLS), rng.uniform(170, 235), pick_colour(rng, SHOPS)
    storeys, bays = rng.integers(2, 5), rng.integers(4, 7)
    pane_width, pane_height = rng.uniform(0.9, 1.7), rng.uniform(1.4, 1.9)
    front, side = (Texture(2.5 * count, 3 * storeys + 1.2, 24, wall) for count in (bays, 4))
    for texture, columns in ((front, range(bays)), (side, (1, 3))):
        for storey in range(storeys):
            texture.box(0, 3 * storey + 3.3, texture.width, 0.12, wall * 1.15)
            for column in columns:
                x, y = 2.5 * column + 1.25 - pane_width / 2, 3 * storey + 1.1
                glass = np.array([40, 48, 58]) * rng.uniform(0.5, 2)
                texture.box(x - 0.1, y - 0.1, pane_width + 0.2, pane_height + 0.25, trim)
                texture.box(x - 0.15, y - 0.24, pane_width + 0.3, 0.08, wall * 0.55)
                texture.box(x, y, pane_width, pane_height, glass)
                texture.box(x, y + pane_height - 0.2, pane_width, 0.2, glass * 0.5)
                texture.box(x + pane_width / 2, y, 0.02, pane_height, trim)
                texture.box(x, y + pane_height / 2, pane_width, 0.02, trim)
        texture.box(0, texture.height - 0.5, texture.width, 0.15, wall * 0.55)
        texture.box(0, texture.height - 0.3, texture.width, 0.3, (wall + trim) / 2)
        texture.box(0.1, 0, 0.08, texture.height, 50)
    if rng.random() < 0.55:
        front.box(0.3, 0, front.width - 0.6, 3.5, shop)
        for column in range(bays):
            front.box(2.5 * column + 0.4, 0.5, 1.9, 2.1, (30, 36, 42))
            for x, y in rng.random((7, 2)) * (1.5, 1.2):
                front.box(2.5 * column + 0.45 + x, 0.6 + y, 0.3, 0.45, pick_colour(rng, WALLS + SHOPS) * 0.6)
        for x in np.arange(0.3 * front.width, 0.7 * front.width, 0.5).tolist():
            front.box(x, 2.9, rng.uniform(0.1, 0.35), 0.35, 225 if shop.mean() < 150 else 40)
    else:
        front.box(2.8, 0, 1.9, 3.1, trim)
        front.box(3.1, 0, 1.3, 2.7, shop)
    for texture in (front, side):
        texture.weather(rng, 0.06, 50, 3, 1.5)
        texture.fade_down(1.06, 0.84)
    return front, side


def tree(rng: Generator) -> Texture:
    leaf, bark = pick_colour(rng, LEAVES), pick_colour(rng, [(66, 56, 46)])
    texture = Texture(6, 9, 36, leaf * 0.6, cutout=True)
    texture.stroke(bark, 0.3, (3, 0), (3.05, 2), (2.95, 4))
    clumps = rng.normal(size=(46, 2))
    clumps *= np.sqrt(rng.random((46, 1))) / np.linalg.norm(clumps, axis=1, keepdims=True)
    leaves_per_clump = rng.choice([10, 36, 44])
    for x, y in clumps * (2, 2.5) + (3, 5.6):
        texture.stroke(bark, 0.06, (3, 0.5 * y), ((x + 3) / 2, 0.72 * y), (x, y))
    for x, y in clumps * (2, 2.5) + (3, 5.6):
        for dx, dy in rng.normal(0, 0.3, (leaves_per_clump, 2)).clip(-0.75, 0.75).tolist():
            texture.oval(x + dx, y + dy, 0.11, 0.08, leaf * (0.3 + 0.11 * y + 0.6 * dy - 0.2 * dx))
    texture.weather(rng, 0.16, 2.5)
    return texture


def tree_line(rng: Generator) -> Texture:
    leaf = pick_colour(rng, LEAVES) * 0.8
    texture = Texture(300, 20, 3, leaf, cutout=True)
    texture.box(0, 0, 300, 6, leaf)
    for x, y, radius in rng.random((260, 3)) * (300, 9, 2.5):
        texture.oval(x, y + 3, radius + 1.5, radius + 2, leaf * (0.7 + 0.06 * y))
    texture.weather(rng, 0.2, 5, 2)
    return texture


def fence(rng: Generator) -> Texture:
    colour = pick_colour(rng, [(36, 38, 40), (122, 92, 62), (190, 190, 184), (96, 84, 70)])
    texture = Texture(12, rng.uniform(1.2, 1.9), 40, colour, cutout=True)
    slat = rng.uniform(0.07, 0.14)
    for x in np.arange(0, 12, 0.2).tolist():
        texture.box(x, 0, slat, texture.height - 0.1, colour * rng.uniform(0.8, 1.15))
    for x in range(0, 12, 2):
        texture.box(x, 0, 0.16, texture.height, colour * 0.7)
    for y in (0.15, texture.height - 0.35):
        texture.box(0, y, 12, 0.08, colour * 0.8)
    return texture


def lamp_post(rng: Generator) -> Texture:
    """The post stands 0.2 m from the left edge and its arm reaches right."""
    metal = rng.uniform(35, 150)
    texture = Texture(1.8, 7.5, 40, metal, cutout=True)
    texture.stroke(metal, 0.12, (0.2, 0), (0.2, 6.8), (0.45, 7.15), (1.2, 7.3))
    texture.box(0.1, 0, 0.2, 1.3, metal)
    texture.oval(1.35, 7.28, 0.35, 0.09, metal * 1.3)
    texture.emboss(0.04)
    return texture


def sign(rng: Generator) -> Texture:
    red, white, blue = (196, 36, 40), 236, (30, 78, 168)
    texture = Texture(0.9, 1.0, 70, 70, cutout=True)
    match rng.integers(4):
        case 0:
            texture.oval(0.45, 0.42, 0.42, 0.42, red)
            texture.oval(0.45, 0.42, 0.3, 0.3, white)
            texture.stroke(20, 0.06, (0.45, 0.22), (0.45, 0.6), (0.34, 0.48))
        case 1:
            texture.polygon(red, (0, 0), (0.9, 0), (0.45, 0.85))
            texture.polygon(white, (0.18, 0.1), (0.72, 0.1), (0.45, 0.62))
            texture.box(0.43, 0.17, 0.05, 0.25, 20)
        case 2:
            texture.box(0.05, 0, 0.8, 0.95, blue)
            for y in (0.2, 0.45, 0.7):
                texture.box(0.15, y, rng.uniform(0.3, 0.6), 0.08, white)
        case _:
            texture.box(0.25, 0, 0.4, 1, 24)
            lit = rng.integers(3)
            for index, lamp in enumerate([(60, 255, 170), (255, 180, 40), (255, 60, 50)]):
                texture.oval(0.45, 0.2 + 0.3 * index, 0.11, 0.11, lamp if index == lit else 48)
    return texture


def shadow(strength: float, softness: int) -> Texture:
    texture = Texture(1, 1, 64, (6, 9, 20), cutout=True)
    core = np.pad(np.ones((64 - 2 * softness,) * 2), softness)
    texture.texels[..., 3] = 255 * strength * cv2.blur(core, (2 * softness - 1,) * 2)
    return texture
