"""Gaussian YOLO against the same head without sigma, on nuclei. Each trains for 600 steps."""

import torch

import dubito
from dubito.data.loader import SplitLoader
from dubito.models import GaussianYOLO
from dubito.tasks import Detection
from dubito.training.plans import DEFAULT_ENCODER
from experiments.common import OBJECT_COLUMNS, Table, as_measured, split_of

if __name__ == "__main__":
    train, table = split_of("nuclei", "train"), Table("Nuclei test, boxes", OBJECT_COLUMNS)
    for name, gaussian in (("Without sigma", False), ("Gaussian", True)):
        settings, _ = Detection().objective().model_for(train, 1, (256, 256), aleatoric=gaussian)
        torch.manual_seed(0)
        model = GaussianYOLO(DEFAULT_ENCODER, pretrained=True, **settings)
        p = dubito.train(model, train, "detection", steps=600, crop=(128, 128), calibrate=False, samples=10)
        test = list(SplitLoader(split_of("nuclei", "test"), p.prepare))
        table.add(name, dubito.evaluate(as_measured(p.plain()), test))
    table.add("Gaussian, 10 draws", dubito.evaluate(as_measured(p), test))
