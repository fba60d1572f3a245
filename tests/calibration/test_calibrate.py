import nets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from worlds import labelled, noisy_line, oracle

import dubito
from dubito import DubitoError
from dubito.calibration.conformal import Misses
from dubito.core.reservoir import Reservoir


def exact(task="classification", scale=1.0):
    return dubito.wrap(oracle(scale=scale, dense=task == "segmentation"), task, "none")


@pytest.mark.parametrize("scale", [0.5, 1, 3])
def test_scaled_logits_give_that_temperature(scale, quick_fits):
    assert exact(scale=scale).calibrate(labelled(5000)).calibration.temperature == pytest.approx(scale, rel=0.05)
    dense = exact("segmentation", scale).calibrate(labelled(12, (30, 30)))
    assert dense.calibration.temperature == pytest.approx(scale, rel=0.05)


def test_the_temperature_acts_inside_each_draw(quick_fits):
    predictor, data = dubito.wrap(oracle(scale=3), "classification", samples=8), labelled(500)
    before = predictor(data[0][0], draws=True).draws
    out = predictor.calibrate(iter(data))(data[0][0])
    tempered = (before.log() / predictor.calibration.temperature).softmax(2)
    assert_close(out.probs, tempered.mean(0))
    assert_close(out.aleatoric, torch.special.entr(tempered).sum(2).mean(0))
    first = predictor.calibration.temperature
    assert predictor.calibrate(data).calibration.temperature == first


def test_a_set_without_errors_does_not_make_it_certain(quick_fits):
    logits = labelled(20)[0][0]
    out = exact().calibrate([(logits, logits.argmax(1))])(logits)
    assert 0.8 < out.confidence.mean() < 0.99


def test_sets_cover_over_repeated_splits(quick_fits):
    images, targets = map(torch.cat, zip(*labelled(3000, seed=99), strict=True))
    covered = [
        exact(scale=2)
        .calibrate(labelled(99, seed=seed), coverage=0.9)(images)
        .sets[range(3000), targets]
        .float()
        .mean()
        for seed in range(40)
    ]
    assert np.mean(covered) == pytest.approx(0.9, abs=3 * 0.03 / 40**0.5)


def test_masks_and_pixel_sets_control_their_risk(quick_fits):
    ((images, targets),) = labelled(200, (12, 12), seed=99, batch=200)
    found = []
    for seed in range(10):
        out = exact("segmentation").calibrate(labelled(49, (12, 12), seed=seed), coverage=0.8)(images)
        recall = (out.mask(1) & (targets == 1)).sum((1, 2)) / (targets == 1).sum((1, 2))
        found.append([recall.mean(), out.sets.gather(1, targets[:, None]).float().mean()])
        assert out.covers(targets).equal(out.sets.gather(1, targets[:, None])[:, 0])
    assert np.mean(found, 0) == pytest.approx([0.816, 0.816], abs=0.015)  # 0.8 * (n + 1) / n


@given(st.integers(0, 99), st.integers(1, 60), st.sampled_from([0.5, 0.8, 0.9]))
def test_one_score_a_unit_is_the_split_conformal_quantile(seed, count, coverage):
    scores, misses = torch.randn(count, generator=torch.Generator().manual_seed(seed)), Misses()
    misses.add(scores, torch.zeros(count, dtype=torch.long), None)
    rank, (limit,) = int(np.ceil(round((count + 1) * coverage, 9))), misses.limits(coverage)
    assert limit is None if rank > count else 0 <= limit - scores.sort().values[rank - 1] < 0.005


def test_too_few_images_or_clips_are_refused(quick_fits):
    with pytest.raises(DubitoError, match="at least 9 independent images or clips, and there are 8"):
        exact("segmentation").calibrate(labelled(8, (40, 40)), coverage=0.9)
    clips = [dubito.Batch(*batch, clips=[number] * 50) for number, batch in enumerate(labelled(150))]
    with pytest.raises(DubitoError, match="there are 3"):
        exact().calibrate(clips, coverage=0.9)
    with pytest.raises(DubitoError, match="no conformal guarantee"):
        _ = exact().calibrate(clips)(clips[0].images).sets


def test_regression_without_a_head_gets_the_noise_variance():
    model = nn.Linear(2, 1, bias=False)
    model.weight.data = torch.tensor([[1.0, 0.0]])
    predictor = dubito.wrap(model, "regression", "none").calibrate(noisy_line(4000, lambda _: 0.5))
    assert predictor(torch.zeros(1, 2)).aleatoric.item() == pytest.approx(0.25, rel=0.07)


def test_a_variance_head_is_rescaled_and_its_intervals_cover():
    predictor = dubito.wrap(oracle(2), "regression", "none", outputs="mean_log_var")
    predictor.calibrate(noisy_line(4000, lambda std: 2 * std))
    assert predictor.calibration.scale[0] == pytest.approx(4, rel=0.07)
    metrics = dubito.evaluate(predictor, noisy_line(4000, lambda std: 2 * std, seed=1))
    assert metrics["conformal_coverage"] == pytest.approx(0.9, abs=0.02) and metrics["auce"] < 0.015


def test_risk_learns_errors_that_the_softmax_cannot_see():
    def with_a_bad_class(seed):
        flips = torch.Generator().manual_seed(seed + 100)
        return [
            (logits, targets.masked_fill((logits.argmax(1) == 0) & (torch.rand(len(logits), generator=flips) < 0.7), 1))
            for logits, targets in labelled(4000, seed=seed, batch=1000)
        ]

    predictor, test = exact().calibrate(with_a_bad_class(0)), with_a_bad_class(1)
    metrics = dubito.evaluate(predictor, test)
    assert metrics["auroc_risk"] > metrics["auroc_total"] + 0.08
    assert predictor(test[0][0]).risk.mean() == pytest.approx(1 - metrics["accuracy"], abs=0.03)


def test_risk_from_a_few_images_is_no_worse_than_the_softmax():
    metrics = dubito.evaluate(exact().calibrate(labelled(40)), labelled(4000, seed=1, batch=1000))
    assert metrics["auroc_risk"] > metrics["auroc_total"] - 0.01


def test_ignored_pixels_touch_nothing(quick_fits):
    ((images, targets),) = labelled(10, (8, 8))
    targets[:, :4] = targets[0] = 255
    other = images.clone()
    other[:, :, :4] *= -5
    first, second = (exact("segmentation").calibrate([(each, targets)]).calibration for each in (images, other))
    assert (first.temperature, first.set_limit) == (second.temperature, second.set_limit)
    with pytest.raises(DubitoError, match="Every target is ignored"):
        exact("segmentation").calibrate([(images[:1], targets[:1])])


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_all_that_is_learned_is_saved(task, tmp_path, quick_fits):
    images = nets.images(12)
    targets = images[:, 0].gt(0).long() if task == "segmentation" else images[:, :1].expand(-1, 4, -1, -1)
    predictor = dubito.wrap(nets.segmenter(), task, samples=4).fit([-images]).calibrate([(images, targets)])
    predictor.save(tmp_path)
    expected, found = predictor(images), dubito.load(tmp_path, model=nets.segmenter())(images)
    assert_close(found.scores(), expected.scores(), atol=0, rtol=0)
    assert found.covers(targets).equal(expected.covers(targets))
    changed = dubito.load(tmp_path, model=nets.segmenter(), rate=0.5)
    assert changed.calibration is None and changed.novelty is not None


def test_the_reservoir_is_even_and_keeps_order():
    reservoir = Reservoir(1000, np.random.default_rng(0))
    for rows in torch.arange(100_000).split(700):
        reservoir.add(rows)
    (kept,) = reservoir.columns()
    assert len(kept) == 1000 and kept.diff().min() > 0
    assert kept.float().mean() == pytest.approx(50_000, abs=3 * 28_868 / 1000**0.5)


def test_a_classifiers_mask_covers_its_rare_class(quick_fits):
    def rare(count):
        targets = (torch.rand(count) < 0.05).long()
        log_odds = 2 * (torch.randn(count) + 2 * targets) - 4.94
        return torch.stack([0 * log_odds, log_odds, log_odds * 0 - 30], 1), targets

    images, targets = rare(20_000)
    out = dubito.wrap(oracle(3), "classification", "none").calibrate([rare(4000)])(images)
    assert out.sets[targets == 1, 1].float().mean() < 0.5
    assert [out.mask(c)[targets == c].float().mean() for c in (0, 1)] == pytest.approx([0.9, 0.9], abs=0.06)
    with pytest.raises(DubitoError):
        out.mask(2)


@pytest.mark.parametrize("clip", [0, "", torch.tensor(0), np.int64(0)])
def test_any_id_makes_a_clip(clip, quick_fits):
    ((images, targets),) = labelled(20, (8, 8))
    batches = [dubito.Batch(images[half], targets[half], clips=[clip] * 10) for half in (slice(10), slice(10, 20))]
    predictor = dubito.wrap(oracle(dense=True), "segmentation", "none").fit([-images], batches)
    assert predictor.novelty.on_training_images
    with pytest.raises(DubitoError, match="there are 1"):
        predictor.calibrate(batches, coverage=0.9)
