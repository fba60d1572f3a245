"""Nothing is promised on images that the model may have trained on."""

import nets
import pytest
import torch
from torch.utils.data import DataLoader
from worlds import blobs, labelled, noisy_line, oracle

import dubito
from dubito import DubitoError

pytestmark = pytest.mark.usefixtures("quick_fits")

TRAIN, FRESH = labelled(200), labelled(200, seed=1)


def fitted(train=TRAIN, scale=1.0):
    return dubito.wrap(oracle(scale=scale), "classification", "none").fit(train)


def joined(batches, rows):
    return [tuple(torch.cat(parts)[rows] for parts in zip(*batches, strict=True))]


@pytest.mark.parametrize("val", [TRAIN, joined(TRAIN, range(199, 0, -3)), TRAIN[:1] + FRESH])
def test_training_images_give_no_coverage_and_no_risk(val):
    with pytest.warns(UserWarning, match="given to fit"):
        predictor = fitted().plain().calibrate(iter(val))
    assert predictor.calibration.coverage is None and predictor(FRESH[0][0]).risk is None
    assert "no coverage and no risk" in predictor.describe()
    with pytest.raises(DubitoError, match="calibrate on held-out images"):
        fitted().calibrate(val, coverage=0.9)


@pytest.mark.filterwarnings("ignore:.*given to fit")
def test_they_may_make_a_model_less_sure_but_never_surer():
    timid, bold = (fitted(scale=scale).calibrate(TRAIN).calibration for scale in (0.3, 3))
    assert timid.temperature == 1 and bold.temperature == pytest.approx(3, rel=0.2)
    data = noisy_line(200, lambda std: std / 3)
    predictor = dubito.wrap(oracle(2), "regression", "none", outputs="mean_log_var").fit(data).calibrate(data)
    assert predictor.calibration.scale == [1] and predictor.calibration.interval_stds is None


def test_a_promise_is_withdrawn_once_its_images_prove_to_be_the_training_images():
    predictor = dubito.wrap(oracle(), "classification", "none").calibrate(TRAIN)
    assert predictor.variant().fit(FRESH).calibration.coverage and predictor.fit(TRAIN).calibration.coverage is None


def test_the_training_images_are_known_after_loading(tmp_path):
    fitted().save(tmp_path)
    with pytest.raises(DubitoError, match="200 of the 200"):
        dubito.load(tmp_path, model=oracle()).calibrate(TRAIN, coverage=0.9)


def test_a_few_stray_copies_are_left_out():
    predictor, clean = fitted().calibrate(FRESH + joined(TRAIN, [3, 7])), fitted().calibrate(FRESH)
    assert predictor.calibration.set_limit == clean.calibration.set_limit and "left them out" in predictor.notes[-1]


def test_blank_images_and_rows_that_recur_by_chance_are_no_overlap():
    def coarse(batches):
        return [(logits.div(2).round(), targets) for logits, targets in batches]

    assert fitted(coarse(TRAIN)).calibrate(coarse(FRESH)).calibration.coverage
    train, val = (torch.cat([blobs(6, seed, 8), torch.zeros(6, 3, 8, 8)]) for seed in (0, 1))
    predictor = dubito.wrap(nets.classifier(), "classification", "none").fit([train], novelty=False)
    assert predictor.calibrate([(val, torch.arange(12) % 2)]).calibration.coverage


def test_a_loader_that_augments_is_known_again():
    def augmented(examples):
        images, targets = map(torch.stack, zip(*examples, strict=True))
        return images + 0.1 * torch.randn_like(images), targets

    loader = DataLoader(list(zip(*TRAIN[0], strict=True)), 25, collate_fn=augmented)
    with pytest.warns(UserWarning, match="given to fit"):
        assert fitted(loader).calibrate(loader).calibration.coverage is None


def test_training_images_as_val_do_not_set_the_novelty_threshold():
    twice = dubito.wrap(oracle(), "classification", "none").fit(TRAIN, TRAIN[:2])
    assert twice(FRESH[0][0]).image_novelty.equal(fitted()(FRESH[0][0]).image_novelty)
    assert twice.novelty.on_training_images and "cannot set the novelty threshold" in twice.notes[-1]
    assert not twice.fit(TRAIN, FRESH).novelty.on_training_images
