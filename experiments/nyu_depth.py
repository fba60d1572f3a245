"""NYUv2 depth on a frozen DINOv2: the four-way table, ensembles against dropout, and less training data.

The first 715 training rooms train, for 1,200 steps, and the last 80 calibrate.
"""

import torch

import dubito
from dubito.models import LightFPN
from experiments.common import Table
from experiments.frozen_dino import Decoder, batches, examples

train = examples("nyuv2", "train", ["depth"], (60, 80), mirror=True)[: 2 * 715]
val = batches(examples("nyuv2", "train", ["depth"], (120, 160))[715:])
test = batches(examples("nyuv2", "test", ["depth"], (240, 320)))
NOISY = {"outputs": "mean_log_var", "noise": "laplace"}


def trained(options: dict, seed: int = 0, share: int = 1) -> torch.nn.Module:
    model = Decoder(LightFPN, 1 + (options is NOISY), seed, rate=0.1)
    model.net.classifier.bias.data[0] = 2.5
    return dubito.train(
        model, train[: len(train) // share], "regression", steps=1200, seed=seed, calibrate=False, **options
    ).model


def judged(model: object, method: str, options: dict, data: list = test, samples: int = 20) -> dict:
    return dubito.evaluate(dubito.wrap(model, "regression", method, samples, **options).calibrate(val), data)


def mean_variances(predictor: dubito.Predictor, data: list, name: str) -> dict[str, float]:
    outs = [predictor(images) for images, _ in data]
    return {
        f"{kind}, {name}": float(torch.cat([getattr(out, kind) for out in outs]).mean())
        for kind in ("aleatoric", "epistemic")
    }


if __name__ == "__main__":
    base, members = trained({"noise": "laplace"}), [trained(NOISY, seed) for seed in range(4)]
    table = Table("NYUv2 test", ["rmse", "rel", "delta1", "nll", "auce", "ause_total"])
    table.add("Base", judged(base, "none", {"noise": "laplace"}))
    table.add("Aleatoric", judged(members[0], "none", NOISY))
    table.add("Epistemic", judged(base, "dropout", {"noise": "laplace"}))
    table.add("Both", judged(members[0], "dropout", NOISY))
    table.add("Both, by an ensemble of 4", judged(members, "ensemble", NOISY))

    table = Table("Every fourth batch", ["rmse", "nll", "auce", "ause_total"])
    for method, model in (("dropout", members[0]), ("ensemble", members)):
        for draws in (1, 2, 4):
            table.add(f"{method}, {draws}", judged(model, method, NOISY, test[::4], draws))

    roads = batches(examples("camvid", "test", ["labels"], (240, 320))[::6])
    columns = [f"{kind}, {name}" for name in ("NYUv2", "CamVid") for kind in ("aleatoric", "epistemic")]
    table = Table("Share of the data, uncalibrated", ["rmse", *columns])
    for share in (4, 2, 1):
        model = trained(NOISY, share=share) if share > 1 else members[0]
        laplace = dubito.wrap(
            model, "regression", "laplace", prior_precision="evidence", pixels_per_observation=64, **NOISY
        )
        laplace.fit(batches(train[: len(train) // share], 16), novelty=False)
        for name, p in (("dropout", dubito.wrap(model, "regression", samples=20, **NOISY)), ("laplace", laplace)):
            variances = mean_variances(p, test[::4], "NYUv2") | mean_variances(p, roads, "CamVid")
            table.add(f"1/{share}, {name}", dubito.evaluate(p, test[::4]) | variances)
