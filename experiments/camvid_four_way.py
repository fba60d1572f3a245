"""CamVid with and without logit noise and dropout, on a frozen DINOv2. Each decoder trains for 700 steps."""

import dubito
from dubito.models import LightFPN
from experiments.common import Table
from experiments.frozen_dino import Decoder, batches, examples

if __name__ == "__main__":
    train = examples("camvid", "train", ["labels"], (68, 92), mirror=True)
    test = batches(examples("camvid", "test", ["labels"], (180, 240)))
    table = Table("CamVid test, uncalibrated", ["miou", "accuracy", "nll", "ece", "auroc_total"])
    for names, outputs, channels in (
        (("Base", "Epistemic"), "logits", 11),
        (("Aleatoric", "Both"), "logits_log_var", 22),
    ):
        model = Decoder(LightFPN, channels)
        p = dubito.train(
            model, train, "segmentation", steps=700, outputs=outputs, overlap=0, samples=20, calibrate=False
        )
        for name, predictor in zip(names, (p.plain(), p), strict=True):
            table.add(name, dubito.evaluate(predictor, test))
