import itertools
import math
import pickle
from dataclasses import astuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from sklearn import metrics as sk

from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE
from dubito.metrics import ClassMetrics

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def measure(probs, targets, scores, **known):
    metrics = ClassMetrics(probs.shape[1])
    metrics.update(probs, targets, scores, **known)
    return metrics


def labelled(probs, targets, scores):
    valid = targets != IGNORE
    rows = probs.movedim(1, -1)[valid].double().numpy()
    return rows, targets[valid].numpy(), {name: score[valid].numpy() for name, score in scores.items()}


def binary(confidence, hits):
    confidence = torch.tensor(confidence)
    return torch.stack([confidence, 1 - confidence], dim=1), 1 - torch.tensor(hits)


@pytest.mark.parametrize("shape", [(30_000, 5), (3, 11, 101, 103), (2, 2, 25, 26, 27)])
def test_equals_scikit_learn_and_sorting(shape, class_batch, sorted_ause):
    batch = class_batch(shape)
    result = measure(*batch).result()
    probs, targets, scores = labelled(*batch)
    labels, confidence = probs.argmax(axis=1), probs.max(axis=1)
    wrong, sure = labels != targets, confidence > 0.9
    brier = np.square(probs - np.eye(shape[1])[targets]).sum(axis=1)
    bins = np.digitize(confidence, np.arange(1, 10) / 10)
    exact = {
        "accuracy": sk.accuracy_score(targets, labels),
        "class_accuracy": sk.balanced_accuracy_score(targets, labels),
        "miou": sk.jaccard_score(targets, labels, average="macro"),
        "nll": sk.log_loss(targets, probs.astype(np.float32)),
        "brier": brier.mean(),
        "ece": sum(abs((1 - wrong - confidence)[bins == b].sum()) for b in range(10)) / len(bins),
        "acc_90": sk.accuracy_score(targets[sure], labels[sure]),
        "iou_90": sk.jaccard_score(targets[sure], labels[sure], average="macro"),
        "unc_90": (~sure)[wrong].mean(),
        "freq_90": sure.mean(),
    }
    assert {key: result.pop(key) for key in exact} == approx(exact, abs=1e-6)
    for name, score in scores.items():
        risks = wrong[np.argsort(score)].cumsum() / np.arange(1, len(wrong) + 1)
        assert result.pop(f"auroc_{name}") == approx(sk.roc_auc_score(wrong, score), abs=2e-5)
        assert result.pop(f"aupr_{name}") == approx(sk.average_precision_score(wrong, score), abs=3e-3)
        assert result.pop(f"ause_{name}") == approx(sorted_ause(brier, score), abs=1e-4)
        assert result.pop(f"aurc_{name}") == approx(risks.mean(), abs=2e-5)
    assert list(result) == ["pavpu"]


def test_records_equal_sorting(class_batch, mean_kept):
    batch = class_batch((2, 6, 100, 100))
    metrics = measure(*batch)
    probs, targets, scores = labelled(*batch)
    labels, total = probs.argmax(axis=1), scores["total"]
    risk = mean_kept(labels != targets, total)
    assert metrics.risk_coverage("total").error == approx(risk, abs=5e-4)

    quality = metrics.quality()
    assert quality.accuracy == approx(1 - risk, abs=2e-3)
    for index in (9, 49, 89, 99):
        kept = np.argsort(total)[: round(quality.kept[index] * len(total))]
        expected = sk.jaccard_score(targets[kept], labels[kept], average="macro")
        assert quality.miou[index] == approx(expected, abs=2e-3)

    brier = np.square(probs - np.eye(6)[targets]).sum(axis=1)
    curve = metrics.sparsification("total")
    assert curve.removed == approx(np.arange(100) / 100)
    assert curve.error == approx(mean_kept(brier, total)[::-1] / brier.mean(), abs=2e-3)
    assert curve.oracle == approx(mean_kept(brier, brier)[::-1] / brier.mean(), abs=1e-4)

    table = metrics.class_table()
    assert table.iou == approx(sk.jaccard_score(targets, labels, average=None))
    assert table.accuracy == approx(sk.recall_score(targets, labels, average=None))
    assert table.frequency == approx(np.bincount(targets) / len(targets))
    assert table.uncertainty == approx([total[targets == c].mean() for c in range(6)], rel=1e-5)


def test_hand_computed_confidence_measures():
    metrics = measure(*binary([0.95, 0.95, 0.95, 0.6, 0.6], [1, 1, 0, 1, 0]), {})
    expected = {"acc_90": 2 / 3, "unc_90": 0.5, "freq_90": 0.6, "ece": 0.21, "pavpu": 0.6}
    assert {key: metrics.result()[key] for key in expected} == approx(expected)
    diagram = metrics.reliability()
    assert diagram.count.tolist() == [0, 0, 0, 0, 0, 0, 2, 0, 0, 3]
    assert diagram.accuracy[[6, 9]] == approx([0.5, 2 / 3])
    assert diagram.confidence[[6, 9]] == approx([0.6, 0.95])


def test_a_class_that_is_only_predicted_counts_in_miou_but_not_in_iou_90():
    result = measure(torch.eye(3)[[0, 0, 0, 1]], torch.zeros(4, dtype=torch.long), {}).result()
    assert (result["miou"], result["iou_90"], result["class_accuracy"]) == (0.375, 0.75, 0.75)
    assert math.isfinite(result["nll"])


def test_hand_computed_ause():
    probs, targets = binary([1.0] * 100, [1] * 50 + [0] * 50)
    scores = {"perfect": targets.float(), "reversed": 1.0 - targets, "constant": torch.zeros(100)}
    result = measure(probs, targets, scores).result()
    assert [result[f"ause_{name}"] for name in scores] == approx([0, 1.36634, 0.68317], abs=1e-5)
    assert [result[f"auroc_{name}"] for name in scores] == [1, 0, 0.5]


def test_aurc_is_the_mean_over_every_order_of_ties():
    wrong, score = np.array([0, 1, 0, 1, 1, 0]), np.array([1.0, 1, 2, 2, 2, 3])
    orders = [list(order) for order in itertools.permutations(range(6)) if (score[list(order)] == score).all()]
    expected = np.mean([wrong[order].cumsum() / np.arange(1, 7) for order in orders])
    result = measure(*binary([0.8] * 6, 1 - wrong), {"s": torch.tensor(score)}).result()
    assert result["aurc_s"] == approx(expected)


@pytest.mark.parametrize("shape", [(200, 3), (2, 3, 18, 21), (1, 3, 9, 8, 6)])
def test_pavpu_equals_a_loop_over_patches(shape, class_batch):
    probs, targets, _ = class_batch(shape)
    generator = torch.Generator().manual_seed(1)
    score = torch.rand(targets.shape, generator=generator)
    targets = torch.where(torch.rand(targets.shape, generator=generator) < 0.5, 0, targets)
    targets[0, ...][(slice(4),) * (targets.ndim - 1)] = IGNORE
    right, threshold = probs.argmax(dim=1) == targets, score[targets != IGNORE].mean()
    verdicts = []
    for image, *corner in itertools.product(range(shape[0]), *(range(0, size, 4) for size in shape[2:])):
        patch = (image, *(slice(start, start + 4) for start in corner))
        if (valid := targets[patch] != IGNORE).any():
            accurate = right[patch][valid].float().mean() >= 0.5
            verdicts.append(bool(accurate == (score[patch][valid].mean() <= threshold)))
    assert measure(probs, targets, {"s": score}).result()["pavpu"] == approx(np.mean(verdicts))


def test_image_sums(class_batch):
    probs, targets, scores = class_batch((3, 4, 20, 20))
    sums = ClassMetrics(4).update(probs, targets, scores)
    valid = targets != IGNORE
    wrong = valid & (probs.argmax(dim=1) != targets)
    maps = valid, wrong, wrong & (probs.amax(dim=1) > 0.9), valid * scores["total"]
    np.testing.assert_allclose(astuple(sums), [values.sum(dim=(1, 2)).numpy() for values in maps], rtol=1e-6)


@given(seed=st.integers(0, 1000), cuts=st.lists(st.integers(0, 6), min_size=2, max_size=2).map(sorted))
def test_split_and_merge_equals_one_pass(class_batch, seed, cuts):
    probs, targets, scores = class_batch((6, 3, 7, 9), seed)
    scores = {"total": scores["total"]}
    streamed, apart = ClassMetrics(3), ClassMetrics(3)
    for metrics, start, stop in zip((streamed, apart, streamed), (0, *cuts), (*cuts, 6), strict=True):
        metrics.update(probs[start:stop], targets[start:stop], {"total": scores["total"][start:stop]})
    merged = ClassMetrics(3).merge(streamed).merge(apart).merge(ClassMetrics(3))
    assert merged.result() == approx(measure(probs, targets, scores).result(), nan_ok=True)


def test_ignored_pixels_touch_nothing(class_batch):
    probs, targets, scores = class_batch((2, 4, 10, 10))
    expected = measure(probs, targets, scores).result()
    ignored = targets == IGNORE
    scores = {name: score.masked_fill(ignored, torch.inf) for name, score in scores.items()}
    metrics = measure(probs.masked_fill(ignored[:, None], torch.nan), targets, scores)
    sums = metrics.update(probs, torch.full_like(targets, IGNORE), scores)
    assert metrics.result() == expected
    assert not np.any(astuple(sums))


def test_only_what_is_undefined_is_nan():
    probs, targets = binary([1.0, 1.0], [1, 1])
    result = measure(probs, targets, {"s": torch.zeros(2)}).result()
    assert {key for key, value in result.items() if math.isnan(value)} == {"unc_90", "auroc_s", "aupr_s"}
    assert result["ece"] == result["ause_s"] == result["aurc_s"] == 0

    for empty in (ClassMetrics(2), measure(probs, torch.full((2,), IGNORE), {"s": torch.zeros(2)})):
        assert all(map(math.isnan, empty.result().values()))
        assert np.isnan(empty.quality().miou).all()


def test_layout_precision_and_known_labels_change_nothing(class_batch):
    probs, targets, scores = class_batch((2, 4, 10, 10))
    probs = probs.bfloat16().float()
    expected = approx(measure(probs, targets, scores).result(), abs=1e-6)
    confidence, labels = probs.max(dim=1)
    assert measure(probs, targets, scores, labels=labels, confidence=confidence).result() == expected
    assert measure(probs.contiguous(memory_format=torch.channels_last), targets, scores).result() == expected
    assert measure(probs.bfloat16().requires_grad_(), targets.short(), scores).result() == expected


@pytest.mark.parametrize("shape", [(4, 1000), (1, 150, 16, 16), (4, 1)])
def test_state_is_small_and_fixed(shape, class_batch):
    probs, targets, _ = class_batch(shape)
    metrics = measure(probs, targets, {"softmax": 1 - probs.amax(dim=1)})
    size = len(pickle.dumps(metrics))
    metrics.update(probs, targets, {"softmax": probs.amax(dim=1)})
    assert len(pickle.dumps(metrics)) == approx(size, abs=100)
    assert size < 25e6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"targets": torch.tensor([0, 255])}, "id 255 in targets; expected 0 to 1"),
        ({"targets": torch.tensor([-100, 1])}, "id -100 in targets"),
        ({"targets": torch.tensor([0.0, 1.0])}, "expected integer class ids"),
        ({"targets": torch.tensor([[0], [1]])}, r"targets of shape \(2, 1\)"),
        ({"probs": torch.full((2, 3), 1 / 3)}, r"expected \(batch, 2, ...\)"),
        ({"probs": torch.tensor([[4.0, -1], [0, 1]])}, "found 4 in probs"),
        ({"probs": torch.full((2, 2), torch.nan)}, "found nan in probs"),
        ({"scores": {"s": torch.tensor([-3.0, 1])}}, "found -3 in score 's'"),
        ({"scores": {"s": torch.tensor([torch.nan, 1])}}, "found nan in score 's'"),
        ({"scores": {"s": torch.ones(3)}}, "score 's' of shape"),
        ({"scores": {"t": torch.ones(2)}}, r"expected \['s'\]"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(change, message):
    probs, targets = binary([0.95, 0.6], [1, 0])
    good = {"probs": probs, "targets": targets, "scores": {"s": torch.tensor([-1e-7, 1])}}
    metrics = measure(**good)
    before = metrics.result()
    with pytest.raises(DubitoError, match=message):
        metrics.update(**good | change)
    assert metrics.result() == before


def test_mismatched_merge_and_unknown_score_are_refused():
    with pytest.raises(DubitoError, match="2 and 3 classes"):
        ClassMetrics(2).merge(ClassMetrics(3))
    with pytest.raises(DubitoError, match="no score is named 'risk'"):
        ClassMetrics(2).sparsification("risk")
