import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dubito

MODEL = "--model net.py:model --task segmentation --method none"


@pytest.fixture(autouse=True)
def data(run, small_observers):
    Path("net.py").write_text("from torch import nn\nmodel = lambda: nn.Sequential(nn.Conv2d(3, 2, 1))")
    rng = np.random.default_rng(0)
    for number in range(24):
        image = rng.integers(256, size=(3, 3, 1), dtype=np.uint8).repeat(8, 0).repeat(8, 1).repeat(3, 2)
        folder, mask = ("data/train", "data/val", "odd")[number % 3], image[..., 0] > 127
        if folder == "odd":
            image[8:16, 8:16], mask = (0, 255, 0), np.pad(np.ones((8, 8), bool), 8)
        for kind, pixels in (("images", image), ("masks", mask.astype(np.uint8) * (255 if folder == "odd" else 1))):
            Path(folder, kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(f"{folder}/{kind}/{number}.png")


def test_fit_adds_an_observer_that_the_other_commands_use_or_leave_off(run, encoder_folder):
    assert "observer encoder" in run(
        f"fit {MODEL} --data data --encoder {encoder_folder} --unlabelled data/val/images --out saved"
    )
    saved = "--model net.py:model --weights saved"
    for name, flag in (("on", ""), ("off", "--no-observer")):
        run(f"predict odd/images {saved} {flag} --out {name}")
        expected = dubito.load("net.py:model", weights="saved", observer=not flag).predict("odd/images/2.png")
        assert np.allclose(np.load(f"{name}/2.npz")["novelty"], expected.novelty[0], rtol=0.01)
    assert "average precision" in run(f"evaluate {saved} --data odd --anomalies --json odd.json")
    result = json.loads(Path("odd.json").read_text())
    assert result["ap"] > 0.8 > result["plain"]["ap"] and result["image_ap"] == 1 and result["image_fpr95"] is None
    run(f"evaluate {saved} --data data --split val --json val.json")
    assert "observer" in json.loads(Path("val.json").read_text())["verdict"][-1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"predict odd/images {MODEL} --observer", "has no observer"),
        (f"fit {MODEL} --data data --save-encoder --out saved", "give --observer"),
        (f"evaluate {MODEL} --data odd --anomalies", "no novelty score"),
        (f"evaluate {MODEL} --data odd --anomalies --report a.html", "no report"),
    ],
)
def test_what_cannot_work_is_refused(run, command, message):
    assert message in run(command, status=1)
