from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dubito
from dubito.models.light_fpn import LightFPN

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.fixture
def data(photo, tmp_path):
    for split, count in (("train", 4), ("val", 2)):
        (tmp_path / "data" / split / "masks").mkdir(parents=True)
        for number in range(count):
            image = photo(f"data/{split}/images/{number}.png", seed=number + 9 * count, size=(32, 32))
            mask = (np.array(Image.open(image))[..., 0] > 128).astype("uint8")
            Image.fromarray(mask).save(tmp_path / "data" / split / "masks" / image.name)
    for name in "ab":
        dubito.wrap(LightFPN("test_resnet", 2, width=8).eval(), size=(32, 32)).save(tmp_path / name)


def test_auto_prints_its_table_and_saves_its_choice(run, data):
    printed = run("fit --model a --data data --method auto --option methods=laplace,dropout --out fitted")
    (chosen,) = (line.split()[0] for line in printed.splitlines() if line.endswith("chosen"))
    assert "Calibrated" in printed and dubito.load("fitted").posterior.name == chosen


def test_several_models_are_an_ensemble_which_can_teach_from_bare_images(run, data):
    assert "ensemble, 2 draws" in run("fit --model a --model b --data data --out both")
    run("fit --model a --method distill --teacher both --option steps=5 --images data/train/images --out student")
    run("predict data/val/images --model student --out results")
    assert np.load("results/0.npz")["epistemic"].max() > 0
    run("fit --model student --data data --out calibrated")
    taught, kept = (dubito.load(name).posterior.learned.tensors[0] for name in ("student", "calibrated"))
    assert kept.equal(taught)


def test_swag_is_fitted_with_its_options_and_saved(run, data):
    run("fit --model a --data data --method swag --option steps=10 --option rank=3 --out fitted")
    assert len(dubito.load("fitted").posterior.learned.deviations[0]) == 3
    run("predict data/val/images --model fitted --out results")
    assert np.load("results/0.npz")["epistemic"].max() > 0


def test_an_option_may_be_a_list_of_numbers(run, data):
    run("fit --model a --method tta --option scales=0.5,1.5 --data data --out fitted")
    assert dubito.load("fitted").posterior.scales == (0.5, 1.5)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("torchscript")
def test_a_torchscript_model_is_fitted_without_novelty(run, data):
    Path("traced.py").write_text(
        "import torch, dubito\ndef build(): return torch.jit.trace(dubito.load('a').model, torch.zeros(1, 3, 32, 32))\n"
    )
    model = "--model traced.py:build --task segmentation"
    run(f"fit {model} --method tta --data data --out fitted")
    run(f"predict data/val/images {model} --weights fitted --out results")
    assert {"risk", "novelty"} & set(np.load("results/0.npz")) == {"risk"}


def test_mistakes_are_named(run, data):
    assert "dubito fit" in run("predict data/val/images --model a --method laplace --out results", status=1)
    assert "learns from labels" in run("fit --model a --method bbb --images data/val/images --out x", status=1)
    assert "NAME=VALUE" in run("fit --model a --data data --option members --out x", status=1)
    assert "no option of" in run("fit --model a --data data --option members=3 --out x", status=1)
