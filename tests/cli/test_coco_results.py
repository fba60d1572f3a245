"""``detections.json`` scores in pycocotools what ``evaluate`` says."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dubito.evaluation.comparison import Comparison

NET = """import torch

class Cells(torch.nn.Conv2d):
    def __init__(self):
        super().__init__(3, 3, 1, bias=False)
        self.weight.data = torch.eye(3).view(3, 3, 1, 1)

    def forward(self, images):
        probs = super().forward(torch.nn.functional.avg_pool2d(images, 16)).flatten(2).mT.softmax(2)
        boxes = torch.tensor([[x, y, x + 16.0, y + 16] for y in (0, 16) for x in (0, 16)])
        return {"boxes": boxes.expand(len(images), 4, 4), "probs": probs}
"""
MODEL = "--model net.py:Cells --task detection --method none"
NAMED = f"{MODEL} --class-names red,green,blue"
VAL = "coco/annotations/instances_val.json"


@pytest.fixture(autouse=True)
def detector(run, monkeypatch):
    Path("net.py").write_text(NET)
    monkeypatch.setattr(Comparison, "figures", lambda self: [])


def write_split(categories, split="val", image_ids=(70, 3, 12, 0)):
    """Each cell of an image is an object of its strongest colour, but some labels are wrong."""
    rng, ids = np.random.default_rng(0), {name: id for id, name in categories}
    content = {"images": [], "annotations": [], "categories": [{"id": id, "name": name} for id, name in categories]}
    for folder in (split, "annotations"):
        Path("coco", folder).mkdir(parents=True, exist_ok=True)
    for number, image_id in enumerate(image_ids):
        cells = rng.integers(256, size=(2, 2, 3), dtype=np.uint8)
        Image.fromarray(cells.repeat(16, 0).repeat(16, 1)).save(f"coco/{split}/{number}.png")
        content["images"].append({"id": image_id, "file_name": f"{number}.png", "height": 32, "width": 32})
        for (y, x), label in np.ndenumerate(cells.argmax(2)):
            if (name := ("red", "green", "blue")[label if rng.random() < 0.8 else 0]) in ids:
                box = {"bbox": [16 * x + int(rng.integers(3)), 16 * y, 14, 16], "area": 224, "iscrowd": 0}
                own = {"id": len(content["annotations"]) + 1, "image_id": image_id, "category_id": ids[name]}
                content["annotations"].append(own | box)
    Path(f"coco/annotations/instances_{split}.json").write_text(json.dumps(content))


def coco_map():
    truth = COCO(VAL)
    scoring = COCOeval(truth, truth.loadRes("out/detections.json"), "bbox")
    scoring.evaluate(), scoring.accumulate(), scoring.summarize()
    return scoring.stats[0]


def read(path):
    return json.loads(Path(path).read_text())


@pytest.mark.parametrize(
    ("categories", "model", "image_ids"),
    [
        ([(9, "red"), (2, "blue"), (40, "green")], NAMED, (70, 3, 12, 0)),
        ([(1, "red"), (2, "green"), (3, "blue")], MODEL, (1, 2, 3, 4)),
        ([(0, "red"), (1, "red"), (2, "blue")], NAMED, ("007", "3", "a", "b")),
    ],
)
def test_pycocotools_agrees_with_evaluate(run, categories, model, image_ids):
    write_split(categories, image_ids=image_ids), write_split(categories, "train", (3, 4))
    shutil.copy("coco/val/0.png", "coco/val/unlisted.png")
    run(f"evaluate {model} --data coco --split val --json metrics.json")
    assert f"has the ids of {Path(VAL).absolute()}" in run(f"predict coco/val {model} --out out")
    assert 0.2 < read("metrics.json")["map"] == pytest.approx(coco_map(), abs=1e-9)
    assert {each["file_name"] for each in read("out/detections.unlisted.json")} == {"unlisted.png"}


def test_a_named_file_holds_for_copies_elsewhere_and_for_reruns(run):
    write_split([(9, "red"), (2, "blue"), (40, "green")])
    run(f"predict coco/val {NAMED} --out found")
    shutil.move("coco/val", "copies")
    for option in (f"--annotations {VAL}", ""):
        run(f"predict copies {NAMED} --out out {option}")
        assert read("out/detections.json") == read("found/detections.json")


def test_two_annotation_files_are_a_choice_to_make(run):
    write_split(categories := [(9, "red"), (2, "blue"), (40, "green")]), write_split(categories, "train", (3, 4))
    assert "give --annotations" in run(f"predict coco {NAMED} --out out", status=1) and not Path("out").exists()
    run(f"predict coco {NAMED} --out out --annotations {VAL}")
    assert coco_map() > 0.2


def test_without_annotations_the_ids_are_listed_beside_the_detections(run):
    write_split([(9, "red")])
    run(f"predict coco/val {NAMED} --out out --annotations none --min-score 0.6")
    index = COCO("out/detections.ids.json")
    found = index.loadRes("out/detections.json").anns.values()
    assert 0 < len(found) < 16 and min(each["score"] for each in found) >= 0.6
    for each in found:
        assert index.imgs[each["image_id"]]["file_name"] == each["file_name"]
        assert index.cats[each["category_id"]]["name"] == each["name"]
