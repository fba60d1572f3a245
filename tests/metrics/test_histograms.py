import numpy as np
import pytest
import torch
from pytest import approx
from sklearn import metrics as sk

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.metrics import CalibrationHistogram, ConfusionMatrix, ScoreHistogram
from dubito.metrics.grading import grade


def test_confusion_matrix_equals_scikit_learn(class_batch):
    probs, targets, _ = class_batch((2, 7, 30, 30))
    labels, valid = probs.argmax(dim=1), targets != IGNORE
    first, second = ConfusionMatrix(8), ConfusionMatrix(8)
    first.update(labels[0], targets[0])
    second.update(labels[1], targets[1])
    first.merge(second)
    assert (first.matrix() == sk.confusion_matrix(targets[valid], labels[valid], labels=range(8))).all()
    assert first.result()["miou"] == approx(sk.jaccard_score(targets[valid], labels[valid], average="macro"))


def test_confusion_matrix_refuses_stray_ids_and_other_sizes():
    with pytest.raises(DubitoError, match="id 3 in labels"):
        ConfusionMatrix(3).update(torch.tensor([3]), torch.tensor([0]))
    with pytest.raises(DubitoError, match="cannot merge"):
        ConfusionMatrix(3).merge(ConfusionMatrix(4))


def test_confidence_of_one_falls_in_the_last_bin():
    histogram = CalibrationHistogram(num_bins=15)
    histogram.update(torch.eye(2), torch.tensor([0, 0]))
    assert histogram.reliability().count[-1] == 2
    assert histogram.result()["ece"] == 0.5


def test_ece_is_exact_at_100_million_pixels():
    probs = torch.tensor([0.94, 0.06]).view(1, 2, 1).repeat(1, 1, 100_000)
    graded = grade(probs, (torch.arange(100_000) % 10 == 0).long()[None], None, None)
    histogram = CalibrationHistogram()
    for _ in range(1000):
        histogram.add(graded)
    assert histogram.reliability().count.sum() == 100_000_000
    assert histogram.result()["ece"] == approx(probs[0, 0, 0].item() - 0.9, abs=1e-15)


@pytest.mark.parametrize(("centre", "spread"), [(1e-4, 2.0), (1.0, 1.0), (1e6, 0.03)])
def test_detection_equals_scikit_learn(centre, spread):
    generator = torch.Generator().manual_seed(0)
    positive = torch.rand(100_000, generator=generator) < 0.2
    scores = centre * (spread * (torch.randn(100_000, generator=generator) + 1.5 * positive)).exp()
    histogram, other = ScoreHistogram(), ScoreHistogram()
    histogram.update(scores[~positive], False)
    other.update(scores[positive], True)
    result = histogram.merge(other).result()
    assert result["auroc"] == approx(sk.roc_auc_score(positive, scores), abs=1e-4)
    assert result["aupr"] == approx(sk.average_precision_score(positive, scores), abs=2e-4 / spread)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64])
def test_ties_are_treated_as_scikit_learn_treats_them(dtype):
    scores, positive = torch.tensor([0, 0, 1, 1, 2, 2, 3.0]), torch.tensor([0, 1, 1, 0, 1, 1, 1])
    histogram = ScoreHistogram()
    histogram.update(scores, positive.to(dtype))
    histogram.update(torch.tensor([torch.nan]), torch.tensor([IGNORE]))
    expected = sk.roc_auc_score(positive, scores), sk.average_precision_score(positive, scores)
    assert tuple(histogram.result().values()) == approx(expected)
    precision, recall, _ = sk.precision_recall_curve(positive, scores)
    curve = histogram.precision_recall()
    np.testing.assert_allclose([curve.precision, curve.recall], [precision[-2::-1], recall[-2::-1]])
