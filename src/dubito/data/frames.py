"""Images and videos alike, as frames."""

import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import cv2

from dubito.core.errors import DubitoError
from dubito.data.files import Input
from dubito.data.images import ImageSource, read_image
from dubito.data.video import Frame, VideoReader

VideoSource = str | Path | int | Iterable[ImageSource]


def timed_frames(source: VideoSource) -> Iterator[tuple[ImageSource, float | None]]:
    """The frames of a file, a camera or an iterable, each with its time in seconds if it has one."""
    if isinstance(source, int):
        yield from _camera(source)
    elif isinstance(source, (str, Path)):
        with VideoReader(source) as video:
            yield from ((frame.image, frame.time) for frame in video)
    else:
        yield from ((frame, None) for frame in source)


def frames_of(source: Input, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Frame]:
    """An image is frame 0, at time 0. ``on_progress`` is told the share of a video that has been read."""
    if not source.is_video:
        yield Frame(read_image(source.path), 0, 0.0)
        return
    with VideoReader(source.path) as video:
        for frame in video:
            yield frame
            on_progress(video.share_read(frame))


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
