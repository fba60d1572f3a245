"""SUN RGB-D as published: a folder per sensor, and below it one per scene with `image/` and `depth/`."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.layouts.listing import folders_in, images_in
from dubito.data.layouts.split import Layout, Options, Record, Split
from dubito.data.masks import read_depth

SENSORS = ("kv1", "kv2", "realsense", "xtion")
MILLIMETRES = 1000
ROTATED_BITS = 3  # Its depth is stored rotated left, which makes the files visible in an image viewer.


def find(root: Path) -> dict[str | None, list[Path]]:
    bases = {None: root} | {None if name == "SUNRGBD" else name: path for name, path in folders_in(root).items()}
    splits = {name: [base / s for s in SENSORS if (base / s).is_dir()] for name, base in bases.items()}
    return {name: sensors for name, sensors in splits.items() if sensors and any(_scenes(sensors[0]))}


def load(sensors: list[Path], options: Options) -> Split:
    records = [
        Record(str(_only_image(scene / "image")), _only_image(scene / "depth"))
        for sensor in sensors
        for scene in _scenes(sensor)
    ]
    reader = partial(read_depth, scale=options.depth_scale or MILLIMETRES, rotated_bits=ROTATED_BITS)
    return Split(LAYOUT.name, LAYOUT.task, records, reader, is_depth=True)


def _scenes(folder: Path) -> Iterator[Path]:
    for child in folders_in(folder).values():
        if (child / "image").is_dir() or (child / "depth").is_dir():
            yield child
        else:
            yield from _scenes(child)


def _only_image(folder: Path) -> Path:
    """A scene's image and depth map have unrelated names, so there must be one of each."""
    paths = list(images_in(folder))
    if len(paths) != 1:
        raise DubitoError(f"{folder} holds {len(paths)} images, not one. Unpack the scene again.")
    return paths[0]


LAYOUT: Layout[list[Path]] = Layout("sunrgbd", "regression", "kv1/.../image/ beside depth/", find, load)
