"""The distance from HMC of each method as its draws grow, on the toy problems of Gustafsson et al. (2020).

The prior is the standard normal, but for SGLD, which keeps its default. The distance is the mean KL divergence of a
method's prediction from HMC's, over a grid that reaches well past the data.
"""

import torch
from torch import nn

import dubito
from experiments.common import Table

DRAWS = (2, 8, 32)


def network(inputs: int, rate: float) -> nn.Module:
    hidden = [nn.Linear(inputs, 10), nn.ReLU(), nn.Linear(10, 10), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Dropout(rate), nn.Linear(10, 2))


def trained(task: str, x: torch.Tensor, y: torch.Tensor, rate: float, **options) -> nn.Module:
    model = network(x.shape[1], rate)
    likelihood, optimizer = dubito.wrap(model, task, **options).task, torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.03, 1000)
    for _ in range(1000):
        optimizer.zero_grad()
        prior = sum(each.square().sum() for each in model.parameters()) / 2
        (likelihood.nll(model(x), y).mean() + prior / len(x)).backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def divergence(reference: dubito.Prediction, other: dubito.Prediction) -> float:
    if isinstance(reference, dubito.ClassPrediction):
        return float(
            (reference.probs * (reference.probs.clamp(min=1e-9) / other.probs.clamp(min=1e-9)).log()).sum(1).mean()
        )
    ratio = reference.total / other.total
    return float((ratio - ratio.log() - 1 + (reference.mean - other.mean).square() / other.total).mean() / 2)


def compare(task: str, x: torch.Tensor, y: torch.Tensor, grid: torch.Tensor, rate: float, **options) -> None:
    members = [trained(task, x, y, 0.0, **options) for _ in range(max(DRAWS))]

    def fitted(method: str, model: nn.Module = members[0], **more) -> dubito.Predictor:
        return dubito.wrap(model, task, method, where="all", **options, **more).fit([(x, y)], novelty=False)

    reference = fitted("hmc", steps=150, leapfrogs=48, members=512)
    predictors = {
        "ensemble": dubito.wrap(members, task, **options),
        "dropout": dubito.wrap(trained(task, x, y, rate, **options), task, **options),
        "sgld": fitted("sgld", members=32, steps=4000),
        "bbb": fitted("bbb", prior="gaussian", steps=1500),
        "laplace": fitted("laplace", prior_precision=1.0),
    }
    print("", reference.notes[0], sep="\n")
    table = Table(f"KL from HMC, {task}", [f"{draws} draws" for draws in DRAWS])
    for name, p in predictors.items():
        table.add(name, {f"{draws} draws": divergence(reference(grid), p(grid, samples=draws)) for draws in DRAWS})


if __name__ == "__main__":
    torch.manual_seed(0)
    x = 6 * torch.rand(1000, 1) - 3
    y = x.sin() + 0.15 * x.sigmoid() * torch.randn_like(x)
    compare("regression", x, y, torch.linspace(-7, 7, 1000)[:, None], 0.2, outputs="mean_log_var")
    x = 6 * torch.rand(2000, 2) - 3
    x = x[x[:, 0] > 0]
    compare(
        "classification", x, (x.norm(dim=1) >= 2.4).long(), torch.cartesian_prod(*[torch.linspace(-6, 6, 60)] * 2), 0.1
    )
