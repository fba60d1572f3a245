"""The teacher of ``street``: a segmenter on a frozen DINOv2-base. Its maps are computed once and kept on disk.

python -m recipes.street_teacher DATA runs/teacher

``DATA`` holds ``camvid``, and ``coco``, ``voc``, ``nyuv2`` and ``pacs``, whose images show things that are foreign to a
street. Their labels are not read.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import AutoModel

from dubito.core.labels import IGNORE
from dubito.data.images import read_image
from dubito.data.layouts import open_split
from dubito.data.loader import spaced_indices
from dubito.data.preprocess import Preprocess

ENCODER, REVISION, PATCH = "facebook/dinov2-base", "f9e44c814b77203eaa57a6bdbbd535f21ede1415", 14
CLASSES, COMPONENTS = 11, 128
STREET_PATCHES = 1500
# Each folder with the number of images to take from it, and the patches of each image.
FOREIGN = {"coco": (50, 800), "voc": (40, 800), "nyuv2/train/images": (200, 390), "pacs/photo": (420, 196)}


def encoded(encoder: nn.Module, image: np.ndarray, patches: int) -> Tensor:
    """The (h, w, D) features of about so many patches."""
    scale = (patches / (image.shape[0] * image.shape[1])) ** 0.5
    rows, columns = (round(length * scale) for length in image.shape[:2])
    with torch.no_grad():
        tokens = encoder(Preprocess((rows * PATCH, columns * PATCH))(image).bfloat16()).last_hidden_state
    return tokens[0, 1:].unflatten(0, (rows, columns))


def fitted_probe(features: Tensor, labels: Tensor, steps: int = 1500) -> nn.Module:
    """A two-layer network from a patch's features to the share of each class in it."""
    known = F.one_hot(labels.where(labels != IGNORE, CLASSES), CLASSES + 1)[..., :CLASSES]
    shares = [F.adaptive_avg_pool2d(each.permute(2, 0, 1).float(), features.shape[1:3]) for each in known]
    shares, features = torch.stack(shares).movedim(1, -1).flatten(0, 2), features.flatten(0, 2)
    probe = nn.Sequential(nn.Dropout(0.2), nn.Linear(features.shape[1], 256), nn.GELU(), nn.Linear(256, CLASSES))
    optimizer = torch.optim.AdamW(probe.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for rows in torch.randint(len(features), (steps, 1024)):
        optimizer.zero_grad()
        F.cross_entropy(probe(features[rows].float()), shares[rows]).backward()
        optimizer.step()
        schedule.step()
    return probe.eval()


def projection(maps: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The mean and the main axes. Whitening them halfway lets rare things count without drowning in noise."""
    rows = torch.cat([each.flatten(0, 1)[torch.randint(each[..., 0].numel(), (64,))] for each in maps]).float()
    variances, axes = (each[..., -COMPONENTS:] for each in torch.linalg.eigh(rows.T.cov()))
    return rows.mean(0), axes / variances**0.25 / variances.sqrt().mean().sqrt()


def main(data: Path, out: Path) -> None:
    torch.manual_seed(0)
    encoder = AutoModel.from_pretrained(ENCODER, revision=REVISION).bfloat16()
    streets = list(open_split(data / "camvid", "train"))
    images = [(each.image, STREET_PATCHES) for each in streets]
    for folder, (count, patches) in FOREIGN.items():
        paths = sorted((data / folder).rglob("*.jpg"))
        images += [(read_image(paths[index]), patches) for index in spaced_indices(len(paths), count)]
    with ThreadPoolExecutor(2) as pool:
        maps = list(pool.map(lambda each: encoded(encoder, *each), images))
    labels = torch.from_numpy(np.stack([each.target for each in streets])).long()
    probe, (mean, axes) = fitted_probe(torch.stack(maps[: len(streets)]), labels), projection(maps)
    out.mkdir(parents=True, exist_ok=True)
    for number, ((image, _), features) in enumerate(zip(images, maps, strict=True)):
        with torch.no_grad():
            taught = torch.cat([probe(features.float()).softmax(-1), (features - mean) @ axes], -1)
        tensors = {"image": torch.from_numpy(image.copy()), "taught": taught.half()}
        tensors |= {"labels": labels[number].char()} if number < len(streets) else {}
        save_file(tensors, out / f"{number:04}.safetensors")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
