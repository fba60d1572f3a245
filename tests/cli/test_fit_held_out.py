import shutil
from pathlib import Path

import pytest

import dubito
from dubito.core.files import locked

MODEL = "--model net.py:classifier --task classification --method none --class-names a,b"


@pytest.fixture(autouse=True)
def data(run, photo, quick_fits):
    Path("net.py").write_text("import nets\nclassifier = lambda: nets.classifier(2)")
    for number in range(40):
        photo(f"data/{('train', 'val')[number // 20]}/{'ab'[number % 2]}/{number}.png", seed=number, size=(8, 8))
    shutil.copytree("data/val", "pool")


@pytest.mark.parametrize(
    ("options", "is_promised"),
    [
        ("--data data", True),
        ("--data pool", False),
        ("--data pool --held-out", True),
        ("--data data/val", True),
        ("--data data --val-split train", False),
        ("--data data --split val", False),
        ("--data data --split val --val-split train", False),
        ("--data pool --images data/train", True),
        ("--data pool --images pool/a/20.png --images data/train", False),
        ("--data pool --images data/val", False),
        ("--data data/train --images pool", False),
    ],
)
@pytest.mark.filterwarnings("ignore:.*given to fit")
def test_only_held_out_images_give_coverage_and_risk(run, options, is_promised):
    printed = run(f"fit {MODEL} {options} --out saved")
    calibration = dubito.load("net.py:classifier", weights="saved").calibration
    assert (calibration.coverage is not None) == (calibration.risk is not None) == is_promised
    assert ("no coverage and no risk" in printed) != is_promised


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--data pool --coverage 0.9", "--held-out"),
        ("--data data --coverage 0.99", "99 independent"),
        ("--data data --coverage 90", "between 0 and 1"),
        ("--data data --false-alarm-rate 5", "between 0 and 1"),
        ("--data data --split val --held-out", "leave one of the two out"),
        ("--images pool --coverage 0.9", "give --data"),
        ("--data data --out net.py/saved", "is a file"),
        ("--data data --out busy", "Another run"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(run, monkeypatch, options, message):
    monkeypatch.setattr(dubito.Predictor, "fit", lambda *_, **__: pytest.fail("the work began"))
    with locked(Path("busy")):
        assert message in run(f"fit {MODEL} --out saved {options}", status=1)
    assert not Path("saved").exists()
