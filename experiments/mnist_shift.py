"""Bootstrap, SGLD and dropout on noisy and turned digits, through ``dubito shift``, and on Fashion-MNIST.

Run it as ``python -m experiments.mnist_shift DATA FASHION``. One small net learns from 20,000 digits; the other two
methods vary all its layers. Plots and GIFs go to ``runs/``.
"""

import csv
import subprocess
import sys
from pathlib import Path

import torch
from sklearn.metrics import roc_auc_score

import dubito
from dubito.data.layouts import open_split
from dubito.data.loader import SplitLoader, evenly_spaced
from dubito.models import SmallConvNet
from experiments.common import Table, data_folder, split_of

MEASURES = ["variation_ratio", "variance", "total"]
METHODS = {
    "bootstrap": {"where": "all", "fresh": True, "members": 6, "steps": 600},
    "sgld": {"where": "all", "members": 12, "steps": 2000},
    "dropout": {"samples": 12},
}

if __name__ == "__main__":
    torch.manual_seed(0)
    digits = split_of("mnist", "train", 20_000)
    base = dubito.train(
        SmallConvNet(10), digits, "classification", epochs=2, batch_size=64, augment=False, calibrate=False
    )
    train = [
        pair
        for batch in SplitLoader(digits, base.prepare)
        for pair in zip(batch.images.split(64), batch.targets.split(64), strict=True)
    ]
    sets = [split_of("mnist", "test", 2000), evenly_spaced(open_split(Path(sys.argv[2]), "test"), 2000)]
    images = torch.cat([batch.images for each in sets for batch in SplitLoader(each, base.prepare)])
    table = Table("Fashion-MNIST against digits, AUROC", [*MEASURES, "epistemic", "novelty"])
    for method, options in METHODS.items():
        p = dubito.wrap(base.model, method=method, **options).fit(train)
        p.save(f"runs/{method}")
        out = p(images, variance=True)
        table.add(
            method, {name: roc_auc_score(torch.arange(4000) >= 2000, getattr(out, name)) for name in table.columns}
        )

    command = ["shift", "--data", data_folder("mnist"), "--split", "test", "--limit", "1000", "--levels", "5"]
    command += [f"--model=runs/{method}" for method in METHODS]
    command += ["--kind=noise", "--kind=rotation", "--out=runs/shift", "--overwrite"]
    subprocess.run([sys.executable, "-m", "dubito", *command], check=True)
    table = Table("1,000 test digits", ["error", *MEASURES])
    for row in csv.DictReader(Path("runs/shift/shift.csv").read_text().splitlines()):
        table.add(
            f"{Path(row['model']).name}, {row['kind']} {row['strength']}",
            {name: float(row[name]) for name in table.columns},
        )
