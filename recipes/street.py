"""Fit and calibrate a trained road-scene model, and save it as the bundled ``street``. It trains in three stages:

dubito train --data DATA/camvid --val-split none --rendered 33 --out runs/first --epochs 90 --overlap 0
dubito train --data DATA/camvid --val-split none --rendered 33 --out runs/second --epochs 125 --start-from runs/first \\
    --detail 32 --freeze encoder.conv_stem --freeze encoder.bn1 --freeze encoder.blocks.0 --freeze encoder.blocks.1.0
python -m recipes.street_teacher DATA runs/teacher
python -m recipes.street_student runs/teacher runs/second runs/street 12000
python -m recipes.street DATA/camvid runs/teacher runs/street src/dubito/models/street
"""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import dubito
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader
from dubito.data.render import render_drive
from dubito.training.plans import FIRST_TRAINING_DRIVE
from recipes.street_student import RECIPE, Views

REAL_FRAMES_A_RENDERED_ONE, UNLABELLED_VIEWS = 5, 500


def training_frames(camvid: Path, predictor: dubito.Predictor) -> Iterator[object]:
    """Rendered frames are familiar too. They are mixed in, or one stretch of the stream would be all unfamiliar."""
    for number, batch in enumerate(SplitLoader(open_split(camvid, "train"), predictor.prepare)):
        yield batch
        if number % REAL_FRAMES_A_RENDERED_ONE == 0:
            frame = next(render_drive(FIRST_TRAINING_DRIVE + number, frames=1))
            yield predictor.prepare(frame.image), torch.from_numpy(frame.labels)[None]


def unlabelled_views(teacher: Path, predictor: dubito.Predictor) -> Iterator[torch.Tensor]:
    """Foreign images, and streets at other scales with foreign things in them."""
    views, rng = Views(teacher, foreign_share=0.35, pasted_share=0.7), np.random.default_rng(0)
    for _ in range(UNLABELLED_VIEWS):
        yield predictor.prepare(views.sample(replace(RECIPE, crop=None, zoom=(1.0, 1.6)), rng)[0])


def main(camvid: Path, teacher: Path, trained: Path, out: Path) -> None:
    predictor = dubito.load(trained, samples=16).unfitted()
    predictor.fit(training_frames(camvid, predictor), observer=True, unlabelled=unlabelled_views(teacher, predictor))
    predictor.calibrate(SplitLoader(open_split(camvid, "val"), predictor.prepare))
    predictor.with_observer(False).save(out, half=True)
    print(predictor.describe())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
