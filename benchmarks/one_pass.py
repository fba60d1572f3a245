"""Closed-form Laplace and ``distill`` beside a plain pass and laplace-torch's 30 weight draws, at 11x352x480.

Run it with ``make bench``, or ``python -m benchmarks.one_pass [--device cuda]``.
"""

import argparse
import copy
import statistics

import laplace
import segmentation_models_pytorch as smp
import torch
from torch import Tensor, nn

import dubito
from benchmarks.cases import CLASSES, warmed_up
from benchmarks.speed import DRAWS, Method, seconds
from dubito.core.modules import LAYERS

SHAPE = (1, 3, 352, 480)


class Pixels(nn.Module):
    """laplace-torch knows only classifiers, so each pixel becomes a row. Only the head is left to vary."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model).requires_grad_(False)
        [each for each in self.model.modules() if isinstance(each, LAYERS)][-1].requires_grad_()

    def forward(self, images: Tensor) -> Tensor:
        return self.model(images).movedim(1, -1).flatten(0, -2)


def laplace_torch(model: nn.Module) -> Method:
    """It is not fitted: draws from its prior around the weights cost the same as from a posterior."""
    peer = laplace.Laplace(Pixels(model), "classification", "all", "diag", prior_precision=1e3)
    peer.mean = nn.utils.parameters_to_vector(peer.params).detach()

    def predict(images: Tensor) -> object:
        draws = peer.predictive_samples(images, pred_type="nn", n_samples=DRAWS)
        return torch.special.entr(draws.mean(0)).sum(1), torch.special.entr(draws).sum(2).mean(0)

    return predict


def measure(architecture: type[nn.Module], device: str, rounds: int) -> dict[str, float]:
    torch.manual_seed(0)
    model = warmed_up(architecture("resnet18", encoder_weights=None, classes=CLASSES)).to(device)
    data = [(torch.randn(4, 3, 96, 96), torch.randint(CLASSES, (4, 96, 96)))]
    methods: dict[str, Method] = {"plain pass": model}
    for method, options in (("laplace", {"prior_precision": "evidence"}), ("distill", {"steps": 3})):
        methods[method] = dubito.wrap(model, method=method, **options).fit(data, novelty=False)
    times = [{name: seconds(each, SHAPE, device, 3) for name, each in methods.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in methods}
    return medians | {"laplace-torch": seconds(laplace_torch(model), SHAPE, device)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    for architecture in (smp.FPN, smp.Unet):
        times = measure(architecture, arguments.device, arguments.rounds)
        print(f"smp {architecture.__name__} ResNet-18")
        for name, value in times.items():
            passes, gain = value / times["plain pass"], times["laplace-torch"] / value
            print(f"  {name}: {value:.3f} s, {passes:.2f} passes, {gain:.1f} times as fast as laplace-torch")


if __name__ == "__main__":
    main()
