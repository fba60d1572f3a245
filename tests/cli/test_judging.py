import csv
import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import dubito
from dubito.data.corruptions import CORRUPTIONS
from dubito.data.video import VideoWriter
from dubito.jobs.selection import choose

# The brightest of red, green and blue is the class.
COLOURS = "--model colours.py:segmenter --task segmentation --mean 0,0,0 --std 1,1,1 --samples 4"
SOURCE = """
import torch
from torch import nn

def segmenter():
    layer = nn.Conv2d(3, 3, 1, bias=False)
    layer.weight.data = 6 * torch.eye(3)[:, :, None, None]
    return nn.Sequential(layer)

def classifier():
    return nn.Sequential(segmenter(), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def depth():
    return nn.Conv2d(3, 1, 1)
"""


def rows(path):
    with Path(path).open(newline="") as file:
        return list(csv.DictReader(file))


def scene(seed):
    coarse = np.random.default_rng(seed).integers(256, size=(3, 4, 3), dtype=np.uint8)
    return cv2.resize(coarse, (32, 24), interpolation=cv2.INTER_NEAREST)


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


@pytest.fixture(autouse=True)
def data(run, quick_fits):
    Path("colours.py").write_text(SOURCE)
    for seed in range(24):
        mask = scene(seed).argmax(2).astype(np.uint8)
        mask[:6] = (mask[:6] + 1) % 3  # a quarter of every mask disagrees with the model
        save(f"data/{('train', 'val')[seed % 2]}/images/{seed}.png", scene(seed))
        save(f"data/{('train', 'val')[seed % 2]}/masks/{seed}.png", mask)


def test_evaluate_gives_the_known_accuracy_and_keeps_earlier_files(run):
    printed = run(f"evaluate --data data --split val --json m.json {COLOURS}")
    metrics = json.loads(Path("m.json").read_text())
    assert metrics["plain"]["accuracy"] == 0.75 and metrics["images"] == 12
    assert printed.splitlines()[0] in Path("m.html").read_text()
    assert "kept as m.1.json" in run(f"evaluate --data data --split val --json m.json {COLOURS} --size 48x64")
    assert json.loads(Path("m.1.json").read_text()) == metrics


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("data/val/images/23.png").unlink(), "23.png"),
        (lambda: save("data/val/masks/23.png", np.zeros((5, 5), np.uint8)), "23.png"),
        (lambda: save("data/val/masks/23.png", np.full((24, 32), 7, np.uint8)), "23.png holds id 7"),
        (lambda: [path.unlink() for path in Path("data/val").rglob("*.png")], "val"),
    ],
)
def test_bad_data_is_named_before_any_work(run, damage, message):
    damage()
    printed = run(f"evaluate --data data --split val {COLOURS}", status=1)
    assert message in printed and printed.count("\n") == 1 and not Path("evaluation.html").exists()


def test_class_folders_are_matched_to_the_model_by_name(run):
    for name, colour in {"blue": (0, 0, 255), "red": (255, 0, 0)}.items():
        save(f"classes/{name}/a.png", np.full((8, 8, 3), colour, np.uint8))
    command = "evaluate --data classes --json m.json --model colours.py:classifier --task classification"
    assert "no class called 'blue'" in run(command, status=1)
    run(f"{command} --class-names red,green,blue")
    assert json.loads(Path("m.json").read_text())["accuracy"] == 1


def test_numbered_class_folders_are_not_put_in_an_order_by_guess(run):
    Path("eleven.py").write_text("import nets\nbuild = lambda: nets.classifier(11)")
    for number in range(11):
        save(f"classes/{number}/a.png", scene(number))
    assert "class names" in run("evaluate --data classes --model eleven.py:build --task classification", status=1)


def test_depth_through_fit_evaluate_and_shift(run):
    for seed in range(20):
        save(f"rooms/images/{seed}.png", scene(seed))
        save(f"rooms/depth/{seed}.png", 1000 + scene(seed)[..., 0].astype(np.uint16))
    options = "--data rooms --depth-scale 1000 --model colours.py:depth"
    assert "kept back" in run(f"fit {options} --task regression --held-out --out saved")
    run(f"evaluate {options} --weights saved --json m.json")
    assert json.loads(Path("m.json").read_text())["coverage_90"] > 0.75
    run(f"shift {options} --weights saved --kind rotation --levels 3 --limit 2")
    assert len(rows("dubito-shift/shift.csv")) == 3


def test_fit_saves_risk_novelty_and_sets_for_predict(run):
    assert "conformal coverage 90%" in run(f"fit --data data --out saved {COLOURS}")
    run("predict data/val/images --model colours.py:segmenter --weights saved --out out")
    assert np.mean([float(row["risk"]) for row in rows("out/summary.csv")]) == pytest.approx(0.25, abs=0.08)
    assert np.load("out/1.npz")["novelty"].shape == (24, 32)
    assert "99 independent" in run(f"fit --data data --out other --coverage 0.99 {COLOURS}", status=1)


def test_fit_from_unlabelled_images_alone(run):
    run(f"fit --images data/train/images --out saved {COLOURS}")
    out = dubito.load("colours.py:segmenter", weights="saved").predict(scene(0))
    assert out.risk is None and out.image_novelty.shape == (1,)


def test_shift_compares_models(run):
    Path("other.py").write_text(SOURCE)
    run(f"shift --data data --split val --levels 3 --kind darkness --kind noise {COLOURS} --model other.py:segmenter")
    table = rows("dubito-shift/shift.csv")
    assert len(table) == 12
    dark, noisy = ([row for row in table if row["kind"] == kind][:3] for kind in ("darkness", "noise"))
    assert float(dark[0]["total"]) < float(dark[2]["total"]) == pytest.approx(np.log(3), abs=0.01)
    assert float(noisy[0]["error"]) + 0.1 < float(noisy[2]["error"])
    assert Image.open("dubito-shift/noise.gif").n_frames == 3


@pytest.mark.parametrize("kind", CORRUPTIONS)
def test_corruptions_start_at_nothing_and_keep_masks_aligned(kind):
    corruption, image, rng = CORRUPTIONS[kind], scene(0).astype(np.float32) / 255, np.random.default_rng(0)
    assert np.array_equal(corruption.change(image, 0, rng), image)
    changed, mask = (
        corruption.change(image, corruption.most / 8, rng),
        corruption.move(image.argmax(2), corruption.most / 8),
    )
    assert not np.array_equal(changed, image) and (changed.argmax(2) == mask)[mask >= 0].mean() > 0.8


def near_copies(count):
    """Nearly grey, so the hardest of all."""
    rng, hard = np.random.default_rng(0), 120 + scene(99).mean(2, keepdims=True) / 2 + scene(98) / 20
    return [(hard + rng.normal(0, 2, hard.shape)).clip(0, 255).astype(np.uint8) for _ in range(count)]


def test_rank_takes_few_copies_and_leaves_out_what_is_labelled(run):
    for number, copy in enumerate(near_copies(50)):
        save(f"pool/copy{number}.png", copy)
        save(f"pool/other{number}.png", scene(number))
    run(f"rank pool --top 10 --out top.csv {COLOURS}")
    chosen = [row["source"] for row in rows("top.csv")]
    assert len(chosen) == 10 and "copy" in chosen[0] and sum("copy" in name for name in chosen) <= 2
    run(f"rank pool --top 10 --out next.csv {COLOURS} --labelled {chosen[0]} --labelled {chosen[1]}")
    assert not any("copy" in row["source"] or row["source"] == chosen[1] for row in rows("next.csv"))


def test_rank_writes_the_frames_that_it_lists(run):
    with VideoWriter("drive.mp4", 10) as writer:
        for number in range(6):
            writer.write(scene(number), number / 10)
    run(f"rank drive.mp4 --top 4 --out top.csv --frames chosen {COLOURS}")
    predictor = dubito.load("colours.py:segmenter", task="segmentation", mean=[0] * 3, std=[1] * 3, samples=4)
    for row in rows("top.csv"):
        total = predictor.predict(f"chosen/drive_{int(row['frame']):06d}.png").total.mean().item()
        assert float(row["score"]) == pytest.approx(total, rel=1e-5)
    run(f"rank drive.mp4 --top 4 --out next.csv --labelled chosen {COLOURS}")
    assert sorted(row["frame"] for row in rows("top.csv") + rows("next.csv")) == list("012345")


def test_among_unlike_items_the_most_uncertain_are_chosen():
    scores = torch.tensor([3.0, 9, 1, 7, 5])
    assert choose(scores, [torch.eye(5)], torch.zeros(5, dtype=torch.bool), 3) == [1, 3, 4]


def test_export_at_a_size_keeps_what_was_fitted(run, quick_fits):
    pytest.importorskip("onnxruntime")
    images = torch.rand(12, 3, 16, 16)
    data = [(images, images.argmax(1))]
    Path("colours.py").write_text(SOURCE)
    dubito.load("colours.py:segmenter", task="segmentation", samples=2).calibrate(data).save("fitted")
    assert "risk" in run("export --model colours.py:segmenter --weights fitted --size 16x16")
