import itertools
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dubito.core.errors import DubitoError
from dubito.data.video import VideoReader, VideoWriter

COLOUR = (200, 40, 90)
NOISE = np.random.default_rng(0).integers(0, 256, (60, 32, 48, 3), dtype=np.uint8)


def flat(colour, height=32, width=48):
    return np.full((height, width, 3), colour, np.uint8)


def encode(path, images, *, codec="libx264", first=0, rotation=0, mirror=False, aspect=1, tags=None, sound_seconds=0):
    """A 30 fps video made without VideoWriter. In mp4, a negative `first` is trimmed by an edit list."""
    options = {"movflags": "+faststart"} if path.suffix == ".mp4" else {}
    with av.open(str(path), "w", container_options=options) as container:
        stream = container.add_stream(codec, rate=30, options={"g": "10"})
        stream.codec_context.height, stream.codec_context.width = images[0].shape[:2]
        sound = container.add_stream("pcm_s16le", rate=8000, layout="mono") if sound_seconds else None
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        if tags:
            stream.codec_context.colorspace, stream.codec_context.color_range = tags
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, format="yuv444p" if tags else "rgb24", channel_last=True)
            if tags:
                frame.colorspace, frame.color_range = tags
            frame.pts, frame.time_base = first + index, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
        for second in range(sound_seconds):
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.int16), layout="mono")
            silence.sample_rate, silence.pts = 8000, 8000 * second
            container.mux(sound.encode(silence))
    return path


def read(path):
    with VideoReader(path) as reader:
        return list(reader)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts", "a.h264", "a.flv"])
def test_containers_give_every_frame_from_time_zero(tmp_path, name):
    frames = read(encode(tmp_path / name, NOISE, first=0 if name == "a.avi" else 90))
    assert [frame.index for frame in frames] == list(range(60))
    assert frames[0].time == 0
    assert [frame.time for frame in frames] == pytest.approx(np.arange(60) / 30, abs=1e-3)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("rotation, corner", [(0, (0, 0)), (90, (-1, 0)), (180, (-1, -1)), (-90, (0, -1))])
def test_display_matrix(tmp_path, rotation, corner, mirror):
    image = flat(0)
    image[:8, :8] = 255
    (frame,) = read(encode(tmp_path / "a.mp4", [image], rotation=rotation, mirror=mirror))
    assert frame.image.shape == ((48, 32, 3) if rotation % 180 else (32, 48, 3))
    assert (frame.image[:, ::-1] if mirror else frame.image)[corner].min() > 200


@pytest.mark.parametrize("aspect, rotation, size", [("4/3", 0, (32, 64)), ("8/9", 0, (32, 43)), ("4/3", 90, (64, 32))])
def test_pixels_come_out_square(tmp_path, aspect, rotation, size):
    (frame,) = read(encode(tmp_path / "a.mp4", [flat(COLOUR)], aspect=aspect, rotation=rotation))
    assert frame.image.shape[:2] == size
    assert np.abs(frame.image - np.array(COLOUR)).max() <= 3


@pytest.mark.parametrize(
    "layout, colour_range, levels",
    [
        ("gray", 2, [0, 51, 255]),
        ("gray16le", 2, [0, 13107, 65535]),
        ("yuv420p10le", 1, [64, 239, 940]),
        ("yuv420p10le", 2, [0, 205, 1023]),
    ],
)
def test_grey_and_deep_video(tmp_path, layout, colour_range, levels):
    with av.open(str(tmp_path / "a.mkv"), "w") as container:
        stream = container.add_stream("ffv1", rate=30, width=64, height=32, pix_fmt=layout, color_range=colour_range)
        for level in levels:
            frame = av.VideoFrame(64, 32, layout)
            frame.color_range = colour_range
            for plane, value in zip(frame.planes, (level, 512, 512), strict=False):
                np.frombuffer(plane, np.uint8 if layout == "gray" else "<u2")[:] = value
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    for frame, grey in zip(read(tmp_path / "a.mkv"), (0, 51, 255), strict=True):
        assert np.abs(frame.image.astype(int) - grey).max() <= 1


def test_colours_that_ffmpeg_cannot_convert_are_named(tmp_path):
    with av.open(str(tmp_path / "ictcp.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=30, width=48, height=32, colorspace=14)
        container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((48, 48), np.uint8), format="yuv420p")))
        container.mux(stream.encode(None))
    with pytest.raises(DubitoError, match=r"ictcp.mp4 .* RGB"):
        read(tmp_path / "ictcp.mp4")


@pytest.mark.parametrize("matrix, red, blue", [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)])
@pytest.mark.parametrize("colour_range, black, luma_span, chroma_span", [(1, 16, 219, 224), (2, 0, 255, 255)])
def test_colour_tags(tmp_path, matrix, red, blue, colour_range, black, luma_span, chroma_span):
    r, g, b = np.array(COLOUR) / 255
    y = red * r + (1 - red - blue) * g + blue * b
    u, v = (b - y) / (2 - 2 * blue), (r - y) / (2 - 2 * red)
    yuv = np.rint([black + luma_span * y, 128 + chroma_span * u, 128 + chroma_span * v])
    (frame,) = read(encode(tmp_path / "a.mp4", [flat(yuv)], tags=(matrix, colour_range)))
    assert frame.image[16, 16].tolist() == pytest.approx(COLOUR, abs=1)


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_truncated_video_gives_its_frames_and_then_says_where_it_stopped(tmp_path, name, codec):
    path = encode(tmp_path / name, NOISE, codec=codec)
    whole = path.read_bytes()
    with av.open(str(path)) as container:
        boundary = list(container.demux())[30].pos
    for length in (boundary, boundary + 100):
        path.write_bytes(whole[:length])
        frames = []
        with (
            VideoReader(path) as reader,
            pytest.raises(DubitoError, match=r"cut off after (2[89]|3[01]) frames"),
        ):
            frames.extend(reader)
        assert len(frames) in (30, 31)


def test_healthy_videos_shorter_than_their_header_are_accepted(tmp_path):
    with VideoReader(encode(tmp_path / "trimmed.mp4", NOISE, first=-25)) as reader:
        assert len(list(reader)) == reader.frame_count == 35
    with VideoReader(encode(tmp_path / "long sound.mkv", NOISE, sound_seconds=5)) as reader:
        assert (len(list(reader)), reader.frame_count, reader.fps) == (60, None, 30)


def test_an_edit_list_may_trim_the_end(tmp_path):
    path = encode(tmp_path / "a.mp4", NOISE)
    content = bytearray(path.read_bytes())
    milliseconds = content.index(b"elst") + 12
    content[milliseconds : milliseconds + 4] = (500).to_bytes(4)
    path.write_bytes(content)
    with VideoReader(path) as reader:
        assert len(list(reader)) == reader.frame_count == 15


def test_time_keeps_rising_across_joined_recordings(tmp_path):
    path = encode(tmp_path / "a.ts", NOISE[:10])
    path.write_bytes(path.read_bytes() * 2)
    assert [frame.time for frame in read(path)] == pytest.approx(np.arange(20) / 30)


def test_other_files_fail_at_open(tmp_path):
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "notes.txt").write_text("not a video\n" * 500)
    Image.fromarray(flat(0)).save(tmp_path / "still.mp4", format="PNG")
    for path in [*tmp_path.iterdir(), tmp_path / "missing.mp4", tmp_path]:
        with pytest.raises(DubitoError, match=path.name):
            VideoReader(path)


@given(st.lists(st.floats(0.001, 5), max_size=8), st.integers(1, 40), st.integers(1, 40))
def test_any_size_and_any_times_survive(gaps, height, width):
    times = [0, *itertools.accumulate(gaps)]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "a.mp4.partial")
        with VideoWriter(path, 29.97) as writer:
            for time in times:
                writer.write(flat(COLOUR, height, width), time)
        frames = read(path)
    assert [frame.time for frame in frames] == pytest.approx(times, abs=1e-4)
    assert frames[-1].image.shape == (height + height % 2, width + width % 2, 3)
    assert np.abs(frames[-1].image - np.array(COLOUR)).max() <= 5


def test_interrupted_video_plays_in_a_browser(tmp_path):
    path = tmp_path / "a.mp4"
    with pytest.raises(KeyboardInterrupt), VideoWriter(path, 30) as writer:
        writer.write(flat(0), 0)
        writer.write(flat(100, 11, 70), 0)
        writer.write(flat(200)[:, ::-1], 1)
        raise KeyboardInterrupt
    assert [frame.image.mean() for frame in read(path)] == pytest.approx([0, 100, 200], abs=3)
    assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
    with av.open(str(path)) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.colorspace) == ("h264", "yuv420p", 1)


def test_writer_never_fails_silently(tmp_path):
    with pytest.raises(DubitoError, match="no frames"), VideoWriter(tmp_path / "a.mp4", 30):
        pass
    with pytest.raises(DubitoError, match="uint8"), VideoWriter(tmp_path / "a.mp4", 30) as writer:
        writer.write(np.zeros((4, 4, 3)), 0)
    with pytest.raises(DubitoError, match="Cannot write"), VideoWriter(tmp_path / "no/a.mp4", 30) as writer:
        writer.write(flat(0), 0)


def write_noise(path, **options):
    with VideoWriter(path, 30, **options) as writer:
        for index, image in enumerate([*NOISE] * 3):
            writer.write(image, index / 30)


@pytest.mark.parametrize("room", [0, 8000])
def test_a_full_disk_is_one_line(tmp_path, room):
    resource = pytest.importorskip("resource")
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, usual[1]))
    try:
        with pytest.raises(DubitoError, match=r"Cannot write .*a\.mp4.*free space"):
            write_noise(tmp_path / "a.mp4")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_the_writer_replaces_a_file_only_if_asked(tmp_path):
    (path := tmp_path / "100%d.mp4").write_text("mine")
    with pytest.raises(DubitoError, match="overwrite=True"):
        write_noise(path)
    assert path.read_text() == "mine"
    write_noise(path, overwrite=True)
    assert len(read(path)) == 180


def test_tags_need_not_be_utf_8(tmp_path):
    path = encode(tmp_path / "a.avi", NOISE[:3])
    path.write_bytes(path.read_bytes().replace(b"Lavf", b"L\xe9vf"))
    assert len(read(path)) == 3


def test_dash_cam_clip(real_data):
    with VideoReader(real_data / "video/highway.mp4") as reader:
        assert [frame.image.shape for frame in reader] == [(540, 960, 3)] * 221
        assert reader.frame_count == 221


def test_a_frame_that_comes_late_after_damage_leaves_the_clock_alone(tmp_path, monkeypatch):
    with VideoWriter(tmp_path / "a.mp4", 10) as writer:
        for number in range(8):
            writer.write(np.zeros((16, 16, 3), np.uint8), number / 10)
    with VideoReader(tmp_path / "a.mp4") as video:
        frames = list(video._decode())
        monkeypatch.setattr(video, "_decode", lambda: [frames[0], "is damaged", frames[5], frames[1], *frames[6:]])
        times = []
        with pytest.raises(DubitoError, match="damaged"):
            times.extend(frame.time for frame in video)
    assert times == pytest.approx([0, 0.5, 0.501, 0.6, 0.7])
