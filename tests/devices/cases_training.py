"""Training, and the commands. Dropout in training draws on the device, so the weights are not the CPU's."""

import json
from pathlib import Path

import numpy as np
import pytest
from devices.samples import IMAGES, PHOTO, always, batches, net
from objects.scenes import discs
from PIL import Image

import dubito
from dubito.cli import app
from dubito.data.video import VideoWriter

SMALL = "--no-pretrained --encoder test_resnet --width 8"
PREDICT = "predict maps/val/images clip.mp4 --model M --samples 3"
RANK = "rank maps/val/images clip.mp4 --model M --top 3 --samples 3"
FIT = "fit --model M --data maps --method laplace --out F"
SHIFT = "shift --model M --data maps --split val --kind noise --samples 3"
# For each kind of model: the options of train, the data to judge it on, and further commands.
MODELS = {
    "segmentation": (f"maps --task segmentation --balance {SMALL}", "maps", PREDICT, RANK, FIT, SHIFT),
    "segnet": ("maps --task segmentation --architecture segnet_basic --width 4 --aleatoric --no-pretrained", None),
    "depth": (f"maps --task depth --depth-scale 1000 {SMALL}", "maps --depth-scale 1000", PREDICT, RANK),
    "classes": ("classes --architecture small_cnn", "classes", PREDICT, RANK),
    "multitask": (f"maps --task multitask --depth-scale 1000 {SMALL}", None),
    "detection": (f"boxes {SMALL}", "boxes", PREDICT, RANK),
    "instances": (f"maps --task instances {SMALL}", None, PREDICT, RANK),
    "vae": ("maps/train/images --task vae --width 16", None, PREDICT),
}


def write_data():
    def place(name):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        return Path(name)

    for number in range(20):
        split, (image, ids) = "train" if number < 10 else "val", discs(number)
        maps = {"images": image, "masks": (ids > 0).astype(np.uint8), "instances": ids, "depth": ids * 100 + 1000}
        folders = {f"maps/{split}/{kind}": values for kind, values in maps.items()}
        for folder, values in (
            folders | {f"classes/{split}/{number % 2}": image, f"boxes/images/{split}": image}
        ).items():
            Image.fromarray(values).save(place(f"{folder}/{number}.png"))
        place(f"boxes/labels/{split}/{number}.txt").write_text(f"0 0.5 0.5 0.{number + 10} 0.3\n")
    with VideoWriter("clip.mp4", 30) as writer:
        for number in range(4):
            writer.write(np.roll(PHOTO, number, 1), number / 30)


def run(command, device):
    assert not app([*command.split(), "--device", device], standalone_mode=False), command


def test_training_on_tensors_that_are_on_the_device(repeats):
    def case(device):
        data = [pair for batch in batches("classification", 0, device) for pair in zip(*batch, strict=True)]
        model = net("classification").to(device)
        return dubito.train(model, data, "classification", epochs=1, calibrate=False)(IMAGES).total

    repeats(case)


@pytest.mark.parametrize("kind", always(MODELS))
def test_the_commands(device, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_data()
    trained_on, judged_on, *others = MODELS[kind]
    for command in (f"train --out M --epochs 1 --precision float32 --data {trained_on}", *others):
        run(command, device)
    if judged_on:
        scores = []
        for number, place in enumerate((device, "cpu")):
            run(f"evaluate --model M --split val --json {number}.json --samples 3 --data {judged_on}", place)
            scores.append(json.loads(Path(f"{number}.json").read_text())["pdq" if kind == "detection" else "nll"])
        assert scores[0] == pytest.approx(scores[1], abs=0.01)
