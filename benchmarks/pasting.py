"""Objects that CamVid has no class for, cut from Pascal VOC and pasted into road frames."""

from pathlib import Path

import cv2
import numpy as np

from dubito.data.layouts import open_split

UNKNOWN_CLASSES = {"aeroplane", "bird", "boat", "bottle", "cat", "chair", "cow", "diningtable", "dog", "horse"}
UNKNOWN_CLASSES |= {"sheep", "sofa", "tvmonitor"}
SMALLEST_PIXELS = 2000


def cut_objects(voc: Path) -> list[tuple[np.ndarray, np.ndarray]]:
    """The pixels and mask of the largest piece of each such class in each image."""
    split, objects = open_split(voc, None), []
    for example in split:
        for label, name in enumerate(split.class_names or ()):
            if name in UNKNOWN_CLASSES and (example.target == label).any():
                _, pieces, stats, _ = cv2.connectedComponentsWithStats((example.target == label).astype(np.uint8))
                piece = 1 + stats[1:, cv2.CC_STAT_AREA].argmax()
                left, top, width, height, area = stats[piece]
                box = np.s_[top : top + height, left : left + width]
                if area >= SMALLEST_PIXELS:
                    objects.append((example.image[box], pieces[box] == piece))
    return objects


def paste(frame: np.ndarray, pixels: np.ndarray, mask: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The frame with the object, 60 to 160 pixels long, somewhere below its top third; and where it is."""
    rng = np.random.default_rng(seed)
    scale = rng.uniform(60, 160) / max(mask.shape)
    size = [max(1, round(side * scale)) for side in mask.shape[::-1]]
    pixels, alpha = (cv2.resize(each.astype(np.float32), size, interpolation=cv2.INTER_AREA) for each in (pixels, mask))
    top, left = rng.integers((len(frame) // 3, 0), np.subtract(frame.shape[:2], alpha.shape))
    box = np.s_[top : top + size[1], left : left + size[0]]
    pasted, where = frame.copy(), np.zeros(frame.shape[:2], bool)
    pasted[box] = alpha[..., None] * pixels + (1 - alpha[..., None]) * frame[box]
    where[box] = alpha > 0.5
    return pasted, where
