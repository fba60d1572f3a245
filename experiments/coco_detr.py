"""DETR on the 50 COCO images: dropout against the plain detector, scene context, and objects withheld from it.

Whatever is learned, for calibration or context, is learned on one half of the images and used on the other.
"""

import time

import numpy as np
import torch

import dubito
from dubito.calibration.objects import fit_objects
from dubito.core.boxes import box_iou
from dubito.core.evidence import Evidence
from dubito.data.loader import checked_for
from dubito.metrics.matching import matched
from dubito.metrics.objects import ObjectMetrics
from dubito.metrics.pdq import PDQ
from dubito.objects import SceneCRF, cooccurrence, open_set
from experiments.common import OBJECT_COLUMNS, Table, as_measured, split_of

p = dubito.load("hf:facebook/detr-resnet-50", samples=20)
examples = list(checked_for(split_of("coco", None), len(p.class_names), p.class_names))
truths = [each.target for each in examples]
HALVES = (range(0, len(examples), 2), range(1, len(examples), 2))


def timed(work, items):
    start, results = time.process_time(), [work(*each) for each in items]
    return results, (time.process_time() - start) / len(results)


def judged(predictions: list) -> dict:
    metrics = ObjectMetrics()
    for found, truth in zip(predictions, truths, strict=True):
        metrics.update(found, truth)
    return metrics.result()


def cross_calibrated(predictions: list) -> list:
    fits = [fit_objects(((matched(predictions[n], truths[n]), None) for n in half), 0.9)[0] for half in HALVES]
    return [fits[1 - number % 2].after(found, Evidence()) for number, found in enumerate(predictions)]


def scene(found: dubito.ObjectPrediction, truth) -> tuple[torch.Tensor, torch.Tensor]:
    """The class probabilities of sure detections that lie on an object, and that object's class."""
    found = found.only(found.probs.sum(1) >= 0.5)
    overlaps, partners = torch.nn.functional.pad(box_iou(found.boxes[:, None], truth.boxes), (0, 1)).max(1)
    probs = found.probs[overlaps >= 0.5]
    return probs / probs.sum(1, keepdim=True), truth.labels[partners[overlaps >= 0.5]]


def context(predictions: list) -> None:
    scenes, table = (
        list(map(scene, predictions, truths)),
        Table("Classes of found objects", ["accuracy", "nll", "objects"]),
    )
    crfs = []
    for half in HALVES:
        # The weights must see co-occurrences that were counted elsewhere too.
        counted = [cooccurrence([truths[n].labels for n in part], len(p.class_names)) for part in (half[::2], half)]
        weights = SceneCRF(counted[0]).fitted(scenes[n] for n in half[1::2])
        crfs.append(SceneCRF(counted[1], weights.unary_weight, weights.pair_weight))
    labels = torch.cat([each[1] for each in scenes])
    smoothed = [crfs[1 - number % 2].marginals(each[0]) for number, each in enumerate(scenes)]
    for name, probs in (("Alone", torch.cat([each[0] for each in scenes])), ("With the CRF", torch.cat(smoothed))):
        nll = -probs.gather(1, labels[:, None]).clamp(min=1e-12).log().mean()
        table.add(
            name,
            {"accuracy": float((probs.argmax(1) == labels).float().mean()), "nll": float(nll), "objects": len(labels)},
        )


def withheld(predictions: list) -> None:
    """Every class with an even id is withheld. An object is recalled by an unknown region of IoU 0.5."""
    table = Table("Withheld objects", ["recall", "recall, over 32x32 pixels", "unknown regions", "seconds"])
    pairs = [(each.image, found.only(found.labels % 2 == 1)) for each, found in zip(examples, predictions, strict=True)]
    for name, steps in (("Tree cut", 0), ("Annealed", 2000)):
        partitions, seconds = timed(lambda *pair, steps=steps: open_set(*pair, steps=steps), pairs)
        hits = []
        for partition, truth in zip(partitions, truths, strict=True):
            sizes = np.bincount(partition.regions.ravel())
            for mask in truth.masks[(truth.labels % 2 == 0) & ~truth.crowd].numpy():
                shared = np.bincount(partition.regions[mask], minlength=len(sizes)) * (partition.objects < 0)
                hits.append(((shared / (sizes + mask.sum() - shared)).max() >= 0.5, mask.sum() > 32**2))
        found, is_large = np.array(hits).T
        recalls = [f"{each.sum()} of {len(each)}" for each in (found, found[is_large])]
        regions = float(np.mean([(each.objects < 0).sum() for each in partitions]))
        table.add(name, dict(zip(table.columns, [*recalls, regions, seconds], strict=True)))


if __name__ == "__main__":
    images, table = [(each.image,) for each in examples], Table("COCO sample", [*OBJECT_COLUMNS, "seconds"])
    p.predict(examples[0].image)
    with torch.no_grad():
        print(f"A plain pass takes {timed(lambda image: p.model(p.prepare(image)), images[::5])[1]:.2f} s", end=", ")
    print(f"and 20 draws {timed(p.predict, images[::5])[1]:.2f} s.")
    for name, predictor in (("Plain", p.plain()), ("20 draws", p)):
        predictions, seconds = timed(as_measured(predictor).predict, images)
        table.add(name, judged(predictions) | {"seconds": seconds})
        table.add(f"{name}, calibrated", judged(cross_calibrated(predictions)))
    sure = [(found.only(found.confidence >= 0.5), truth) for found, truth in zip(predictions, truths, strict=True)]
    print(f"\nPDQ of all images takes {timed(PDQ().update, sure)[1] * len(sure):.1f} s.")
    context(predictions)
    withheld(predictions)
