"""Proposal-free instances on nuclei, trained for 700 steps, and proofreading by uncertainty against by chance.

To correct a 16x16 patch is to put the true instances in place of all that touch it.
"""

import torch
import torch.nn.functional as F

import dubito
from dubito.data.loader import SplitLoader
from dubito.models import EmbeddingFPN
from dubito.objects import instance_map, likely_mistakes, mask_entropy
from dubito.tasks import Instances
from dubito.training.plans import DEFAULT_ENCODER
from experiments.common import OBJECT_COLUMNS, Table, as_measured, split_of

SIDE = 16


def matched_share(found: torch.Tensor, truth: torch.Tensor) -> float:
    """True positives over true, false and missed ones, averaged over IoUs of 0.5 to 0.95."""
    found, truth = (each.unique(return_inverse=True)[1].flatten() for each in (found, truth))
    shared = torch.zeros(found.max() + 1, truth.max() + 1).index_put_((found, truth), torch.ones(()), accumulate=True)
    overlaps = (shared / (shared.sum(0) + shared.sum(1, keepdim=True) - shared))[1:, 1:]
    hits = (overlaps.flatten()[:, None] > torch.arange(0.5, 1, 0.05)).sum(0)
    return float((hits / (sum(overlaps.shape) - hits)).mean())


def corrected(found: torch.Tensor, truth: torch.Tensor, priorities: torch.Tensor, patches: int) -> torch.Tensor:
    picked = torch.zeros(priorities.numel()).index_fill_(0, priorities.flatten().topk(patches).indices, 1)
    inside = torch.kron(picked.view_as(priorities), torch.ones(SIDE, SIDE)).bool()
    kept = found.masked_fill(torch.isin(found, found[inside]), 0)
    return kept.where(~torch.isin(truth, truth[inside]) | (truth == 0), truth + found.max())


if __name__ == "__main__":
    torch.manual_seed(0)
    train = split_of("nuclei", "train")
    settings, _ = Instances().objective().model_for(train, 1, (256, 256), aleatoric=False)
    model = EmbeddingFPN(DEFAULT_ENCODER, pretrained=True, **settings)
    p = dubito.train(model, train, "instances", steps=700, crop=(128, 128), calibrate=False, samples=8)
    test, table = list(SplitLoader(split_of("nuclei", "test"), p.prepare)), Table("Nuclei test, masks", OBJECT_COLUMNS)
    table.add("Plain", dubito.evaluate(as_measured(p.plain()), test))
    table.add("8 draws", dubito.evaluate(as_measured(p), test))
    cases = [
        (p(image[None]), truth) for batch in test for image, truth in zip(batch.images, batch.targets, strict=True)
    ]
    print(f"\n{sum(len(likely_mistakes(out)) for out, _ in cases)} likely splits and merges in {len(cases)} images")
    maps = [(instance_map(out), truth, F.avg_pool2d(mask_entropy(out)[None], SIDE)[0]) for out, truth in cases]
    orders = {
        "most uncertain": lambda found, doubt: doubt,
        "random": lambda found, doubt: torch.rand_like(doubt),
        "random, on an instance": lambda found, doubt: (
            torch.rand_like(doubt) + F.max_pool2d(found[None].sign().float(), SIDE)[0]
        ),
    }
    table = Table("Patches corrected in each image", list(orders))
    for patches in (0, 5, 20):
        scores = {
            name: [
                matched_share(corrected(found, truth, order(found, doubt), patches), truth)
                for found, truth, doubt in maps
            ]
            for name, order in orders.items()
        }
        table.add(patches, {name: sum(each) / len(each) for name, each in scores.items()})
