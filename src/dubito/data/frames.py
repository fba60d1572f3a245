"""Cameras, videos and iterables alike, as frames."""

import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.core.opencv import cv2
from dubito.data.images import ImageSource
from dubito.data.ranges import PixelRange
from dubito.data.video import VideoReader

VideoSource = str | Path | int | Iterable[ImageSource]


def timed_frames(source: VideoSource, pixel_range: PixelRange = None) -> Iterator[tuple[ImageSource, float | None]]:
    """The frames of a file, a camera or an iterable, each with its time in seconds if it has one."""
    if isinstance(source, int):
        yield from _camera(source)
    elif isinstance(source, (str, Path)):
        with VideoReader(source, pixel_range) as video:
            yield from ((frame.image, frame.time) for frame in video)
    else:
        yield from ((frame, None) for frame in source)


def _camera(number: int) -> Iterator[tuple[ImageSource, float]]:
    camera = cv2.VideoCapture(number)
    try:
        works, bgr = camera.read()
        if not works:
            raise DubitoError(f"Camera {number} gives no frames; check its number, and that nothing else is using it.")
        while works:
            yield cv2.cvtColor(bgr, cv2.COLOR_BGR2RGB), time.monotonic()
            works, bgr = camera.read()
    finally:
        camera.release()
