"""A dense VAE on binarised MNIST, whose pixels are drawn anew at each use, for 60 epochs."""

import torch
from sklearn.metrics import roc_auc_score

from dubito.models import VAE
from experiments.common import Table, digits

EPOCHS, BATCH = 60, 200

if __name__ == "__main__":
    torch.manual_seed(0)
    train, test = digits("train")[0], digits("test")[0].bernoulli()
    model = VAE((1, 28, 28), latents=24, width=320, convolutional=False, likelihood="bernoulli")
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, EPOCHS * len(train) // BATCH, pct_start=0.05)
    for _ in range(EPOCHS):
        for picked in torch.randperm(len(train)).split(BATCH):
            optimizer.zero_grad()
            (model.loss(train[picked])[0] / BATCH).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        row = {"-ELBO": -float(model.elbo(test).mean())}
        row["NLL by 500 samples"] = -float(torch.cat([model.bound(each, 500) for each in test.split(20)]).mean())
    scores = torch.cat([model.anomaly(test[:1000]), model.anomaly(test[:1000].mT.contiguous())])
    row["Anomaly AUROC, transposed digits"] = roc_auc_score(torch.arange(2000) >= 1000, scores)
    Table("MNIST test, nats", list(row)).add("VAE", row)
