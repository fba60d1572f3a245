"""Fit and calibrate a trained road-scene model, and save it as the bundled ``street``. It trains in two stages:

dubito train --data CAMVID --val-split none --rendered 33 --out runs/first --epochs 90 --overlap 0
dubito train --data CAMVID --val-split none --rendered 33 --out runs/street --epochs 125 --start-from runs/first \\
    --detail 32 --freeze encoder.conv_stem --freeze encoder.bn1 --freeze encoder.blocks.0 --freeze encoder.blocks.1.0
python -m recipes.street CAMVID runs/street src/dubito/models/street
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import torch

import dubito
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader
from dubito.data.render import render_drive
from dubito.training.plans import FIRST_TRAINING_DRIVE

REAL_FRAMES_A_RENDERED_ONE = 5


def training_frames(camvid: Path, predictor: dubito.Predictor) -> Iterator[object]:
    """Rendered frames are familiar too. They are mixed in, or one stretch of the stream would be all unfamiliar."""
    for number, batch in enumerate(SplitLoader(open_split(camvid, "train"), predictor.prepare)):
        yield batch
        if number % REAL_FRAMES_A_RENDERED_ONE == 0:
            frame = next(render_drive(FIRST_TRAINING_DRIVE + number, frames=1))
            yield predictor.prepare(frame.image), torch.from_numpy(frame.labels)[None]


def main(camvid: Path, trained: Path, out: Path) -> None:
    predictor = dubito.load(trained, samples=16).unfitted()
    predictor.fit(training_frames(camvid, predictor))
    predictor.calibrate(SplitLoader(open_split(camvid, "val"), predictor.prepare))
    predictor.save(out, half=True)
    print(predictor.describe())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
