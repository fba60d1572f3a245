"""The observer, on models that are blind to a colour which decides the truth, and which an encoder can see."""

import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.metrics import ScoreHistogram
from dubito.predictor.saving import fingerprint_of
from dubito.signals.observer import encoder_files
from dubito.signals.observer.encoder import Encoder

pytestmark = pytest.mark.usefixtures("small_observers")
UNIT = {"mean": (0, 0, 0), "std": (1, 1, 1)}


class Blind(nn.Module):
    """It reads red alone. Its hidden layer holds the blue too, for a taught head to find."""

    def __init__(self, outputs, pools=False, axes=2):
        super().__init__()
        layer = (nn.Conv2d, nn.Conv3d)[axes - 2]
        self.trunk, self.head, self.pools = layer(3, 3, 1), layer(3, outputs, 1), pools
        self.trunk.weight.data, self.trunk.bias.data = torch.eye(3).view_as(self.trunk.weight), torch.full([3], -0.5)
        self.head.weight.data.zero_()
        self.head.weight.data[-1, 0] = 12
        self.head.bias.data.zero_()

    def forward(self, images):
        features = self.trunk(images)
        return self.head(features.mean((2, 3), keepdim=True)).flatten(1) if self.pools else self.head(features)


def pictures(count, seed, cells=(3, 3), size=(24, 24)):
    colours = torch.rand(count, 3, *cells, generator=torch.Generator().manual_seed(seed))
    return F.interpolate(colours, size)


def truth(kind, images):
    """Strong blue turns the answer round."""
    images = images if "map" in kind else images.mean((2, 3))
    red, blue = images[:, 0] - 0.5, images[:, 2] > 0.75
    if "values" in kind:
        return (12 * red + 4 * blue)[:, None]
    labels = ((red > 0) ^ blue).long()
    return torch.stack([torch.zeros_like(labels), labels], 1)[:, 1:] if "labels" in kind else labels


def data(kind, seed, count=None):
    shape = (
        {"cells": (2, 3, 3), "size": (8, 24, 24)} if "volume" in kind else {} if "map" in kind else {"cells": (1, 1)}
    )
    images = pictures(count or (24 if "map" in kind else 200), seed, **shape)
    return [(part, truth(kind, part)) for part in images.split(50)]


KINDS = {
    "classes": ("classification", 2),
    "map of classes": ("segmentation", 2),
    "labels": ("multilabel_classification", 1),
    "map of labels": ("multilabel_segmentation", 1),
    "values": ("regression", 1),
    "map of values": ("regression", 1),
    "volume map": ("segmentation", 2),
}


def model_for(kind):
    return Blind(KINDS[kind][1], "map" not in kind, 3 if "volume" in kind else 2).eval()


def observed(kind, encoder, model=None, **options):
    predictor = dubito.wrap(model or model_for(kind), KINDS[kind][0], "none", **UNIT)
    return predictor.fit(data(kind, 0), observer=encoder, **options).calibrate(data(kind, 1))


def auroc(scores, positive):
    histogram = ScoreHistogram()
    histogram.update(scores, positive.long())
    return histogram.result()["auroc"]


def finds_errors(predictor, kind):
    images, targets = map(torch.cat, zip(*data(kind, 2), strict=True))
    out = predictor(images)
    wrong = (out.mean - targets).abs() > 2 if "values" in kind else out.labels != targets
    return auroc(out.total if out.risk is None else out.risk, wrong)


@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_errors_that_the_model_cannot_and_so_does_its_student(kind, encoder_folder, tmp_path):
    predictor = observed(kind, encoder_folder)
    assert finds_errors(predictor.plain(), kind) < 0.65
    assert finds_errors(predictor, kind) > 0.85 and finds_errors(predictor.with_observer(False), kind) > 0.75
    images = data(kind, 3, count=3)[0][0]
    assert_close(predictor(images).risk[1:2], predictor(images[1:2]).risk, atol=1e-4, rtol=1e-3)
    predictor.save(tmp_path)
    for is_on in (None, True, False):
        opened, expected = (
            dubito.load(tmp_path, model_for(kind), observer=is_on),
            predictor.with_observer(is_on is not False),
        )
        assert_close(opened(images).scores(), expected(images).scores())
    assert fingerprint_of(predictor) != fingerprint_of(predictor.with_observer(False))


def test_the_risk_of_a_regression_is_its_expected_error(encoder_folder):
    ((images, targets),) = data("map of values", 2)
    out = observed("map of values", encoder_folder)(images)
    assert out.risk.mean() == pytest.approx((out.mean - targets).abs().mean(), rel=0.25)


def test_the_one_pass_form_never_runs_the_encoder(encoder_folder, monkeypatch, tmp_path):
    observed("map of classes", encoder_folder).save(tmp_path)
    monkeypatch.setattr(Encoder, "module", lambda *_: pytest.fail("the encoder was built"))
    out = dubito.load(tmp_path, model_for("map of classes"), observer=False)(pictures(1, 5))
    assert out.risk.shape == out.novelty.shape == (1, 24, 24)


def test_an_observer_that_does_not_help_gets_no_weight_and_the_verdict_says_so(encoder_folder, tmp_path):
    def fine(seed):
        """Each pixel has a label of its own, which no patch can tell."""
        images = pictures(24, seed, cells=(96, 96), size=(96, 96))
        return [(images, (images[:, 0] + 0.1 * torch.randn(24, 96, 96) > 0.5).long())]

    predictor = dubito.wrap(model_for("map of classes"), "segmentation", "none", **UNIT)
    predictor.fit(fine(0), observer=encoder_folder).calibrate(fine(1))
    assert "observer" not in predictor.calibration_in_use.risk.inputs and "no weight" in predictor.notes[-1]
    result = dubito.evaluate(predictor, fine(2), report=tmp_path / "report.html")
    assert "no weight" in result["verdict"][-1] and result["auroc_risk"] > result["plain"]["auroc_softmax"] - 0.005


def grey(count, seed):
    return pictures(count, seed)[:, :1].expand(-1, 3, -1, -1).contiguous()


def with_spot(images):
    images, marks = images.clone(), torch.zeros(len(images), 24, 24).long()
    images[:, :, 8:12, 12:16], marks[:, 8:12, 12:16] = torch.tensor([0.9, 1, 0]).view(3, 1, 1), 1
    return images, marks


def test_a_small_unknown_thing_is_found_without_the_models_insides_and_few_alarms_are_false(encoder_folder):
    predictor = dubito.wrap(model_for("map of classes"), "segmentation", "none", **UNIT)
    predictor.fit([grey(60, 0)], [grey(100, 1)], observer=encoder_folder, novelty=False, false_alarm_rate=0.1)
    assert not predictor.hooks and predictor(grey(300, 2)).unfamiliar.float().mean() < 0.18
    familiar = grey(20, 3), torch.zeros(20, 24, 24).long()
    result = dubito.evaluate(predictor, [with_spot(grey(20, 4)), familiar], anomalies=True)
    assert result["ap"] > 0.6 > 0.1 > result["plain"]["ap"] and result["fpr95"] < 0.1 and result["image_auroc"] > 0.95


def test_a_torchscript_model_gets_an_observer(encoder_folder, torchscript):
    predictor = observed("map of classes", encoder_folder, torch.jit.script(model_for("map of classes")))
    assert (
        finds_errors(predictor, "map of classes") > 0.85 and predictor.with_observer(False)(grey(1, 0)).novelty is None
    )


class Quarters(nn.Module):
    """It finds an object in each quarter of the image that is red."""

    def __init__(self):
        super().__init__()
        self.pool = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AvgPool2d(12))
        self.pool[0].weight.data = torch.eye(3).view(3, 3, 1, 1)
        self.register_buffer("boxes", torch.tensor([[x, y, x + 12, y + 12] for y in (0, 12) for x in (0, 12)]).float())

    def forward(self, images):
        red = self.pool(images)[:, 0].flatten(1)
        return {"boxes": self.boxes.expand(len(images), 4, 4), "probs": (12 * (red - 0.5)).sigmoid()[..., None]}


def test_a_detector_gets_risk_and_novelty_for_each_box_and_noise_is_unfamiliar(encoder_folder):
    def scenes(seed):
        images = pictures(80, seed, cells=(2, 2))
        are_there = ((images[:, 0] > 0.5) & (images[:, 2] < 0.6))[:, ::12, ::12].flatten(1)
        return [(images, [{"boxes": Quarters().boxes[each], "labels": [0] * int(each.sum())} for each in are_there])]

    predictor = dubito.wrap(Quarters(), "detection", "none", **UNIT).fit(scenes(0), observer=encoder_folder)
    result = dubito.evaluate(predictor.calibrate(scenes(1)), scenes(2))
    assert result["auroc_risk"] > 0.9 > result["auroc_confidence"] + 0.05
    out = predictor(torch.rand(4, 3, 24, 24))
    assert out.unfamiliar.all() and out.novelty.shape == out.risk.shape == out.support.shape


def test_the_risk_rises_towards_the_observers_doubt_on_unfamiliar_images(encoder_folder):
    predictor, images = observed("classes", encoder_folder), data("classes", 2)[0][0]
    prediction, evidence = predictor.with_evidence(images)
    weight = predictor.calibration_in_use.risk.unfamiliar_weight
    agreement = evidence.observation.answers.gather(1, prediction.labels[:, None])[:, 0]
    usual, strange = (
        predictor.calibrated(prediction.with_added(image_novelty=torch.full([50], level)), evidence).risk
        for level in (0.5, 2.0)
    )
    assert weight >= 0.5 and (strange > usual).any()
    assert_close(strange, usual.maximum(1 - prediction.confidence.lerp(agreement, weight)))


def test_in_video_it_looks_at_key_frames_and_follows_the_flow(encoder_folder, monkeypatch):
    predictor, looks, look = observed("map of classes", encoder_folder), [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda *arguments: looks.append(1) or look(*arguments))
    scene = F.interpolate(pictures(1, 7, (4, 12), (4, 12)), (48, 144), mode="bilinear")
    frames = [(scene[0, :, :, 2 * step :][..., :64] * 255).byte().permute(1, 2, 0).numpy() for step in range(16)]
    last = list(predictor.stream(frames, fps=30, flow=lambda *_: np.full((48, 64, 2), (2.0, 0.0))))[-1]
    assert len(looks) == 2
    fresh, stale = (predictor.predict(frames[index]).risk[..., :48] for index in (15, 8))
    assert (last.risk[..., :48] - fresh).abs().mean() < 0.6 * (stale - fresh).abs().mean()


@pytest.mark.parametrize(("kind", "is_on"), [("map of classes", True), ("map of classes", False), ("values", True)])
def test_it_exports(kind, is_on, encoder_folder, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    predictor, images = observed(kind, encoder_folder).with_observer(is_on), data(kind, 4, count=1)[0][0]
    names = dubito.export(predictor, tmp_path / "model.onnx", size=(24, 24))
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    for name in ("risk", "novelty", "image_novelty"):
        assert_close(torch.from_numpy(found[names.index(name)]), getattr(predictor(images), name), atol=2e-3, rtol=2e-3)


@pytest.fixture
def hub(encoder_folder, monkeypatch, tmp_path):
    """Serves the tiny encoder under any name, until its folder is removed."""
    shutil.copytree(encoder_folder, folder := tmp_path / "hub" / tmp_path.name)
    (folder / "preprocessor_config.json").write_text('{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.2, 0.2, 0.2]}')
    folder.joinpath("asked").touch()

    def download(repository, name, revision=None):
        with (folder / "asked").open("a") as log:
            print(revision, file=log)
        return str(folder / name)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    return folder


def test_a_folder_records_the_encoder_and_can_hold_it_for_a_machine_with_no_network(hub, monkeypatch, tmp_path):
    predictor, images = observed("classes", True), data("classes", 2)[0][0]
    assert (hub / "asked").read_text().split()[0] == encoder_files._PINNED["facebook/dinov2-small"]
    assert (predictor.observer.teacher.encoder.revision, predictor.observer.teacher.encoder.std[0]) == (hub.name, 0.2)
    expected = predictor(images).risk
    predictor.save(tmp_path / "named")
    predictor.save(tmp_path / "whole", encoder=True)
    shutil.rmtree(hub)
    monkeypatch.setattr("dubito.signals.observer.encoder._LOADED", {})
    assert_close(dubito.load(tmp_path / "whole", model_for("classes"))(images).risk, expected)
    assert dubito.load(tmp_path / "named", model_for("classes"), observer=False)(images).risk is not None
    with pytest.raises(dubito.DubitoError, match=r"Cannot download .*facebook/dinov2-small.*encoder=True"):
        dubito.load(tmp_path / "named", model_for("classes"))


def test_fitting_again_keeps_or_drops_what_still_holds(encoder_folder):
    predictor, images = observed("classes", encoder_folder), data("classes", 2)[0][0]
    one_pass = predictor.with_observer(False).fit(data("classes", 5))
    assert not one_pass.observer.is_on and one_pass.observer.threshold is None and one_pass(images).risk is not None
    assert "serves only the risk" in one_pass.notes[-1]
    predictor.fit(data("classes", 5))
    assert predictor.observer.is_on and predictor.calibration is None and "calibrate again" in predictor.notes[-1]
    assert predictor.fit(data("classes", 5), observer=False).observer is None


def test_each_training_image_is_encoded_once_and_their_number_is_bounded(encoder_folder, monkeypatch):
    seen, look = [], Encoder.__call__
    monkeypatch.setattr(Encoder, "__call__", lambda own, given, **more: seen.append(len(given)) or look(own, given))
    monkeypatch.setattr("dubito.signals.observer.learner._PATCHES_KEPT", 36 * 30)
    predictor = dubito.wrap(model_for("map of classes"), "segmentation", "none", **UNIT)
    predictor.fit(iter(data("map of classes", 0, count=200)), observer=encoder_folder, novelty=False)
    assert sum(seen) == 1 + 30  # the first is a trial


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"observer": "no_such_model"}, "no folder and no pretrained model"),
        ({"observer": "./nowhere"}, "has no config.json"),
        ({"observer": 3}, "observer is 3"),
        ({"unlabelled": [torch.rand(1, 3, 24, 24)]}, "give observer=True"),
    ],
)
def test_bad_options_are_refused_and_change_nothing(options, message):
    predictor = dubito.wrap(model_for("classes"), "classification", "none")
    with pytest.raises(dubito.DubitoError, match=message):
        predictor.fit(data("classes", 0), **options)
    assert not predictor.is_fitted
    with pytest.raises(dubito.DubitoError, match="has no observer"):
        dubito.load(model_for("classes"), task="classification", observer=True)


def test_a_threshold_from_few_training_images_keeps_its_promise(encoder_folder):
    predictor = dubito.wrap(model_for("classes"), "classification", "none", **UNIT)
    rates = [
        predictor.fit([pictures(20, seed)], observer=encoder_folder, novelty=False)(pictures(100, 9)).unfamiliar
        for seed in range(5)
    ]
    assert torch.cat(rates).float().mean() < 0.15
