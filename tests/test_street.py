from pathlib import Path

import pytest
import torch

import dubito
from dubito.core.records import flattened
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader, evenly_spaced
from dubito.data.render import UNKNOWN, render_drive


@pytest.fixture(scope="module")
def street():
    return dubito.load("street")


def test_it_fits_in_the_package(street):
    whole = sum(path.stat().st_size for path in (Path(dubito.__file__).parent / "models/street").iterdir())
    of_observer = sum(each.nbytes for each in flattened({"teacher": street.observer.teacher})[1].values())
    assert whole - of_observer < 10e6 and of_observer < 5e6 and not street.observer.is_on


def test_it_knows_the_street_and_not_the_animal(street):
    *_, frame = render_drive(frames=4, fps=1, unknown_object=True)
    out, truth = street.predict(frame.image), torch.from_numpy(frame.labels)[None]
    assert (out.labels == truth)[truth != UNKNOWN].float().mean() > 0.9
    assert out.novelty[truth == UNKNOWN].median() > 1.5 > 1 > out.novelty[truth != UNKNOWN].median()


def test_a_still_stream_agrees_with_predict(street):
    image = next(render_drive(frames=1, unknown_object=True)).image
    first, _, later = street.stream([image] * 3)
    assert (first.labels == later.labels).float().mean() > 0.99
    assert (first.risk - later.risk).abs().mean() < 0.01 and (first.novelty - later.novelty).abs().mean() < 0.02


def test_on_real_frames(street, real_data):
    frames = evenly_spaced(open_split(real_data / "camvid", "val"), 8)
    metrics = dubito.evaluate(street, SplitLoader(frames, street.prepare))
    assert metrics["miou"] > 0.65 and metrics["ece"] < 0.015 and metrics["auroc_risk"] > metrics["auroc_total"] + 0.02
    assert street.predict(min((real_data / "nyuv2/train/images").iterdir())).unfamiliar


def test_its_observer_finds_real_unknown_objects(real_data):
    """It downloads the encoder."""
    street = dubito.load("street", observer=True, samples=2)
    loader = SplitLoader(open_split(real_data / "anomalies/smiyc_anomaly", None).subset([1, 2, 7]), street.prepare)
    found = dubito.evaluate(street, loader, anomalies=True)
    assert found["ap"] > 0.7 and found["ap"] > 2 * found["plain"]["ap"] and found["unfamiliar"] == 1
