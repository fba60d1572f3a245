"""A bootstrapping attentive neural process, surer as it is given more points. Writes neural_process.png."""

import sys

import torch
from matplotlib.figure import Figure

from dubito.neural_processes import NeuralProcess, function_episodes

torch.manual_seed(0)
process = NeuralProcess("banp", width=64).fit(function_episodes("rbf"), int(sys.argv[1]) if sys.argv[1:] else 2500)

grid, points = torch.linspace(-2, 2, 200).view(1, -1, 1), 4 * torch.rand(1, 20, 1) - 2
figure = Figure((10, 2.6), layout="constrained")
for axes, count in zip(figure.subplots(1, 3, sharey=True), (3, 8, 20), strict=True):
    x = points[:, :count]
    out = process.predict(x, 0.7 * (3 * x).sin(), grid)
    mean, reach = out.mean.flatten(), 2 * out.total.sqrt().flatten()
    axes.fill_between(grid.flatten(), mean - reach, mean + reach, color="lightsteelblue")
    axes.plot(grid.flatten(), mean, grid.flatten(), 0.7 * (3 * grid.flatten()).sin(), "k:")
    axes.plot(x.flatten(), 0.7 * (3 * x.flatten()).sin(), "ko", markersize=4)
    axes.set_title(f"{count} points")
figure.savefig("neural_process.png", dpi=90)
