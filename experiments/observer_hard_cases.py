"""Where an observer has little to go by: DETR with 50 labelled images, and thin vessels from another clinic.

Give ``coco`` or ``retina`` after ``DATA``.
"""

import sys
import time
from pathlib import Path

import torch

import dubito
from dubito.data.loader import SplitLoader, checked_for
from dubito.models import LightFPN
from dubito.training.plans import DEFAULT_ENCODER
from experiments.common import Table, compare_forms, split_of


def coco() -> None:
    """A third of the images fit it, a third calibrate it, and a third judge it."""
    predictor = dubito.load("hf:facebook/detr-resnet-50", samples=10, size=(480, 640))
    split = checked_for(split_of("coco", None), len(predictor.class_names), predictor.class_names)
    train, val, test = (SplitLoader(split.subset(range(part, len(split), 3)), predictor.prepare) for part in range(3))
    without = predictor.variant().fit(train).calibrate(val)
    predictor.fit(train, observer=True).calibrate(val)
    table = Table("DETR", ["auroc_confidence", "auroc_risk", "unfamiliar", "noise flagged", "passes"])
    forms = {"Plain": predictor.plain(), "No observer": without, "One pass": predictor.with_observer(False)}
    noise, seconds = predictor.preprocess.normalise(torch.rand(3, 3, 480, 640)), []
    for name, form in (forms | {"Observer": predictor}).items():
        start, result = time.process_time(), dubito.evaluate(form, test)
        seconds.append(time.process_time() - start)
        result |= {"noise flagged": form(noise).unfamiliar.float().mean().item()} if form.gives_novelty else {}
        table.add(name, result | {"passes": seconds[-1] / seconds[0]})
    print(*predictor.notes, sep="\n")


def retina() -> None:
    """DRIVE's test images calibrate it, and STARE judges it."""
    train = split_of("retina/drive", "train")
    if not (folder := Path("runs/drive")).joinpath("dubito.json").exists():
        torch.manual_seed(0)
        model = LightFPN(DEFAULT_ENCODER, 2, pretrained=True, detail=32)
        options = {"steps": 200, "batch_size": 4, "crop": (192, 192), "size": (512, 512)}
        dubito.train(model, train, "segmentation", calibrate=False, out=folder, **options)
    predictor = dubito.load(folder)
    train, val, test = (
        SplitLoader(each, predictor.prepare)
        for each in (train, split_of("retina/drive", "test"), split_of("retina/stare", None))
    )
    compare_forms("STARE", predictor.fit(train, observer=True).calibrate(val), test)


if __name__ == "__main__":
    {"coco": coco, "retina": retina}[sys.argv[2]]()
