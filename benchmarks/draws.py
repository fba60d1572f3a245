"""How many stratified draws match 30 independent ones, on the U-Net with dropout after every block.

Run it with ``python -m benchmarks.draws``. The net first trains for a minute on rendered drives, because the
error of an untrained one says little. Errors are RMSE against 1,024 independent draws.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import dubito
from benchmarks.cases import CASES
from benchmarks.speed import DRAWS, Logits, baal, seconds
from dubito.data.render import render_drive

SEEDS = 4


def frames(seeds: range) -> tuple[Tensor, Tensor]:
    drawn = [next(render_drive(seed, frames=1, size=(180, 240))) for seed in seeds]
    images = torch.from_numpy(np.stack([frame.image for frame in drawn])).permute(0, 3, 1, 2)
    return images / 64 - 2, torch.from_numpy(np.stack([frame.labels for frame in drawn])).long()


def trained_unet(steps: int = 150) -> nn.Module:
    torch.manual_seed(0)
    model, (images, labels) = CASES["unet"].create(), frames(range(1, 25))
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for _ in range(steps):
        batch, left = torch.randint(len(images), (4,)), int(torch.randint(160, ()))
        optimizer.zero_grad()
        F.cross_entropy(model(images[batch, ..., left : left + 80]), labels[batch, ..., left : left + 80]).backward()
        optimizer.step()
    return model.eval()


def main() -> None:
    model, image = trained_unet(), frames(range(1))[0].contiguous()
    truth = dubito.wrap(model, "segmentation", samples=1024, stratified=False)(image, seed=-1)
    peer = seconds(baal(Logits(model)), image.shape, "cpu", 3)
    print("| Masks | Draws | Error in probabilities | Error in epistemic map | Times as fast as baal |")
    print("|---|---|---|---|---|")
    for stratified, samples in [(False, DRAWS), (True, DRAWS), (True, 20), (True, 15), (True, 10)]:
        predictor = dubito.wrap(model, "segmentation", samples=samples, stratified=stratified)
        outs = [predictor(image, seed=seed) for seed in range(SEEDS)]
        probs = torch.stack([out.probs - truth.probs for out in outs]).square().mean().sqrt()
        epistemic = torch.stack([out.epistemic - truth.epistemic for out in outs]).square().mean().sqrt()
        speed_up = peer / seconds(predictor, image.shape, "cpu", 5)
        kind = "stratified" if stratified else "independent"
        print(f"| {kind} | {samples} | {probs:.5f} | {epistemic:.5f} | {speed_up:.1f} |")


if __name__ == "__main__":
    main()
