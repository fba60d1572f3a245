"""Random changes of scale, position and light, applied alike to an image and its targets."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.core.opencv import cv2
from dubito.training.recipe import Recipe
from dubito.training.targets import Targets, by_plane

_STRETCH = 0.3  # the range of log aspect ratios, as a share of that of the log zoom
_FOCUS_STRIDE, _LEAST_IN_VIEW = 4, 0.25


def augment(
    image: np.ndarray, targets: Mapping[str, np.ndarray], recipe: Recipe, rng: np.random.Generator
) -> tuple[np.ndarray, Targets]:
    """A view of an (H, W, 3) float32 image in 0..1, and of its targets."""
    size = np.array(image.shape[1::-1])
    maps = {name: each for name, each in targets.items() if name != "boxes" and each.shape[-2:] == image.shape[:2]}
    if recipe.flip and any(each.ndim > 2 for name, each in maps.items() if name != "labels"):
        raise DubitoError(
            "A target map has several channels, and a mirror may negate or swap them, as it does for vectors; give "
            "flip=False (--no-flip), or mirror the examples in your own data set."
        )
    view = np.minimum(size, recipe.crop[::-1]) if recipe.crop else size
    low, high = np.log(recipe.zoom)
    zoom = np.exp(rng.uniform(low, high) + _STRETCH * (high - low) * rng.uniform(-0.5, 0.5) * np.array([1, -1]))
    # Reaching a little past the borders keeps them from being rarer in views than the middle is.
    slack, place = size * zoom - view, rng.uniform(-0.15, 1.15, 2)
    if rng.random() < recipe.focus and (pixel := _rare_pixel(maps.get("labels"), rng)) is not None:
        place = (pixel * zoom - rng.uniform(0.2, 0.8, 2) * view) / np.maximum(slack, 1)
    warp = np.column_stack([np.diag(zoom), (zoom - 1) / 2 - np.clip(place, 0, 1) * slack])
    if recipe.flip and rng.random() < 0.5:
        warp[0] = -warp[0] + (0, 0, view[0] - 1)
    border = cv2.BORDER_CONSTANT if maps or "boxes" in targets else cv2.BORDER_REPLICATE
    image = cv2.warpAffine(image, warp, view.tolist(), borderMode=border, borderValue=(0.4, 0.4, 0.4))
    moved = dict(targets) | {name: _moved(target, warp, view.tolist()) for name, target in maps.items()}
    if "boxes" in targets:
        moved["boxes"] = _moved_boxes(targets["boxes"], warp, view.tolist())
    if "depth" in maps:
        moved["depth"] /= np.sqrt(zoom.prod())  # what looks larger is nearer
    return _random_light(image, rng), moved


def _moved(target: np.ndarray, warp: np.ndarray, view: list[int]) -> np.ndarray:
    missing = np.nan if target.dtype.kind == "f" else IGNORE
    move = partial(cv2.warpAffine, M=warp, dsize=view, flags=cv2.INTER_NEAREST, borderValue=(missing,))
    return by_plane(move, target.astype(np.float32)).astype(target.dtype)


def _moved_boxes(boxes: np.ndarray, warp: np.ndarray, view: list[int]) -> np.ndarray:
    """Those of which enough stays in view. The warp is between the centres of pixels, and boxes lie on their edges."""
    corners = np.sort((boxes[:, :4].reshape(-1, 2, 2) - 0.5) * warp.diagonal() + warp[:, 2] + 0.5, 1)
    seen = corners.clip(0, view)
    kept = np.diff(seen, axis=1).prod((1, 2)) > _LEAST_IN_VIEW * np.diff(corners, axis=1).prod((1, 2))
    return np.column_stack([seen.reshape(-1, 4), boxes[:, 4]])[kept].astype(np.float32)


def _rare_pixel(labels: np.ndarray | None, rng: np.random.Generator) -> np.ndarray | None:
    """The (x, y) of a class that is picked by one over the root of its area."""
    if labels is None or labels.ndim > 2 or (coarse := labels[::_FOCUS_STRIDE, ::_FOCUS_STRIDE]).max() == IGNORE:
        return None
    areas = np.bincount(coarse[coarse != IGNORE])
    odds = (areas > 0) / np.sqrt(np.maximum(areas, 16))
    return _FOCUS_STRIDE * rng.choice(np.argwhere(coarse == rng.choice(len(odds), p=odds / odds.sum())))[::-1]


def _random_light(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    saturation, contrast, gain, gamma = np.exp(rng.uniform(-0.35, 0.35, 4)).tolist()
    mix = saturation * np.eye(3) + (1 - saturation) / 3
    mix *= gain * contrast * np.exp(rng.uniform(-0.08, 0.08, (3, 1)))
    lift = np.full(3, gain * (1 - contrast) * image.mean())
    image = cv2.transform(image, np.column_stack([mix, lift]))
    if rng.random() < 0.15:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.2))
    return image.clip(0, 1) ** gamma
