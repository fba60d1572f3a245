"""Every method on the trunk of ``street``: fitted on a third of ``train``, calibrated on a quarter of ``val``.

It is judged on every third frame of ``test``.
"""

import statistics
import time

import numpy as np
import torch
from scipy.stats import spearmanr

import dubito
from dubito.data.loader import SplitLoader
from experiments.common import Table, split_of

street = dubito.load("street")
train, val, test = (
    list(SplitLoader(split_of("camvid", name, most), street.prepare))
    for name, most in (("train", 123), ("val", 26), ("test", 78))
)


def fitted(method: str, **options: object) -> dubito.Predictor:
    return dubito.wrap(street.model, "segmentation", method, 16, **options).fit(train, val, novelty=False)


@torch.no_grad()
def passes(predictor: dubito.Predictor) -> float:
    ratios = []
    for batch in test[:5]:
        start, _, middle, _ = (
            time.process_time(),
            street.model(batch.images),
            time.process_time(),
            predictor(batch.images),
        )
        ratios.append((time.process_time() - middle) / (middle - start))
    return statistics.median(ratios)


def agreement(first: dubito.Predictor, second: dubito.Predictor, step: int) -> dict[str, float]:
    """Of their epistemic maps, over every 50th pixel of every ``step``-th test frame."""
    maps = [np.stack([p(b.images).epistemic.flatten()[::50] for b in test[::step]]).ravel() for p in (first, second)]
    return {
        "spearman": spearmanr(*maps)[0],
        "pearson": np.corrcoef(maps)[0, 1],
        "ratio": float(maps[0].mean() / maps[1].mean()),
    }


if __name__ == "__main__":
    table = Table(
        "CamVid test", ["miou", "nll", "ece", "ause_total", "auroc_total", "auroc_epistemic", "passes", "fit, s"]
    )
    predictors = {}
    for method in (
        "none",
        "dropout",
        "concrete",
        "ensemble",
        "bootstrap",
        "sgld",
        "swag",
        "bbb",
        "laplace",
        "distill",
        "tta",
    ):
        start = time.process_time()
        predictors[method] = p = fitted(method, **({"members": 8} if method == "ensemble" else {}))
        row = {"fit, s": round(time.process_time() - start), "passes": passes(p)}
        table.add(method, row | dubito.evaluate(p.variant().calibrate(val), test))

    table = Table("Epistemic maps", ["spearman", "pearson", "ratio"])
    table.add("distill against its teacher", agreement(predictors["distill"], predictors["dropout"], 1))
    learned = predictors["laplace"].posterior.learned
    prior = {name: getattr(learned, name) for name in ("prior_precision", "pixels_per_observation")}
    drawn = fitted("laplace", closed_form=False, **prior).variant(samples=256)
    table.add("Laplace's closed form against 256 draws", agreement(predictors["laplace"], drawn, 13))

    table = Table("Every ninth frame, uncalibrated", ["nll", "ece", "ause_total", "auroc_epistemic"])
    for method in ("dropout", "ensemble"):
        for draws in (1, 2, 4, 8):
            table.add(f"{method}, {draws}", dubito.evaluate(predictors[method].variant(samples=draws), test[::3]))
