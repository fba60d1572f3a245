"""Self-labelling from clean digits to noisy ones turned by 30 degrees. The threshold is set on clean digits."""

import torch
from torchvision.transforms.functional import rotate

import dubito
from dubito.data.loader import SplitLoader
from dubito.models import SmallConvNet
from dubito.training.self_labelling import entropy_threshold, self_labelled
from experiments.common import Table, split_of


def shifted(batches) -> list[tuple[torch.Tensor, torch.Tensor]]:
    turned = ((rotate(batch.images, 30, fill=batch.images[0, :, 0, 0].tolist()), batch.targets) for batch in batches)
    return [(images + 0.5 * torch.randn_like(images[:, :1]), labels) for images, labels in turned]


if __name__ == "__main__":
    torch.manual_seed(0)
    digits, options = split_of("mnist", "train"), {"batch_size": 64, "augment": False, "calibrate": False}
    p = dubito.train(SmallConvNet(10), digits.subset(range(20_000)), "classification", epochs=2, **options)
    val, unlabelled, test = (
        list(SplitLoader(each, p.prepare))
        for each in (
            digits.subset(range(20_000, 24_000)),
            digits.subset(range(30_000, 40_000)),
            split_of("mnist", "test"),
        )
    )
    unlabelled, test = shifted(unlabelled), shifted(test)
    table = Table("Shifted test digits", ["accepted", "of them right", "accuracy before", "accuracy after"])
    for name, predictor in (("Plain", p.plain()), ("Dropout", p)):
        threshold = entropy_threshold(predictor, val, accuracy=0.995)
        outs = [(predictor(images), labels) for images, labels in unlabelled]
        right = torch.cat([(out.labels == labels)[out.total <= threshold] for out, labels in outs]).float()
        adapted = dubito.train(
            p.model, self_labelled(predictor, unlabelled, threshold), "classification", steps=300, **options
        )
        accuracies = (dubito.evaluate(each, test)["accuracy"] for each in (predictor, adapted))
        table.add(name, dict(zip(table.columns, [len(right), float(right.mean()), *accuracies], strict=True)))
