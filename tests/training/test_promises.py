"""Coverage and risk come only from images that the model has not seen."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils.data import Subset
from training.shapes import net, squares

import dubito
from dubito.training.self_labelling import entropy_threshold

pytestmark = pytest.mark.usefixtures("quick_fits")


def trained(data, val, **options):
    return dubito.train(net(), data, "segmentation", val=val, epochs=1, samples=2, **options)


def promises(predictor):
    return predictor.calibration.coverage is not None, predictor.calibration.risk is not None


def frames(examples, clips, start=None):
    times = [None if start is None else start + n / 30 for n in range(len(examples))]
    return [replace(each, clip=clip, time=time) for each, clip, time in zip(examples, clips, times, strict=True)]


class Noisy:
    """As a data set with its own augmentation."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        image = torch.rand(3, 8, 8) + np.random.default_rng().random()
        return image, torch.eye(8).long()


TRAIN, VAL, NOISY = squares(10), squares(10, 50), Noisy()


@pytest.mark.parametrize(
    ("data", "val", "expected"),
    [
        (TRAIN, VAL, (True, True)),
        (TRAIN, TRAIN, (False, False)),
        (TRAIN, TRAIN[:5] + VAL, (False, False)),
        (Subset(NOISY, range(10)), Subset(NOISY, range(2, 12)), (False, False)),
        (TRAIN, frames(VAL, [0] * 10), (False, True)),
        (frames(TRAIN, range(10)), frames(VAL, range(10)), (False, False)),
        (frames(TRAIN, range(10), 0), frames(VAL, range(10), 0.5), (False, False)),
        (frames(TRAIN, range(10), 0), frames(VAL, range(10), 60), (False, True)),
    ],
)
def test_only_held_out_images_give_coverage_and_risk(data, val, expected):
    assert promises(trained(data, val)) == expected


def test_an_earlier_run_counts():
    first = trained(VAL, None, calibrate=False)
    assert promises(trained(TRAIN, VAL, trained_on=first.trained_on)) == (False, False)
    assert promises(trained(TRAIN, VAL, held_out=False)) == (False, False)
    with pytest.raises(dubito.DubitoError, match="training images"):
        entropy_threshold(first, [first.prepare(each.image) for each in VAL])
