import nets
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
from torch import nn
from torch.testing import assert_close
from worlds import blobs, labelled, oracle

import dubito
from dubito import DubitoError
from dubito.predictor.features import feature_hooks

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.mark.parametrize(("create", "task"), [(nets.segmenter, "segmentation"), (nets.classifier, "classification")])
@pytest.mark.parametrize("held_out", [True, False])
def test_the_threshold_keeps_its_false_alarm_rate(create, task, held_out):
    predictor = dubito.wrap(create(), task, samples=2)
    predictor.fit(blobs(400).split(100), blobs(400, 1).split(100) if held_out else None, false_alarm_rate=0.1)
    familiar, strange = predictor(blobs(1000, 2)), predictor(nets.images(20, 32, 32))
    assert familiar.novelty.shape == familiar.total.shape and familiar.image_novelty.shape == (1000,)
    assert familiar.unfamiliar.float().mean() == pytest.approx(0.1, abs=0.05)
    assert strange.unfamiliar.all()


def test_a_strange_patch_is_found_where_it_is():
    predictor, image = dubito.wrap(nets.segmenter(), "segmentation").fit([blobs(50)]), blobs(1, 1)
    image[:, 0, 8:16, 20:28] += 2
    out = predictor(image)
    assert out.novelty[0, 10:14, 22:26].min() > out.novelty[0, 20:].max()
    assert out.novelty.equal(predictor(image, seed=5).novelty)


@pytest.mark.parametrize(
    ("create", "expected"),
    [
        (lambda: timm.create_model("resnet10t", drop_rate=0.2), ["global_pool.flatten", "layer4", "layer3"]),
        (lambda: smp.FPN("resnet18", encoder_weights=None), ["decoder.merge", "encoder.layer4", "encoder.layer3"]),
        (lambda: timm.create_model("test_vit", img_size=128), ["fc_norm", "patch_embed.proj"]),
    ],
)
def test_features_come_from_before_the_dropout_and_from_the_encoder(create, expected):
    assert [hook.module for hook in feature_hooks(dubito.wrap(create()), nets.images(2, 128, 128))] == expected


def test_vectors_volumes_and_padded_images():
    volumes = nn.Sequential(nn.Conv3d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv3d(8, 3, 1))
    cases = [
        (nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 2)), "regression", torch.randn(20, 3)),
        (volumes, "segmentation", torch.randn(3, 1, 8, 8, 6)),
        (smp.FPN("resnet18", encoder_weights=None), "segmentation", nets.images(3, 50, 75)),
    ]
    for model, task, inputs in cases:
        predictor = dubito.wrap(model, task, samples=2).fit([inputs])
        out = predictor(inputs)
        assert out.novelty.shape == out.total.shape and out.novelty.isfinite().all()
        assert_close(out.image_novelty[:1], predictor(inputs[:1]).image_novelty, rtol=1e-2, atol=1e-3)


def test_the_feature_probe_learns_the_labels_not_the_decoder():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 8, 3, 2, 1), nn.Upsample(scale_factor=4), nn.Conv2d(8, 2, 1)]
    images = blobs(40, size=64)
    labels = images[:, 0].gt(0).long()
    predictor = dubito.wrap(nn.Sequential(*layers), "segmentation", "none").fit([(images, labels)])
    _, evidence = predictor.with_signals(
        call := predictor.start(images), predictor.summarise(call, predictor.draw(call)).result()
    )
    probs = predictor.signals[-1].probe_outputs(evidence)[:, :2]
    assert (probs.argmax(1) == labels[:, 2::4, 2::4]).float().mean() > 0.9
    val = [(-images, 1 - labels)]
    assert dubito.evaluate(predictor.calibrate(val), val)["auroc_risk"] > 0.9


def test_a_loader_may_reuse_its_buffer():
    batches, buffer = blobs(12).split(4), blobs(4)
    fitted = (dubito.wrap(nets.segmenter(), "segmentation").fit(each) for each in (batches, map(buffer.copy_, batches)))
    assert_close(*(each(blobs(2, 1)).novelty for each in fitted))


def test_fit_lowers_a_guessed_rate_that_does_harm():
    predictor = dubito.wrap(oracle(), "classification").fit(labelled(200), labelled(4000, seed=1, batch=1000))
    assert predictor.posterior.rate < 0.1 and "fit chose rate" in predictor.explain()
    assert dubito.wrap(oracle(), "classification", rate=0.3).fit(labelled(200)).posterior.rate == 0.3


@pytest.mark.parametrize(("loader", "message"), [([], "no batches"), ([blobs(1)], "one image"), (blobs(4), "list of")])
def test_bad_loaders(loader, message):
    with pytest.raises(DubitoError, match=message):
        dubito.wrap(nets.segmenter(), "segmentation").fit(loader)


def reader(*noise):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 32, 8), *noise, nn.ReLU(), nn.Flatten(), nn.Linear(32, 32), nn.Linear(32, 5))
    return dubito.wrap(model, "classification", "dropout" if noise else "none", samples=1)


def of_classes(classes, seed=0):
    looks = torch.randn(6, 1, 8, 8, generator=torch.Generator().manual_seed(9))
    return looks[classes] + 0.4 * torch.randn(len(classes), 1, 8, 8, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("noise", [(), (nn.Dropout(0.05),)])
def test_the_threshold_depends_on_neither_order_nor_batching(noise):
    train, fresh = of_classes(torch.arange(500) // 100), of_classes(torch.arange(1000) % 5, 1)
    by_class, shuffled = (reader(*noise).fit(each) for each in (train.split(100), train[torch.randperm(500)].split(71)))
    assert_close(by_class(fresh).image_novelty, shuffled(fresh).image_novelty, rtol=1e-3, atol=1e-4)
    assert by_class(fresh).unfamiliar.float().mean() == pytest.approx(0.05, abs=0.04)
    assert by_class(of_classes(torch.full([100], 5))).unfamiliar.float().mean() > 0.9


@pytest.mark.parametrize("has_ids", [True, False])
def test_frames_are_not_judged_by_their_neighbours(has_ids):
    def clips(count):
        starts, steps = torch.randn(2, count, 1, 1, 8, 8)
        return (starts + steps * torch.linspace(0, 0.5, 12).view(12, 1, 1, 1)).flatten(0, 1)

    predictor, order = reader(), torch.randperm(240)
    predictor.fit([dubito.Batch(clips(20)[order], clips=order // 12 if has_ids else None)])
    assert predictor(clips(100)).unfamiliar.float().mean() < 0.2


@pytest.mark.parametrize(("width", "place"), [(3, "train"), (3, "val"), (32, "val")])
def test_one_outlier_does_not_set_the_threshold(width, place):
    model = nn.Sequential(nn.Linear(3, width), nn.Linear(width, 2))
    data = {"train": torch.randn(30, 3) + 5, "val": torch.randn(20, 3) + 5}
    spoilt, fresh = data | {place: torch.cat([data[place], torch.full([1, 3], -1e4)])}, torch.randn(200, 3) + 5
    clean, found = (
        dubito.wrap(model, "regression", "none").fit([each["train"]], [each["val"]])(fresh).image_novelty.median()
        for each in (data, spoilt)
    )
    assert 0.4 < found / clean < 2.5
