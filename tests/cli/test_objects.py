import csv
import json

import numpy as np
import pytest
import torch
from objects.scenes import discs
from PIL import Image

import dubito
from dubito.core.objects import Objects
from dubito.data.layouts import open_split
from dubito.data.loader import checked_for
from dubito.data.video import VideoWriter
from dubito.metrics.coco import coco_box, run_lengths

SMALL = "--encoder test_resnet --no-pretrained --batch-size 4 --width 16 --learning-rate 0.02"


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    return Image.fromarray(content).save(path) if isinstance(content, np.ndarray) else path.write_text(content)


@pytest.fixture
def data(tmp_path):
    """The same discs in each layout. COCO's category has id 17, after one that is unused."""
    for split, seeds in (("train", range(12)), ("val", range(50, 53))):
        coco = {"images": [], "annotations": [], "categories": [{"id": 17, "name": "disc"}, {"id": 3, "name": "=x"}]}
        for seed in seeds:
            image, ids = discs(seed)
            objects = Objects.from_ids(torch.from_numpy(ids.astype(int)))
            for folder in (f"coco/{split}", f"yolo/images/{split}", f"ids/{split}/images"):
                write(tmp_path / folder / f"{seed}.png", image)
            write(tmp_path / f"ids/{split}/instances/{seed}.png", ids)
            rows = [
                f"1 {(x + w / 2) / 64} {(y + h / 2) / 64} {w / 64} {h / 64}"
                for x, y, w, h in map(coco_box, objects.boxes)
            ]
            write(tmp_path / f"yolo/labels/{split}/{seed}.txt", "\r\n".join(rows))
            coco["images"].append({"id": seed, "file_name": f"{seed}.png", "height": 64, "width": 64})
            for box, mask in zip(objects.boxes, objects.masks, strict=True):
                entry = {
                    "id": len(coco["annotations"]),
                    "image_id": seed,
                    "category_id": (17, 17.0, "17")[seed % 3],
                    "bbox": coco_box(box),
                }
                coco["annotations"].append(entry | {"segmentation": run_lengths(mask)})
        write(tmp_path / f"coco/annotations/instances_{split}.json", json.dumps(coco))
    write(tmp_path / "yolo/data.yaml", "names:\n  0: no\n  1: disc\n")
    return tmp_path


def test_the_layouts_agree(data):
    coco, yolo, ids = (open_split(data / name, "val", task="detection") for name in ("coco", "yolo", "ids"))
    expected = Objects.from_ids(torch.from_numpy(ids[0].target))
    assert (coco.class_names, coco.category_ids, yolo.class_names) == (("=x", "disc"), (3, 17), ("no", "disc"))
    assert coco[0].target.masks.equal(expected.masks) and coco[0].target.labels.equal(yolo[0].target.labels)
    assert coco[0].target.boxes.equal(expected.boxes) and yolo[0].target.boxes.equal(expected.boxes)
    for classes, names, label in ((20, None, 17), (3, None, 2), (2, ["Disc", "cat"], 0)):
        assert checked_for(coco, classes, names)[0].target.labels.tolist() == [label] * 4
    with pytest.raises(dubito.DubitoError, match=r"50\.png has an object of class 'disc'"):
        checked_for(coco, 20, ["cat"] * 20)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"bbox": [1, 2, -3, 4]}, "has bbox"),
        ({"bbox": None}, "has bbox"),
        ({"category_id": 4}, "has category_id 4"),
        ({"image_id": [50]}, "has image_id"),
        ({"segmentation": [[1, 2, 3, 4, 5, 6, 7]]}, "has a segmentation"),
        ({"segmentation": {"size": [64, 64], "counts": [5, 5]}}, "has a segmentation"),
    ],
)
def test_a_malformed_annotation_is_named_by_file_and_id(data, change, problem):
    file = data / "coco/annotations/instances_val.json"
    content = json.loads(file.read_text())
    content["annotations"][5] |= change
    file.write_text(json.dumps(content))
    with pytest.raises(dubito.DubitoError, match=rf"instances_val\.json: annotation 5 {problem}"):
        open_split(data / "coco", "val").check()


@pytest.mark.parametrize("line", ["1 30 20 10 10", "2 0.5 0.5 0.1 0.1", "disc 0.5 0.5 0.1 0.1", "1 0.5 0.5 0.1"])
def test_a_malformed_yolo_line_is_named(data, line):
    write(data / "yolo/labels/val/51.txt", f"1 0.1 0.1 0.5 0.1 0.5 0.5\n\n{line}")
    with pytest.raises(dubito.DubitoError, match=r"51\.txt, line 3"):
        open_split(data / "yolo", "val").check()


def test_the_real_coco_sample(real_data):
    split = open_split(real_data / "coco", None)
    truths = [example.target for example in split]
    assert split.check() == 80 and split.category_ids[-1] == 90 and any(each.crowd.any() for each in truths)
    assert all(each.masks.shape == (len(each.boxes), *each.size) for each in truths)


def test_a_detector_through_every_command(run, data):
    assert "val boxes_map" in run(f"train --data coco --out run --epochs 45 --no-augment {SMALL}")
    assert "PDQ" in run("evaluate --model run --data yolo --split val --json scores.json")
    assert json.loads((data / "scores.json").read_text())["map_50"] > 0.6
    write(data / "new/blank.png", np.full((64, 64, 3), 30, np.uint8))
    write(data / "new/deep/large.png", np.kron(discs(50)[0], np.ones((2, 3, 1), np.uint8)))
    with VideoWriter(data / "new/clip.mp4", 15) as writer:
        for number in range(2):
            writer.write(discs(51)[0], number / 15)
    run("predict new --model run --out results")
    found = json.loads((data / "results/detections.json").read_text())
    best = next(each for each in found if each["file_name"] == "deep/large.png")
    assert best["category_id"] == 17 and len(best["box_std"]) == 4 and min(best["box_std"]) > 0
    assert discs(50)[1][
        int(best["bbox"][1] + best["bbox"][3] / 2) // 2, int(best["bbox"][0] + best["bbox"][2] / 2) // 3
    ]
    assert {each["frame"] for each in found if each["file_name"] == "clip.mp4"} == {0, 1}
    assert len(list(csv.DictReader((data / "results/summary.csv").read_text().splitlines()))) == 4
    run("predict new --model run --out results")
    assert json.loads((data / "results/detections.json").read_text()) == found
    run("rank new --model run --top 2 --out picks.csv")
    assert len((data / "picks.csv").read_text().splitlines()) == 3
    assert "not objects" in run("shift --model run --data coco --split val", status=1)


def test_instances_are_trained_and_written(run, data):
    run(f"train --data ids --out run --epochs 30 {SMALL}")
    run("evaluate --model run --data ids --split val --json scores.json")
    assert json.loads((data / "scores.json").read_text())["map_50"] > 0.7
    run("predict ids/val/images --model run --out results")
    assert ((np.load("results/50.npz")["instances"] > 0) == (discs(50)[1] > 0)).mean() > 0.95
    found = json.loads((data / "results/detections.json").read_text())
    assert found[0]["image_id"] == 50 and found[0]["segmentation"]["size"] == [64, 64]
    assert (data / "results/proofreading.csv").read_text().startswith("source,frame,kind")
