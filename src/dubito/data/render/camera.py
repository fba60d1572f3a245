"""The dash camera. World and camera axes are x right, y up and z forward, in metres."""

import math
from dataclasses import dataclass

import numpy as np

CAMERA_HEIGHT = 1.3
FOCAL_PER_WIDTH = 0.92


@dataclass(frozen=True)
class Camera:
    """A level pinhole camera, so the horizon is the middle row of the image."""

    size: tuple[int, int]
    position: np.ndarray
    yaw: float

    @property
    def focal(self) -> float:
        """In pixels. Shapes other than 4:3 are crops of the 4:3 view."""
        height, width = self.size
        return FOCAL_PER_WIDTH * max(width, height * 4 / 3)

    @property
    def projection(self) -> np.ndarray:
        """(3, 3) map from a world offset to (column * depth, row * depth, depth)."""
        height, width = self.size
        cos, sin = math.cos(self.yaw), math.sin(self.yaw)
        intrinsics = [[self.focal, 0, (width - 1) / 2], [0, -self.focal, (height - 1) / 2], [0, 0, 1]]
        return np.array(intrinsics) @ np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])


def backward_flow(camera: Camera, previous: Camera, inverse_depth: np.ndarray, advance: np.ndarray) -> np.ndarray:
    """(H, W, 2) offsets to where `previous` saw each point, which has since moved `advance` metres in z."""
    rows, columns = (np.arange(length, dtype=np.float32) for length in camera.size)
    rows = rows[:, None]
    rotation = previous.projection @ np.linalg.inv(camera.projection)
    travel = previous.projection @ (camera.position - previous.position)
    terms = np.column_stack([rotation, travel, previous.projection[:, 2]]).astype(np.float32)
    x, y, scale = (
        per_column * columns + (per_row * rows + offset) + inverse_depth * (shift - forward * advance)
        for per_column, per_row, offset, shift, forward in terms
    )
    # Points that were behind the camera have no position; this sends them far outside the image.
    scale = np.maximum(scale, 1e-6)
    return np.stack([x / scale - columns, y / scale - rows], axis=-1)
