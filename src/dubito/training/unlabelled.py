"""Images without labels, and the VAE that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from dubito.core.errors import DubitoError
from dubito.data.files import find_inputs
from dubito.data.images import PixelRange, read_image, to_float
from dubito.data.layouts import Example, mnist, open_split
from dubito.data.layouts.split import Record
from dubito.data.loader import spaced_indices
from dubito.training.plans import Plan, scaled_down

_LONGEST_SIDE, _LOOKED_AT = 64, 32


@dataclass(frozen=True)
class Unlabelled:
    records: Sequence[Record]
    pixel_range: PixelRange = None

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        image = read_image(record.source if record.pixels is None else record.pixels, self.pixel_range)
        return Example(image, 0, record.source)


def open_unlabelled(data: Path, split: str | None, pixel_range: PixelRange, plots: Path) -> Unlabelled:
    """Every image under the folder or its subfolder ``split``, but a run's ``plots``; or a split of MNIST's files."""
    if mnist.find(data):
        return Unlabelled(open_split(data, split, default="train").records)
    paths = [each.path for each in find_inputs([data / (split or "")], exclude=plots) if not each.is_video]
    if len(paths) < 2:
        raise DubitoError(f"{data / (split or '')} holds fewer than two images; give a folder of images.")
    return Unlabelled([Record(str(path), 0) for path in paths], pixel_range)


def vae_plan(images: Unlabelled, size: tuple[int, int] | None) -> Plan:
    """Grey images get one channel, and nearly black and white ones a Bernoulli."""
    seen = [to_float(images[index].image) for index in spaced_indices(len(images), _LOOKED_AT)]
    height, width = seen[0].shape[:2]
    size = size or scaled_down(height, width, _LONGEST_SIDE / max(height, width))
    channels = 1 if all((each == each[..., :1]).all() for each in seen) else 3
    is_binary = channels == 1 and np.mean([(np.abs(each - 0.5) > 0.45).mean() for each in seen]) > 0.85
    model = {"shape": (channels, *size), "likelihood": "bernoulli" if is_binary else "gaussian"}
    return Plan(images, size, settings=model)
