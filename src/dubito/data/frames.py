"""Images and videos alike, as frames."""

from collections.abc import Callable, Iterator

from dubito.data.files import Input
from dubito.data.images import read_image
from dubito.data.video import Frame, VideoReader


def frames_of(source: Input, on_progress: Callable[[float], None] = lambda share: None) -> Iterator[Frame]:
    """An image is frame 0, at time 0. ``on_progress`` is told the share of a video that has been read."""
    if not source.is_video:
        yield Frame(read_image(source.path), 0, 0.0)
        return
    with VideoReader(source.path) as video:
        for frame in video:
            yield frame
            on_progress(min(1, (frame.index + 1) / video.frame_count) if video.frame_count else 0)
