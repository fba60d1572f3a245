"""Neural processes, each trained for 4,000 steps of 16 RBF functions; then image completion with digits held out."""

from itertools import islice
from statistics import mean

import torch

from dubito.neural_processes import NeuralProcess, function_episodes, image_episodes
from experiments.common import Table, digits

DATA = {"RBF": {}, "Matern": {"kernel": "matern"}, "Periodic": {"kernel": "periodic"}, "t-noise": {"t_noise": True}}


def scored(process: NeuralProcess, episodes, count: int) -> float:
    return mean(process.log_likelihood(each, samples=20) for each in islice(episodes, count))


if __name__ == "__main__":
    table = Table("Log-likelihood of the targets", list(DATA))
    for kind in ("cnp", "np", "bnp", "canp", "anp", "banp"):
        torch.manual_seed(0)
        process = NeuralProcess(kind, width=64).fit(function_episodes(), 4000, learning_rate=2e-3)
        table.add(
            kind.upper(), {name: scored(process, function_episodes(seed=1, **each), 100) for name, each in DATA.items()}
        )

    (train, train_labels), (test, labels) = digits("train"), digits("test")
    sets = {"Digits 0 to 6": test[labels < 7], "Held out: 7 to 9": test[labels >= 7]}
    table = Table("Completing MNIST, 1,500 steps", list(sets))
    for kind in ("cnp", "bnp", "canp"):
        torch.manual_seed(0)
        process = NeuralProcess(kind, 2, width=64).fit(
            image_episodes(train[train_labels < 7]), 1500, learning_rate=2e-3
        )
        table.add(
            kind.upper(), {name: scored(process, image_episodes(each, seed=1), 40) for name, each in sets.items()}
        )
