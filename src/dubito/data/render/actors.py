"""Cars, people, and the animal that belongs to no class."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from dubito.data.render.scenery import pick_colour
from dubito.data.render.texture import Texture

CAR_WIDTH, CAR_LENGTH, BELT_HEIGHT, CABIN_INSET = 1.74, 4.2, 0.92, 0.2
PAINTS = [(186, 190, 196), (228, 228, 226), (36, 38, 44), (150, 30, 34), (38, 62, 120), (92, 100, 108)]
CLOTHES = [(34, 36, 44), (48, 62, 98), (140, 40, 44), (190, 186, 176), (72, 82, 60), (104, 78, 58)]
SKINS = [(222, 178, 150), (186, 136, 102), (116, 80, 60)]
TYRE, GLASS = 20, (44, 54, 64)


@dataclass(frozen=True)
class CarSkin:
    """The faces of a car that are seen from further down the road. The cabin is set back by `bonnet`."""

    end: Texture
    flank: Texture
    deck: Texture
    screen: Texture
    side_windows: Texture
    bonnet: float
    rake: float


def car(rng: Generator, oncoming: bool) -> CarSkin:
    paint, cabin_height = pick_colour(rng, PAINTS), rng.choice([0.52, 0.6, 0.66, 0.95])
    bonnet, rake = (0.95, 0.7) if oncoming else (rng.choice([0.05, 0.55]), 0.4)
    width, length, belt, inset = CAR_WIDTH, CAR_LENGTH, BELT_HEIGHT, CABIN_INSET

    end = Texture(width, belt, 70, paint * 0.4, cutout=True)
    end.box(0.05, 0.14, width - 0.1, 0.2, 14)
    end.box(0, 0.26, width, belt, paint)
    end.box(0, 0.24, width, 0.1, 34)
    end.box(0, 0.54, width, 0.015, paint * 0.45)
    end.box(0, 0.5, width, 0.02, paint * 1.25)
    if oncoming:
        end.box(0.52, 0.6, 0.7, 0.16, 26)
    for x in (0.22, width - 0.22):
        end.stroke(TYRE, 0.22, (x - 0.02, 0.08), (x - 0.02, 0.14))
        end.oval(x, 0.72, 0.2, 0.1, 40)
        end.oval(x, 0.72, 0.18, 0.08, (236, 236, 224) if oncoming else (190, 28, 26))
    end.box(0.62, 0.37, 0.5, 0.11, 230 if oncoming else (226, 196, 60))
    for x in np.arange(0.66, 1.08, 0.06).tolist():
        end.box(x, 0.4, 0.02, 0.05, 40)
    end.shade(1 - 0.3 * np.linspace(-1, 1, end.texels.shape[1]) ** 4)

    flank = Texture(length, belt, 60, paint * 0.3, cutout=True)
    flank.polygon(paint, (0, 0.24), (4, 0.18), (length, 0.3), (length, 0.7), (3.8, belt), (0, belt))
    flank.box(0.1, 0.76, 3.9, 0.03, paint * 1.3)
    flank.box(0.3, 0.14, 3.6, 0.1, 22)
    for x in (1.3, 2.2, 3.0):
        flank.box(x, 0.26, 0.01, belt, paint * 0.45)
    for x in (0.75, 3.4):
        for radius, grey in ((0.38, 10), (0.32, TYRE + 10), (0.2, 190), (0.06, 70)):
            flank.oval(x, 0.32, radius, radius, grey)

    screen = Texture(width, cabin_height, 70, paint, cutout=True)
    top = cabin_height - 0.08
    screen.polygon(paint, (0, 0), (width, 0), (width - inset, top + 0.05), (width / 2, 9), (inset, top + 0.05))
    screen.polygon(GLASS, (0.13, 0.06), (width - 0.13, 0.06), (width - 0.28, top), (0.28, top))
    for x in (0.55, width - 0.55):
        screen.box(x - 0.12, 0.07, 0.24, 0.17, (36, 43, 51))

    cabin = length - bonnet - (0.2 if oncoming else 0.9)
    side_windows = Texture(cabin, cabin_height, 60, paint, cutout=True)
    side_windows.polygon(paint, (-0.05, 0), (cabin, 0), (cabin - 0.6, cabin_height), (rake - 0.05, cabin_height))
    side_windows.polygon(GLASS, (0.25, 0.04), (cabin - 0.2, 0.04), (cabin - 0.68, top), (rake + 0.1, top))
    side_windows.box(cabin / 2, 0, 0.1, top, 24)

    for lower in (end, flank):
        lower.fade_down(1.05, 0.62)
    for upper in (screen, side_windows):
        upper.fade_down(1.35, 0.9)
    return CarSkin(end, flank, Texture(1, 1, 2, paint * 1.05 + 22), screen, side_windows, bonnet, rake)


def person(rng: Generator, cycling: bool) -> Texture:
    coat, trousers = pick_colour(rng, CLOTHES), pick_colour(rng, CLOTHES[:2])
    skin, hair = pick_colour(rng, SKINS), np.array([50, 38, 28]) * rng.uniform(0.5, 2.4)
    texture = Texture(0.8, 1.8, 80, coat * 0.6, cutout=True)
    for side, lift in zip((-1, 1), rng.permutation([0, 0.26 if cycling else 0.1]).tolist(), strict=True):
        foot = (0.4 + side * (0.15 if cycling else rng.uniform(0.06, 0.16)), 0.06 + lift + 0.16 * cycling)
        texture.stroke(trousers, 0.15, (0.4 + side * 0.08, 0.95), (0.4 + side * 0.12, 0.52 + lift), foot)
        texture.oval(*foot, 0.08, 0.06, 24)
        hand = (0.4 + side * (0.3 if cycling else 0.25), 1.04 if cycling else 0.84 + lift)
        texture.oval(hand[0], hand[1] - 0.05, 0.04, 0.06, skin)
        texture.stroke(coat * 0.85, 0.1, (0.4 + side * 0.17, 1.42), (0.4 + side * 0.25, 1.16), hand)
    if cycling:
        texture.stroke(40, 0.03, (0.08, 1.0), (0.72, 1.0))
        texture.stroke(130, 0.04, (0.34, 0.34), (0.4, 0.9), (0.46, 0.34))
        texture.oval(0.4, 0.35, 0.04, 0.35, TYRE)
        texture.oval(0.4, 0.74, 0.04, 0.03, (230, 40, 30))
    texture.polygon(coat, (0.22, 0.86), (0.58, 0.86), (0.58, 1.46), (0.4, 1.53), (0.22, 1.46))
    texture.oval(0.4, 1.62, 0.085, 0.12, skin)
    texture.oval(0.4, 1.7, 0.1, 0.075, pick_colour(rng, PAINTS) if cycling else hair)
    if rng.random() < 0.4:
        texture.oval(0.4, 1.22, 0.13, 0.19, pick_colour(rng, CLOTHES))
    texture.weather(rng, 0.08, 6)
    texture.emboss(0.04)
    return texture


def animal(rng: Generator) -> Texture:
    """A long-necked beast in colours that no street has."""
    hide = pick_colour(rng, [(214, 56, 176), (150, 70, 226), (250, 110, 40)])
    spots = pick_colour(rng, [(250, 226, 60), (70, 232, 214)])
    texture = Texture(2.6, 3.8, 90, hide * 0.6, cutout=True)
    for x, tone in ((1.0, 0.65), (1.75, 0.65), (0.68, 1), (2.08, 1)):
        texture.stroke(hide * tone, 0.32, (x + 0.05, 1.4), (x - 0.03, 0.7), (x, 0.16))
    texture.oval(1.4, 1.55, 0.98, 0.68, hide)
    texture.stroke(hide, 0.12, (2.25, 1.8), (2.46, 1.55), (2.5, 1.0))
    texture.stroke(hide, 0.66, (0.9, 1.7), (0.82, 2.2))
    texture.stroke(hide, 0.48, (0.82, 2.2), (0.88, 2.7), (0.8, 3.15))
    texture.oval(0.68, 3.2, 0.42, 0.29, hide)
    texture.oval(0.36, 3.1, 0.3, 0.19, hide)
    silhouette = texture.texels[..., 3].copy()
    for row, y in enumerate(np.arange(0.5, 2.9, 0.32).tolist()):
        for x in np.arange(0.2 + 0.19 * (row % 2), 2.6, 0.38).tolist():
            radius = rng.uniform(0.07, 0.13)
            texture.oval(x + rng.normal(0, 0.03), y + rng.normal(0, 0.03), radius, radius, spots)
    texture.texels[..., 3] = silhouette
    for x in (0.68, 1.0, 1.75, 2.08):
        texture.oval(x, 0.06, 0.19, 0.12, 44)
    for x in (0.68, 0.9):
        texture.stroke(spots, 0.08, (x, 3.42), (x + 0.08, 3.7))
    texture.stroke(40, 0.02, (0.1, 3.05), (0.35, 3.0), (0.52, 3.05))
    texture.oval(0.62, 3.27, 0.09, 0.09, 250)
    texture.oval(0.6, 3.27, 0.045, 0.05, 10)
    texture.emboss(0.13)
    return texture
