import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_curve
from torch.testing import assert_close

import dubito
from dubito.calibration.mixing import Weights, chance_loss, chosen_weights
from dubito.calibration.provoking import provoked
from dubito.core.boxes import coverage_of
from dubito.core.levels import Levels
from dubito.data.preprocess import IMAGENET_MEAN, IMAGENET_STD, Preprocess
from dubito.metrics import ScoreHistogram
from dubito.signals.observer.bank import Bank
from dubito.signals.observer.encoder import MOST_PATCHES, Encoder
from dubito.signals.observer.slices import Slicing

SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
OF_TRANSFORMERS = {
    "vit": SMALL | {"image_size": 32},
    "dinov2_with_registers": SMALL,
    "clip": {"vision_config": SMALL | {"image_size": 32, "patch_size": 16}, "text_config": SMALL},
    "resnet": {"hidden_sizes": [8] * 4, "depths": [1] * 4, "embedding_size": 8},
    "swin": {"embed_dim": 8, "depths": [1] * 4, "num_heads": [1] * 4, "window_size": 2},
}


@pytest.mark.parametrize("name", [*OF_TRANSFORMERS, "test_vit", "test_resnet", "test_convnext"])
def test_encoders_of_both_libraries_give_features_that_lie_over_the_picture(name, tmp_path):
    if name in OF_TRANSFORMERS:
        config = transformers.AutoConfig.for_model(name, **OF_TRANSFORMERS[name])
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path)
    else:
        timm.models.save_for_hf(timm.create_model(name), tmp_path, safe_serialization=True)
    encoder, pictures, state = (
        Encoder.named(tmp_path, 150),
        torch.rand(1, 3, 60, 120).repeat(2, 1, 1, 1),
        torch.get_rng_state,
    )
    pictures[1, :, 40:, 100:], before = torch.tensor([1.0, 0, 0]).view(3, 1, 1), state()
    found = encoder(pictures)
    assert found.patches.shape[:3] == (2, *encoder.grid_for((60, 120), None)) and len(found.whole) == 2
    change = (found.deepest[0] - found.deepest[1]).norm(dim=-1)
    assert change[-2:, -2:].mean() > 2 * change[:, :4].mean() and state().equal(before)


def test_the_features_are_those_of_the_library(encoder_folder):
    pictures = torch.rand(2, 3, 32, 48)
    pixels = Preprocess().normalise(pictures)
    tokens = transformers.AutoModel.from_pretrained(encoder_folder)(pixels).last_hidden_state
    found = Encoder.named(encoder_folder, 1)(pictures)
    assert_close(found.deepest.flatten(1, 2), tokens[:, 1:])
    assert_close(found.whole, torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1))


@given(st.integers(1, 9000), st.integers(1, 9000))
def test_the_number_of_patches_is_bounded(encoder_folder, height, width):
    assert 1 <= np.prod(Encoder.named(encoder_folder, 144).grid_for((height, width), None)) <= 3 * MOST_PATCHES


@pytest.mark.parametrize(
    "normalised", [Preprocess().normalise, lambda x: x, lambda x: 2 * x - 1, lambda x: 255 * x], ids=range(4)
)
def test_the_picture_is_recovered_however_the_loader_normalised_it(normalised):
    images = normalised(pictures := torch.rand(4, 3, 32, 32))
    assert_close(Levels.of([images], IMAGENET_MEAN, IMAGENET_STD, False).rgb(images), pictures, atol=0.01, rtol=0)


@given(st.sampled_from([(1, 1, 1), (3, 5, 40), (4, 16, 16), (1, 3, 9, 9)]), st.integers(0, 99))
def test_provoked_images_keep_their_shape_and_range_and_follow_the_seed(shape, seed):
    images, levels = torch.rand(3, *shape) * 2 - 1, Levels([0.5] * shape[0], [0.5] * shape[0])
    first, second = (provoked(images, levels, np.random.default_rng(seed)) for _ in range(2))
    assert first.shape == images.shape and first.abs().max() <= 1 + 1e-6 and first.equal(second)


@given(st.permutations([8, 12, 20]))
def test_slices_go_back_to_where_they_were_cut(size):
    slicing, volume = Slicing(size), torch.rand(2, 3, *size)
    assert list(slicing.cut(volume).shape) == [4, 3, *slicing.picture_size]
    assert slicing.joined(slicing.cut(volume)).equal(volume.index_select(2 + size.index(8), torch.tensor([2, 6])))


def test_a_bank_gives_cosine_distances():
    bank = Bank.fitted(torch.eye(3)[:2].repeat(80, 1) * 5)
    assert_close(bank.distances(torch.tensor([[2.0, 0, 0], [0, 0, 1], [1, 0, 1]])), torch.tensor([0, 1, 1 - 0.5**0.5]))


def test_a_box_covers_shares_of_rows_and_columns():
    down, across = coverage_of(torch.tensor([[0.125, 0.0, 0.75, 0.25]]), (2, 4))
    assert (down.tolist(), across.tolist()) == ([[0.5, 0]], [[0.5, 1, 1, 0]])


@pytest.mark.parametrize("share", [0.0, 0.5, 0.9])
def test_the_weight_is_that_of_the_true_mix(share):
    own, other = torch.rand(2, 20_000)
    wrong, is_provoked = own.lerp(other, share).bernoulli(), torch.arange(20_000) % 2 == 0
    found = chosen_weights(lambda weight: own.lerp(other, weight).logit(1e-6), wrong, is_provoked, chance_loss, 20_000)
    assert found == Weights(share, share)


def test_average_precision_and_fpr95_are_those_of_scikit_learn():
    marks = torch.randint(-1, 2, (3000,))
    scores = ((torch.randn(3000) + 1.5 * marks) * 8).round().div(8).exp()
    (histogram := ScoreHistogram()).update(scores, marks)
    false, true, _ = roc_curve(marks[marks >= 0], scores[marks >= 0], drop_intermediate=False)
    assert histogram.detection()["fpr95"] == pytest.approx(false[(true >= 0.95).argmax()])
    assert histogram.detection()["ap"] == pytest.approx(average_precision_score(marks[marks >= 0], scores[marks >= 0]))


@pytest.mark.parametrize(("mark", "message"), [(255, "No target marks an anomaly"), (2, "targets hold 2")])
def test_anomaly_masks_that_would_be_misread_are_refused(mark, message):
    predictor = dubito.wrap(torch.nn.Sequential(torch.nn.Conv2d(3, 2, 1)), "segmentation").fit([torch.rand(8, 3, 8, 8)])
    with pytest.raises(dubito.DubitoError, match=message):
        dubito.evaluate(predictor, [(torch.rand(1, 3, 8, 8), mark * torch.eye(8)[None].long())], anomalies=True)
