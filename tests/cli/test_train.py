import json

import numpy as np
import pytest
from cli.test_contract import LogDepth, write_example
from PIL import Image
from training.shapes import square

import dubito
from dubito.data.video import VideoWriter
from dubito.tasks import TASKS

pytestmark = pytest.mark.usefixtures("quick_fits")
SMALL = "--encoder test_resnet --no-pretrained --batch-size 4 --width 16"


@pytest.fixture
def data(tmp_path):
    """Squares at 2 m before a wall at 5 m."""
    for split, seeds in (("train", range(8)), ("val", range(20, 23))):
        for seed in seeds:
            image, mask = square(seed, 64)
            files = {
                "images": image,
                "masks": mask,
                "instances": mask * 9,
                "depth": 5000 - 3000 * mask.astype("uint16"),
            }
            for folder, pixels in files.items():
                (tmp_path / "data" / split / folder).mkdir(parents=True, exist_ok=True)
                Image.fromarray(pixels).save(tmp_path / "data" / split / folder / f"{seed}.png")


@pytest.mark.parametrize("options", [SMALL, "--architecture unet --width 4 --batch-size 4 --aleatoric --balance"])
def test_segmentation(run, data, options):
    command = f"train --data data --out run --epochs 20 --learning-rate 0.02 {options}"
    assert "val miou" in run(command)
    image, mask = square(99, 64)
    out = dubito.load("run").predict(image)
    assert (out.labels[0].numpy() == mask).mean() > 0.9 and out.risk is not None
    assert "--overwrite" in run(command, status=1)


def test_depth_through_every_command(run, data, tmp_path):
    assert "unit" in run(f"train --data data --task depth --out run {SMALL}", status=1)
    run(f"train --data data --depth-scale 1000 --out run --epochs 25 --learning-rate 0.02 --no-augment {SMALL}")
    run("evaluate --model run --data data --split val --depth-scale 1000 --json scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["rmse"] < 0.6
    image, mask = square(99, 64)
    with VideoWriter(tmp_path / "clip.mp4", 15) as writer:
        for number in range(4):
            writer.write(image, number / 15)
    run("predict data/val/images clip.mp4 --model run --out results")
    maps = np.load("results/20.npz")
    assert maps["aleatoric"].min() > 0 and maps["epistemic"].mean() > 0 and (tmp_path / "results/clip.mp4").is_file()
    *_, last = dubito.load("run").stream(tmp_path / "clip.mp4")
    assert np.abs(last.mean[0, 0].numpy() - (5 - 3.0 * mask)).mean() < 0.5


def test_multitask(run, data):
    printed = run(
        f"train --data data --task multitask --depth-scale 1000 --out run --epochs 30 --learning-rate 0.02 {SMALL}"
    )
    assert all(name in printed for name in ("logits_miou", "offsets_rmse", "inverse_depth_rmse"))
    image, mask = square(99, 64)
    assert (dubito.load("run").predict(image).labels[0].numpy() == mask).mean() > 0.9
    nearness = dubito.load("run", task="regression", output_key="inverse_depth").predict(image).mean[0, 0].numpy()
    assert nearness[mask == 1].mean() - nearness[mask == 0].mean() > 0.15


def test_classification_keeps_a_tenth_back(run, tmp_path):
    for seed in range(24):
        (folder := tmp_path / "data" / ("cold", "warm")[seed % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.full((16, 16, 3), (200, 90, seed) if seed % 2 else (seed, 90, 200), "uint8")
        Image.fromarray(pixels + np.eye(16, dtype="uint8")[..., None]).save(folder / f"{seed}.png")
    assert "a tenth is kept back" in run("train --data data --out run --epochs 10")
    p = dubito.load("run")
    assert p.class_names[p.predict(tmp_path / "data/warm/1.png").labels] == "warm" and p.calibration.risk
    # The tenth that a second run keeps back was trained on by a first run without one.
    run("train --data data --out all --epochs 1 --val-split none")
    for source, has_risk in (("run", True), ("all", False)):
        run(f"train --data data --out next --epochs 1 --start-from {source} --overwrite")
        assert bool(dubito.load("next").calibration.risk) == has_risk


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--task tracking", "no task 'tracking'"),
        ("--architecture small_cnn", "does not suit segmentation"),
        ("--architecture unet --dropout centre", "has no dropout"),
        ("--architecture segnet_basic --dropout middle", "dropout is 'middle'"),
        (f"{SMALL} --freeze trunk", "'trunk' names no module"),
        (f"{SMALL} --preset fast", "no preset 'fast'"),
        ("--rendered 3", "11 classes"),
        ("--data missing --learning-rate 0", "learning_rate is 0"),
        ("--data missing --start-from ./run --overwrite", "that it starts from"),
        ("--data missing --out data/val/masks/20.png/run", "is a file"),
    ],
)
def test_mistakes_are_named(run, data, options, message):
    assert message in run(f"train --data data --out run {options}", status=1)


def test_a_task_that_only_subclasses_another_is_trained_and_fitted(run, monkeypatch):
    monkeypatch.setitem(TASKS, LogDepth.name, LogDepth)
    for seed in range(6):
        write_example("regression", seed)
    labelled = "--data data --depth-scale 1000"
    printed = run(f"train {labelled} --task log_depth --out run {SMALL} --no-aleatoric")
    assert "log_depth; dropout" in printed
    assert "log_depth; laplace" in run(f"fit {labelled} --model run --method laplace --out fitted")
