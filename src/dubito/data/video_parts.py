"""Joining and reading back the videos that ``VideoWriter`` made."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av
import numpy as np

_WORTH_SEEKING = 10.0  # seconds


def join_videos(parts: Sequence[tuple[Path, float]], path: Path) -> None:
    """Parts of one size, each shown from its own second, without encoding them again."""
    with av.open(path.absolute(), "w", format="mp4", container_options={"movflags": "+faststart"}) as joined:
        stream = None
        for part, start in parts:
            with av.open(part.absolute()) as source:
                stream = stream or joined.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.time_base:
                        packet.pts = packet.dts = packet.pts + round(start / packet.time_base)
                        packet.stream = stream
                        joined.mux(packet)


def frames_at(path: Path, times: Sequence[float]) -> Iterator[np.ndarray]:
    """The RGB frame at each of these rising ``times``, in seconds."""
    with av.open(path.absolute()) as video:
        frames, reached = video.decode(video=0), 0.0
        for time in times:
            if time - reached > _WORTH_SEEKING:
                video.seek(round(time * av.time_base))
                frames = video.decode(video=0)
            yield next(each for each in frames if (each.time or 0) > time - 1e-4).to_ndarray(format="rgb24")
            reached = time
