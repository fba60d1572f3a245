"""MNIST and its look-alikes: pairs of idx files, plain or gzipped."""

import gzip
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError, first_line
from dubito.data.layouts.split import Layout, Options, Record, Split

_IMAGE_FILE = re.compile(r"(\w.*)-images[-.]idx3-ubyte(\.gz)?")
_UNSIGNED_BYTES = 0x800  # The magic number is this plus the number of dimensions.


def find(root: Path) -> dict[str | None, Path]:
    # torchvision keeps them in MNIST/raw.
    paths = sorted(path for below in ("", "raw/", "*MNIST/raw/") for path in root.glob(f"{below}*idx3*"))
    matches = ((_IMAGE_FILE.fullmatch(path.name), path) for path in paths if path.is_file())
    return {match[1].replace("t10k", "test"): path for match, path in matches if match}


def load(path: Path, options: Options) -> Split:
    label_name = re.sub(r"-images(.)idx3", r"-labels\1idx1", path.name).removesuffix(".gz")
    label_path = min(path.parent.glob(f"{label_name}*"), default=path.with_name(label_name))
    images, labels = _read_idx(path, ndim=3), _read_idx(label_path, ndim=1)
    if len(images) != len(labels):
        raise DubitoError(
            f"{path} has {len(images)} images but {label_path} has {len(labels)} labels. Download both again."
        )
    records = [Record(f"{path}#{i}", label, pixels=images[i]) for i, label in enumerate(labels.tolist())]
    return Split(LAYOUT.name, LAYOUT.task, records)


def _read_idx(path: Path, ndim: int) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        magic, *shape = struct.unpack_from(f">{1 + ndim}I", content)
        if magic != _UNSIGNED_BYTES + ndim:
            raise ValueError(f"magic number {magic:#x}")
        return np.frombuffer(content, np.uint8, offset=4 * (1 + ndim)).reshape(shape)
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise DubitoError(f"Cannot read {path} as idx ({first_line(error)}). Download it again.") from error


LAYOUT: Layout[Path] = Layout("mnist", "classification", "train-images-idx3-ubyte", find, load)
