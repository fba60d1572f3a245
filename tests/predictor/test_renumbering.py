import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dubito
from dubito.core.prediction import ClassPrediction
from dubito.tasks.label_check import LabelCheck


def brightest_channel(classes, task, method="none"):
    layer = nn.Conv2d(classes, classes, 1, bias=False)
    layer.weight.data = 3 * torch.eye(classes)[..., None, None]
    return dubito.wrap(nn.Sequential(nn.Identity(), layer), task, method, samples=2)


def coloured(labels, classes):
    labels = labels if labels.ndim == 3 else labels[:, None, None]
    return F.one_hot(labels, classes).movedim(-1, 1).float()


def refusal(predicted, true, classes, margin=3.0):
    """With the evidence from two processes."""
    checks = LabelCheck(), LabelCheck()
    for check, labels, targets in zip(checks, predicted.tensor_split(2), true.tensor_split(2), strict=True):
        probs, zeros = (margin * F.one_hot(labels, classes).movedim(-1, 1).float()).softmax(1), labels * 0.0
        check.see(dubito.Batch(labels, targets), ClassPrediction(probs=probs, aleatoric=zeros, epistemic=zeros))
    checks[0].merge(checks[1])
    try:
        checks[0].finish()
    except dubito.DubitoError as error:
        return str(error)
    return ""


def drawn(classes, *shape, seed=0):
    return torch.randint(classes, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("order", [[1, 0], [2, 0, 1], [0, 2, 1], [3, 2, 1, 0], [0, 2, 3, 1]])
@pytest.mark.parametrize("shape", [(120,), (6, 8, 8)])
def test_the_advice_cures_a_permutation(order, shape):
    true, classes = drawn(len(order), *shape), len(order)
    predicted = torch.tensor(order)[true].where(drawn(10, *shape, seed=1) > 0, drawn(classes, *shape, seed=2))
    assert f"torch.tensor({order})[targets]" in refusal(predicted, true, classes)
    assert not refusal(predicted, torch.tensor(order)[true], classes)


def test_labels_that_are_off_by_one():
    predicted = drawn(4, 40)
    assert "subtract 1" in refusal(predicted, predicted + 1, 100)
    assert "add 1" in refusal(predicted + 1, predicted, 100)


def test_a_background_that_is_right_hides_nothing():
    true = F.pad(drawn(2, 12, 1, 1).expand(12, 4, 4) + 1, (14, 14, 14, 14))
    assert "1 -> 2, 2 -> 1" in refusal(torch.tensor([0, 2, 1])[true], true, 3)
    assert "1 -> 15" in refusal(15 * (true > 0), (true > 0).long(), 21)


def test_poor_models_and_small_samples_are_not_refused():
    true = drawn(3, 300)
    assert not refusal(true * 0, true.clamp(min=1), 3)
    assert not refusal(torch.tensor([0, 2, 2])[true], true, 3)
    assert not refusal((true + 1) % 3, true, 3, margin=0.1)
    assert not refusal(torch.arange(1, 21), torch.arange(0, 40, 2) + 50, 1000)
    halves = torch.arange(32).expand(2, 32, 32) // 16
    assert not refusal(1 - halves, halves, 2)
    for seed, (classes, count) in enumerate([(2, 4), (2, 8), (3, 6), (10, 20)] * 25):
        assert not refusal(drawn(classes, count, seed=seed), drawn(classes, count, seed=seed + 1000), classes)


@pytest.mark.parametrize(("task", "shape"), [("classification", (60,)), ("segmentation", (10, 8, 8))])
def test_every_use_of_labels_refuses(task, shape):
    labels = drawn(3, *shape)
    batches = [(coloured(labels, 3), (labels + 1) % 3)]
    predictor = brightest_channel(3, task)
    fits = brightest_channel(3, task, "laplace").fit, brightest_channel(3, task, "dropout").fit
    for use in (predictor.calibrate, lambda batches: dubito.evaluate(predictor, batches), *fits):
        with pytest.raises(dubito.DubitoError, match="0 -> 2, 1 -> 0, 2 -> 1"):
            use(batches)


def test_masks_that_mix_one_and_white():
    masks = drawn(2, 4, 8, 8)
    assert "none has both" in refusal(masks, masks * torch.tensor([1, 1, 1, 255])[:, None, None], 2)
    assert not refusal(masks, masks.index_fill(1, torch.tensor(0), 255), 2)


class TwoBoxes(nn.Module):
    def forward(self, images):
        boxes, probs = torch.tensor([[0.0, 0, 8, 8], [8, 8, 16, 16]]), 0.9 * torch.eye(3)[1:]
        return {"boxes": boxes.expand(len(images), 2, 4), "probs": probs.expand(len(images), 2, 3)}


def test_objects_that_are_off_by_one(tmp_path):
    predictor, boxes = dubito.wrap(TwoBoxes(), "detection", "none"), [[0, 0, 8, 8], [8, 8, 16, 16]]
    batches = [(torch.zeros(10, 3, 16, 16), [{"boxes": boxes, "labels": [0, 1]}] * 10)]
    reports = [
        lambda batches, to=to: dubito.evaluate(predictor, batches, report=to) for to in (None, tmp_path / "r.html")
    ]
    for use in (predictor.calibrate, *reports):
        with pytest.raises(dubito.DubitoError, match="add 1"):
            use(batches)
    batches = [(torch.zeros(10, 3, 16, 16), [{"boxes": boxes, "labels": [1, 1]}] * 10)]
    assert dubito.evaluate(predictor, batches)["map"] > 0.4


def test_labels_that_define_the_classes_are_taken_as_they_are():
    labels = drawn(3, 60)
    batch = dubito.Batch(coloured(labels, 3), (labels + 1) % 3, defines_classes=True)
    assert dubito.evaluate(brightest_channel(3, "classification"), [batch])["accuracy"] == 0
