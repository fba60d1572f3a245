"""Video files as a stream of upright RGB frames with their real times, and the way back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, Self

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter

from dubito.core.errors import DubitoError
from dubito.core.opencv import cv2
from dubito.data.images import to_uint8
from dubito.data.ranges import PixelRange, check_16_bits, in_range

# FFmpeg would also play text files, single images and playlists that point at the network.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv,ogg,mxf,gif,h264,hevc,mpegvideo,yuv4mpegpipe"
# The default conversion is no faster, and comes out a level too dark.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
# Before release 19, which has no such option, PyAV fails on a title that is not in UTF-8.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
_DEFAULT_FPS, _MOST_LATE = 30, 5.0
_TICK = Fraction(1, 90_000)
_BT709 = 1  # FFmpeg's code for the matrix, the primaries and the transfer curve alike


@dataclass(frozen=True)
class Frame:
    """An upright (H, W, 3) uint8 RGB `image` of square pixels, shown `time` seconds after the first frame."""

    image: np.ndarray
    index: int
    time: float


class VideoReader:
    """One pass over a video's frames. A damaged file gives every frame that decodes, and then an error.

    `fps` is the average rate. `frame_count` is what the file declares, or None; `likely_count` goes by the declared
    length where it is None. `decoded` counts the frames so far. `pixel_range` is for grey and RGB video of more than
    8 bits, as machine cameras record it, and has the meaning that it has for an image.
    """

    def __init__(self, path: str | Path, pixel_range: PixelRange = None) -> None:
        self.path, self._pixel_range = Path(path), pixel_range
        try:
            self._container = av.open(self.path.absolute(), options={"format_whitelist": _CONTAINERS}, **_ANY_TAGS)
        except OSError as error:
            raise DubitoError(f"Cannot open {path} ({error.strerror}). Check the path.") from error
        except av.FFmpegError as error:
            raise DubitoError(
                f"{path} is not a video, or was cut off before its index. Copy or export it again."
            ) from error
        cover = av.stream.Disposition.attached_pic
        streams = [s for s in self._container.streams.video if s.codec_context and cover not in s.disposition]
        if not streams:
            self.close()
            raise DubitoError(f"{path} has no video track that can be decoded. Convert it to H.264 mp4.")
        self._stream = streams[0]
        self._pixel_aspect = self._stream.sample_aspect_ratio or 1
        self._format = self._container.format.name.split(",")[0]
        average_rate = self._container.duration and self._stream.average_rate  # A raw stream always says 25.
        self.fps = float(average_rate or self._stream.guessed_rate or _DEFAULT_FPS)
        count = self._stream.frames
        if self._format == "mov" and count:  # The header also counts frames that an edit list trims away.
            count = sum(not entry.is_discard for entry in self._stream.index_entries)
        self.frame_count = count or None
        self.likely_count = count or round((self._container.duration or 0) / av.time_base * self.fps)
        self.decoded = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._container.close()

    def share_read(self, frame: Frame) -> float:
        """Of the declared length, up to and including `frame`; 0 if the file declares none."""
        return min(1, (frame.index + 1) / self.likely_count) if self.likely_count else 0

    def __iter__(self) -> Iterator[Frame]:
        return self.frames()

    def frames(self, is_wanted: Callable[[int], bool] = lambda index: True) -> Iterator[Frame]:
        """Those that are not wanted are still decoded, since only that numbers every frame for certain."""
        reformatter = VideoReformatter()
        count, time, origin = 0, -1 / self.fps, None
        damage, knows_range = None, bool(self._pixel_range)
        for frame in self._decode():
            if isinstance(frame, str):
                damage = damage or f"{frame} after {count} frames ({max(time, 0):.2f} s)"
                continue
            # Raw streams have no clock, and joined recordings restart theirs.
            if frame.time is not None and origin is not None and frame.time - origin > time:
                time = frame.time - origin
            elif damage and frame.time is not None and origin is not None and time - (frame.time - origin) < _MOST_LATE:
                time += 1e-3  # the decoder gave this one late, and the clock runs on
            else:
                time += 1 / self.fps
                origin = None if frame.time is None else frame.time - time
            self.decoded = count + 1
            if not knows_range:  # By the first frame that shows anything: a later one may well be dark.
                knows_range = self._check_range(frame, reformatter)
            if is_wanted(count):
                yield Frame(self._as_shown(frame, reformatter), count, time)
            count += 1
        if damage or not count:
            raise DubitoError(f"{self.path} {damage or 'has no frames'}. Copy or export it again.")

    def _check_range(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> bool:
        """Whether ``frame`` settles that the values fill their type."""
        if _raw_bits(frame) != 16:
            return True
        check_16_bits(values := self._converted(frame, reformatter, "rgb48le"), self.path)
        return bool(values.any())

    def _as_shown(self, frame: av.VideoFrame, reformatter: VideoReformatter) -> np.ndarray:
        if self._pixel_range and (bits := _raw_bits(frame)):
            widened = [value * 65535 / (2**bits - 1) for value in self._pixel_range]
            rgb = to_uint8(in_range(self._converted(frame, reformatter, "rgb48le"), widened, self.path))
        else:
            rgb = self._converted(frame, reformatter, "rgb24")
        return np.ascontiguousarray(_upright(rgb, frame))

    def _converted(self, frame: av.VideoFrame, reformatter: VideoReformatter, layout: str) -> np.ndarray:
        width = max(1, round(frame.width * self._pixel_aspect))
        try:
            return reformatter.reformat(frame, width, format=layout, interpolation=_EXACT).to_ndarray()
        except av.FFmpegError as error:
            raise DubitoError(
                f"{self.path} has frames that FFmpeg cannot turn into RGB ({error.strerror}). "
                "Export it with BT.709 colours."
            ) from error

    def _decode(self) -> Iterator[av.VideoFrame | str]:
        """Frames, and a few words in their place wherever some are lost."""
        packets, seconds = 0, 0.0
        started = False  # A recording may begin between key frames, where nothing can be decoded yet.
        try:
            for packet in self._container.demux():
                if packet.pts is not None and packet.time_base:
                    seconds = max(seconds, float((packet.pts + (packet.duration or 0)) * packet.time_base))
                if packet.stream is not self._stream or not packet.size:
                    continue
                packets += not packet.is_discard
                started |= packet.is_keyframe
                try:
                    yield from self._stream.decode(packet)
                except av.FFmpegError:
                    if started:
                        yield "is damaged or cut off"
            yield from self._stream.decode(None)
        except av.FFmpegError as error:
            yield f"cannot be read ({error.strerror})"
        if declared := self._unmet_length(packets, seconds):
            yield f"should have {declared}, but is cut off"

    def _unmet_length(self, packets: int, seconds: float) -> str | None:
        """The declared length, if the data fell short of it. Other containers only estimate theirs."""
        if self._format == "mov":
            return f"{self.frame_count} frames" if packets < (self.frame_count or 0) else None
        declared = 0.0
        if self._format == "avi":  # Its count includes dropped frames, so compare times.
            declared = float(self._stream.frames * (self._stream.time_base or 0))
        elif self._format == "matroska":  # The length of the longest track, which may be the sound.
            declared = (self._container.duration or 0) / av.time_base
        return f"{declared:.2f} s" if declared - seconds > max(0.25, 3 / self.fps) else None


def _raw_bits(frame: av.VideoFrame) -> int | None:
    """The depth of grey or RGB values of 9 to 16 bits. The range of YUV is fixed by its standard."""
    components = frame.format.components
    is_raw = frame.format.is_rgb or len(components) == 1
    return components[0].bits if is_raw and 8 < components[0].bits <= 16 else None


def _upright(pixels: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """By the whole display matrix: `frame.rotation` takes a mirror image for half a turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return pixels
    # Where a step to the right, and a step down, lead on the screen.
    steps = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3)[:2, :2].astype(float)
    if abs(steps[0, 1]) > abs(steps[0, 0]):
        pixels, steps = pixels.swapaxes(0, 1), steps[::-1]
    return pixels[:: -1 if steps[1, 1] < 0 else 1, :: -1 if steps[0, 0] < 0 else 1]


class VideoWriter:
    """An H.264 mp4 that browsers play, whatever the path's suffix. Leaving the block in any way finishes it.

    The first frame sets the size, padded to even. `fps` only sets how long the last frame shows.
    """

    def __init__(self, path: str | Path, fps: float, *, overwrite: bool = False) -> None:
        if not 0 < fps < float("inf"):
            raise DubitoError(f"Cannot write {path} at {fps} frames a second. Give a positive rate.")
        self.path = Path(path)
        if self.path.is_file() and self.path.stat().st_size and not overwrite:
            raise DubitoError(f"{path} exists. Give another name, or overwrite=True to replace it.")
        self._container = av.open(self.path.absolute(), "w", format="mp4", container_options={"movflags": "+faststart"})
        # With reordered frames, mp4 misstates the length of a video whose rate varies.
        self._stream = self._container.add_stream(
            "libx264",
            rate=Fraction(fps).limit_denominator(1001),
            # Without cpu-independent, x264's AVX-512 code gives other bytes from run to run.
            options={"preset": "veryfast", "crf": "20", "bf": "0", "x264-params": "cpu-independent=1"},
        )
        assert isinstance(self._stream, av.VideoStream)
        codec = self._stream.codec_context
        codec.pix_fmt, codec.time_base, codec.color_range = "yuv420p", _TICK, ColorRange.MPEG
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        self._reformatter = VideoReformatter()
        self._frame_ticks = max(1, round(1 / (fps * _TICK)))
        self._size: tuple[int, int] | None = None
        self._pts, self._has_failed = -1, False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        with self._writing(), self._container:
            if self._size is None and error_type is None:
                raise DubitoError(f"{self.path} got no frames. Write at least one.")
            if self._size is not None and not (self._has_failed and error_type):
                self._encode(None)

    def write(self, image: np.ndarray, time: float) -> None:
        """Add an (H, W, 3) uint8 RGB frame, to be shown from `time` seconds."""
        if image.dtype != np.uint8 or image.shape[2:] != (3,):
            raise DubitoError(f"Got a {image.dtype} frame of shape {image.shape}. Pass HxWx3 uint8 RGB.")
        width, height = self._size or image.shape[1::-1]
        if self._size is None:
            codec = self._stream.codec_context
            codec.width, codec.height = width + width % 2, height + height % 2
            self._size = width, height
        if image.shape[:2] != (height, width):
            image = cv2.resize(image, self._size, interpolation=cv2.INTER_AREA)
        image = cv2.copyMakeBorder(image, 0, height % 2, 0, width % 2, cv2.BORDER_REPLICATE)
        frame = self._reformatter.reformat(
            av.VideoFrame.from_ndarray(np.asarray(image, np.uint8), format="rgb24"),
            format="yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
        )
        self._pts = max(round(time / _TICK), self._pts + 1)  # mp4 cannot hold two frames at one time.
        frame.pts, frame.time_base = self._pts, _TICK
        with self._writing():
            self._encode(frame)

    def _encode(self, frame: av.VideoFrame | None) -> None:
        if self._has_failed:  # FFmpeg would crash the process
            raise DubitoError(f"An earlier write to {self.path} failed. Start the video again.")
        for packet in self._stream.encode(frame):
            packet.duration = self._frame_ticks  # Players skip a last frame that has no duration.
            self._container.mux(packet)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except av.FFmpegError as error:
            self._has_failed = True
            raise DubitoError(
                f"Cannot write {self.path} ({error.strerror}). Check the folder and its free space."
            ) from error
