"""dubito beside a plain loop, torch-uncertainty and baal: 30 draws through to mean probabilities and both entropies.

Run it with ``make bench``, or ``python -m benchmarks.speed [CASE...] [--size HxW] [--device cuda]``.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import replace

import torch
import torch.nn.functional as F
from baal.bayesian.caching_utils import MCCachingModule
from baal.bayesian.dropout import MCDropoutModule
from baal.modelwrapper import ModelWrapper, TrainingArgs
from torch import Tensor, nn
from torch_uncertainty.methods import mc_dropout

import dubito
from benchmarks.cases import CASES, Case
from dubito.cli.options import parse_size

DRAWS = 30
Method = Callable[[Tensor], object]


class Logits(nn.Module):
    """The peers need a bare tensor."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        return output if isinstance(output, Tensor) else next(iter(output.values()))


def reduce(draws: Iterable[Tensor], images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """One draw at a time, which is faster than all at once."""
    probs = entropy = images.new_zeros(())
    for logits in draws:
        if logits.ndim == 4 and logits.shape[2:] != images.shape[2:]:
            logits = F.interpolate(logits, images.shape[2:], mode="bilinear")
        log_probs = logits.contiguous().log_softmax(1)
        draw = log_probs.exp()
        probs, entropy = probs + draw, entropy - (draw * log_probs).sum(1)
    probs = probs / DRAWS
    return probs, torch.special.entr(probs).sum(1), entropy / DRAWS


def plain_loop(model: nn.Module) -> Method:
    for module in model.eval().modules():
        if isinstance(module, (nn.Dropout, nn.Dropout2d)):
            module.train()
    return lambda images: reduce((model(images) for _ in range(DRAWS)), images)


def torch_uncertainty(model: nn.Module) -> Method:
    # Its default puts all draws in one batch, which is slower on a CPU and can take gigabytes.
    sampler = mc_dropout(model, DRAWS, on_batch=next(model.parameters()).is_cuda).eval()
    return lambda images: reduce(sampler(images).chunk(DRAWS), images)


def baal(model: nn.Module) -> Method:
    arguments = TrainingArgs(replicate_in_memory=False, use_cuda=next(model.parameters()).is_cuda)
    wrapper = ModelWrapper(MCCachingModule(MCDropoutModule(model)).eval(), arguments)
    return lambda images: reduce(wrapper.predict_on_batch(images, DRAWS).unbind(-1), images)


def channels_last(peer: Callable[[nn.Module], Method], model: nn.Module) -> Method:
    method = peer(model.to(memory_format=torch.channels_last))
    return lambda images: method(images.contiguous(memory_format=torch.channels_last))


@torch.no_grad()
def seconds(method: Method, shape: tuple[int, ...], device: str, repeats: int = 1) -> float:
    """The median, on a fresh input each time."""
    times = []
    for _ in range(repeats):
        images = torch.randn(shape).to(device)
        start = time.perf_counter()
        method(images)
        if images.is_cuda:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure(case: Case, device: str, rounds: int) -> dict[str, float]:
    model = case.model().to(device)
    predictor = dubito.wrap(model, case.task, samples=DRAWS)
    seconds(model, case.shape, device)
    first_call = seconds(predictor, case.shape, device)
    quick = {"plain pass": model, "dubito": predictor}
    cached = {"baal": baal(Logits(model)), "baal, channels-last": channels_last(baal, Logits(model))}
    loops = {
        "plain loop": plain_loop(Logits(model)),
        "torch-uncertainty": torch_uncertainty(Logits(model)),
        "torch-uncertainty, channels-last": channels_last(torch_uncertainty, Logits(model)),
    }
    # Taking turns spreads a shared machine's slow spells evenly. The loops are long enough to run once.
    times = [
        {
            name: seconds(method, case.shape, device, 3 if name in quick else 1)
            for name, method in (quick | cached).items()
        }
        for _ in range(rounds)
    ]
    medians = {name: statistics.median(each[name] for each in times) for name in times[0]}
    return (
        medians
        | {"dubito, first call": first_call}
        | {name: seconds(loop, case.shape, device) for name, loop in loops.items()}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--size", type=parse_size, help="In place of each case's own.")
    arguments = parser.parse_args()
    cases = {name: CASES[name] for name in arguments.cases}
    if arguments.size:
        cases = {name: replace(case, shape=(*case.shape[:2], *arguments.size)) for name, case in cases.items()}
    results = {name: measure(case, arguments.device, arguments.rounds) for name, case in cases.items()}
    columns = list(results.values())
    print("| Seconds |", " | ".join(CASES[name].title for name in results), "|")
    print("|---" * (len(results) + 1) + "|")
    for row in columns[0]:
        print(f"| {row} |", " | ".join(f"{times[row]:.3f}" for times in columns), "|")
    ratios = {
        "Cost in plain passes": ("dubito", "plain pass"),
        "Times as fast as baal": ("baal", "dubito"),
        "Times as fast as baal, channels-last": ("baal, channels-last", "dubito"),
    }
    for title, (top, bottom) in ratios.items():
        print(f"| **{title}** |", " | ".join(f"{times[top] / times[bottom]:.2f}" for times in columns), "|")


if __name__ == "__main__":
    main()
