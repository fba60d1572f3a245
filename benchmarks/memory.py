"""Peak memory of a whole process, torch included. Run it with ``python -m benchmarks.memory``."""

import multiprocessing
import resource
import sys

import segmentation_models_pytorch as smp
import torch

import dubito


def peak_megabytes(size: tuple[int, int], classes: int, samples: int) -> tuple[float, float]:
    """After a plain pass, and after two calls, on smp FPN ResNet-18."""
    predictor = dubito.wrap(smp.FPN("resnet18", encoder_weights=None, classes=classes), samples=samples)
    with torch.inference_mode():
        predictor.model.eval()(torch.randn(1, 3, *(-(-side // 32) * 32 for side in size)))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        predictor(torch.randn(1, 3, *size))
    unit = 1e6 if sys.platform == "darwin" else 1e6 / 1024
    return before / unit, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def main() -> None:
    print("| Input | Classes | Draws | Plain pass, MB | dubito, MB |\n|---|---|---|---|---|")
    for size, classes, samples in [((352, 480), 11, 16), ((352, 480), 11, 256), ((1080, 1920), 19, 30)]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            before, peak = pool.apply(peak_megabytes, (size, classes, samples))
        print(f"| {size[0]}x{size[1]} | {classes} | {samples} | {before:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
