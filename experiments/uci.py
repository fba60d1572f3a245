"""UCI regression on the 20 standard splits, with one hidden layer of 50 ReLUs and a variance head.

Each of ten members holds out its own tenth of the training rows, on which it stops early. With ``--validate``, a tenth
of the training rows stands in for the test rows: the settings were chosen that way.
"""

import copy
import sys

import numpy as np
import torch
from torch import nn
from torch.func import functional_call, stack_module_state, vmap

import dubito
from dubito.nn import gaussian_nll
from experiments.common import Table, data_folder

PUBLISHED = {"concrete": "-2.93 ± 0.02", "energy": "-1.21 ± 0.01", "yacht": "-1.25 ± 0.01"}
PUBLISHED |= {"wine-quality-red": "-0.93 ± 0.01"}
MEMBERS, STEPS, BATCH, DECAY = 10, 8000, 48, 0.05


def train_together(models: list[nn.Module], learn: torch.Tensor, watch: torch.Tensor) -> None:
    """Each model on its own (rows, columns) table, whose last column is the target."""
    weights, _ = stack_module_state(models)
    outputs = vmap(lambda each, rows: functional_call(models[0], each, rows[:, :-1]))

    def losses(rows: torch.Tensor, power: float = 0.0) -> torch.Tensor:
        """Weighing by the standard deviation keeps the mean learning where it is still poor (Seitzer et al., 2022)."""
        mean, log_var = outputs(weights, rows).unbind(-1)
        return (gaussian_nll(mean, log_var, rows[..., -1]) * (power * log_var.detach()).exp()).mean(1)

    optimizer = torch.optim.AdamW(weights.values(), weight_decay=DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=STEPS, pct_start=0.1)
    best, least = copy.deepcopy(weights), torch.full([len(models)], torch.inf)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        losses(learn[:, torch.randint(learn.shape[1], [BATCH])], 0.5).sum().backward()
        optimizer.step()
        schedule.step()
        with torch.no_grad():
            if step % 50 == 0:
                better = (now := losses(watch)) < least
                least = least.where(~better, now)
                best = {
                    name: each.where(better.view(-1, *[1] * (each.ndim - 1)), best[name])
                    for name, each in weights.items()
                }
    for number, model in enumerate(models):
        model.load_state_dict({name: each[number] for name, each in best.items()})


def batch(rows: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [(rows[:, :-1], rows[:, -1])]


def results(name: str) -> dict[str, list[float]]:
    table, splits = torch.from_numpy(np.loadtxt(data_folder("uci") / name / "data.txt")).float(), []
    for line in (data_folder("uci") / name / "test_rows.txt").read_text().splitlines():
        test = [int(row) for row in line.split()]
        train = np.random.default_rng(len(splits)).permutation(np.setdiff1d(np.arange(len(table)), test))
        if "--validate" in sys.argv:
            test, train = train[: len(test)], train[len(test) :]
        scaled = (table - table[train].mean(0)) / table[train].std(0)
        splits.append((scaled[train], scaled[test], float(table[train, -1].std().log())))
    fold = len(splits[0][0]) // MEMBERS
    rolled = torch.stack([train.roll(fold * member, 0) for train, *_ in splits for member in range(MEMBERS)])
    models = [nn.Sequential(nn.Linear(table.shape[1] - 1, 50), nn.ReLU(), nn.Linear(50, 2)) for _ in rolled]
    train_together(models, rolled[:, fold:], rolled[:, :fold])
    found: dict[str, list[float]] = {"none": [], "laplace": [], "ensemble": []}
    for number, (train, test, log_unit) in enumerate(splits):
        members = models[number * MEMBERS :][:MEMBERS]
        for method, values in found.items():
            options = {"where": "all", "samples": 200} if method == "laplace" else {}
            p = dubito.wrap(
                members if method == "ensemble" else members[0], "regression", method, outputs="mean_log_var", **options
            )
            if method != "ensemble":
                p.fit(batch(train[fold:]), batch(train[:fold]), novelty=False).calibrate(batch(train[:fold]))
            values.append(-dubito.evaluate(p, batch(test))["nll"] - log_unit)
    return found


if __name__ == "__main__":
    torch.manual_seed(0)
    table = Table("Log-likelihood", ["none", "laplace", "ensemble", "published dropout"])
    for name, published in PUBLISHED.items():
        row = {key: f"{np.mean(v):.2f} ± {np.std(v, ddof=1) / len(v) ** 0.5:.2f}" for key, v in results(name).items()}
        table.add(name, row | {"published dropout": published})
