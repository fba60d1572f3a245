"""Images without labels, and the VAE that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from dubito.core.errors import DubitoError
from dubito.data.files import find_inputs
from dubito.data.images import read_image, to_float
from dubito.data.layouts import Example, mnist, open_split
from dubito.data.layouts.split import Record
from dubito.models.vae import VAE
from dubito.predictor.predictor import Predictor
from dubito.report.latents import write_vae_pictures
from dubito.training.plans import Plan
from dubito.training.progress import PLOTS

_LONGEST_SIDE, _LOOKED_AT, _PLOTTED = 64, 32, 500


@dataclass(frozen=True)
class Unlabelled:
    records: Sequence[Record]

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: int) -> Example:
        record = self.records[index]
        return Example(read_image(record.source if record.pixels is None else record.pixels), 0, record.source)

    def spaced(self, most: int) -> list[np.ndarray]:
        return [self[index].image for index in range(0, len(self), max(1, len(self) // most))]


def open_unlabelled(data: Path, split: str | None) -> Unlabelled:
    """Every image under the folder, or under its subfolder ``split``; or a split of MNIST's files."""
    if mnist.find(data):
        return Unlabelled(open_split(data, split, default="train").records)
    paths = [each.path for each in find_inputs([data / (split or "")]) if not each.is_video]
    if len(paths) < 2:
        raise DubitoError(f"{data / (split or '')} holds fewer than two images; give a folder of images.")
    return Unlabelled([Record(str(path), 0) for path in paths])


def vae_plan(images: Unlabelled, size: tuple[int, int] | None) -> Plan:
    """Grey images get one channel, and nearly black and white ones a Bernoulli."""
    seen = [to_float(each) for each in images.spaced(_LOOKED_AT)]
    scale = min(1.0, _LONGEST_SIDE / max(seen[0].shape[:2]))
    size = size or (max(1, round(seen[0].shape[0] * scale)), max(1, round(seen[0].shape[1] * scale)))
    channels = 1 if all((each == each[..., :1]).all() for each in seen) else 3
    is_binary = channels == 1 and np.mean([(np.abs(each - 0.5) > 0.45).mean() for each in seen]) > 0.85
    model = {"shape": (channels, *size), "likelihood": "bernoulli" if is_binary else "gaussian"}
    return Plan("vae", images, size, settings=model)


def write_pictures(predictor: Predictor, images: Unlabelled, out: Path) -> None:
    assert isinstance(predictor.model, VAE)
    batch = torch.cat([predictor.prepare(each) for each in images.spaced(_PLOTTED)]).to(predictor.device)
    write_vae_pictures(predictor.model, batch, out / PLOTS)
