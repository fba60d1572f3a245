"""The contract of the object tasks, on each kind of detector."""

import copy
from functools import cache

import pytest
import torch
import transformers
from objects.scenes import discs
from torch import nn
from torch.testing import assert_close
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

import dubito
from dubito.core.boxes import box_iou
from dubito.engines.plain import PlainEngine
from dubito.models import EmbeddingFPN, GaussianYOLO
from dubito.models.yolo import box_loss
from dubito.nn import to_bayesian
from dubito.posteriors import POSTERIORS

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
SMALL = {"num_classes": 3, "min_size": 64, "max_size": 64}


def backbone():
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.Conv2d(8, 32, 2, 2))
    model.out_channels = 32
    return model


def two_stage(kind, **options):
    anchors, head = AnchorGenerator(((16, 32),), ((1.0,),)), detection.faster_rcnn.TwoMLPHead(32 * 49, 1024)
    return kind(backbone(), rpn_anchor_generator=anchors, box_head=head, rpn_post_nms_top_n_test=8, **SMALL, **options)


def mask_rcnn():
    predictor = detection.mask_rcnn.MaskRCNNPredictor(32, 8, 3)
    model = two_stage(detection.MaskRCNN, mask_head=nn.ReLU())
    model.roi_heads.mask_predictor = predictor
    return model


def retinanet():
    model = detection.RetinaNet(backbone(), anchor_generator=AnchorGenerator(((16,),), ((1.0,),)), **SMALL)
    # With torchvision's own start all scores tie, and rounding decides their order.
    for layer in model.head.classification_head.modules():
        if isinstance(layer, nn.Conv2d):
            nn.init.kaiming_normal_(layer.weight)
    return model


def detr(kind="Detr", **options):
    trunk = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 3}
    config = getattr(transformers, f"{kind}Config")(
        backbone_config=trunk, num_queries=5, num_labels=2, **sizes, **options
    )
    return getattr(transformers, f"{kind}ForObjectDetection")(config)


class Finished(nn.Module):
    """It gives what torchvision's own forward pass gives."""

    def __init__(self):
        super().__init__()
        self.inner = mask_rcnn()

    def forward(self, images):
        return self.inner(images)


MODELS = {
    "faster r-cnn": (lambda: two_stage(detection.FasterRCNN), {}),
    "mask r-cnn": (mask_rcnn, {}),
    "retinanet": (retinanet, {"min_score": 0.005}),
    "fcos": (lambda: detection.FCOS(backbone(), anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), **SMALL), {}),
    "ssd": (
        lambda: detection.ssd.SSD(
            backbone(), DefaultBoxGenerator([[2]]), (64, 64), 3, head=detection.ssd.SSDHead([32], [4], 3)
        ),
        {},
    ),
    "detr": (detr, {}),
    "detr without dropout": (lambda: detr(dropout=0.0), {}),
    "conditional detr": (lambda: detr("ConditionalDetr"), {"min_score": 0.001}),
    "yolo": (lambda: GaussianYOLO("test_resnet", 2, width=8), {"min_score": 0.0005, "max_objects": 20}),
    "embeddings": (lambda: EmbeddingFPN("test_resnet", width=8, detail=4), {}),
    "finished": (Finished, {"task": "instances", "classes": 3, "where": "inner.roi_heads.box_predictor"}),
}


@cache
def created(name, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return MODELS[name][0]().eval()


def wrapped(name, **options):
    return dubito.wrap(created(name), samples=4, **MODELS[name][1] | options)


def assert_same(first, second):
    """In any order: an untrained model's scores tie."""
    assert len(first.boxes) == len(second.boxes) > 0
    for name in ("boxes", "confidence", "box_std", "hybrid", "epistemic"):
        assert_close(*(getattr(each, name).sort(0).values for each in (first, second)), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_draws_differ_the_backbone_runs_once_and_fast_equals_plain(name):
    p, before = wrapped(name), copy.deepcopy(created(name).state_dict())
    out = p(IMAGES)
    assert out.epistemic.max() > 0 and out.batch_size == 2 and (out.probs.sum(1) <= 1 + 1e-5).all()
    assert (out.mask_patches is not None) == (p.task.name == "instances")
    assert_same(out, p.variant(engine=PlainEngine())(IMAGES))
    assert_same(out[1], p(IMAGES[1:]))
    passes, first = [], next(each for each in created(name).modules() if isinstance(each, nn.Conv2d))
    with first.register_forward_hook(lambda *_: passes.append(1)):
        p(IMAGES)
    assert len(passes) == 1 or name == "finished"
    assert_close(created(name).state_dict(), before)


@pytest.mark.parametrize("name", ["faster r-cnn", "mask r-cnn", "retinanet", "fcos", "ssd"])
def test_without_noise_the_best_detection_is_torchvisions_own(name):
    model = copy.deepcopy(created(name))
    model.score_thresh = 0.001
    with torch.no_grad():
        theirs = model(IMAGES[:1])[0]
    ours = wrapped(name).plain()(IMAGES[:1])
    assert ours.confidence[0] == pytest.approx(theirs["scores"][0].item(), rel=1e-4)
    assert box_iou(ours.boxes[0], theirs["boxes"][0]) > 0.999 and ours.labels[0] == theirs["labels"][0]
    if "masks" in theirs:
        assert (ours.masks[0] - theirs["masks"][0, 0]).abs().mean() < 0.03


def test_a_step_of_the_users_own_is_not_gone_around():
    model = copy.deepcopy(created("faster r-cnn"))
    usual = model.roi_heads.postprocess_detections
    model.roi_heads.postprocess_detections = lambda *given: [[one[:1] for one in part] for part in usual(*given)]
    assert len(dubito.wrap(model, "detection", "none", classes=3)(IMAGES).boxes) == 2


def test_detr_has_its_noise_in_the_last_two_decoder_layers():
    sites = {line.split(":")[0].strip()[:22] for line in wrapped("detr").explain(IMAGES).splitlines() if line[0] == " "}
    assert sites == {"model.decoder.layers.1", "model.decoder.layers.2"}


@pytest.mark.parametrize("name", ["mask r-cnn", "detr", "yolo", "embeddings"])
def test_fitted_it_survives_saving(name, tmp_path):
    p = wrapped(name)
    found = p.plain()(IMAGES)
    targets = [{"boxes": each.boxes[:3] + 0.2, "labels": each.labels[:3]} for each in (found[0], found[1])]
    p.fit([IMAGES.flip(3), IMAGES.flip(2)]).calibrate([(list(IMAGES), targets)]).save(tmp_path)
    loaded = dubito.load(tmp_path, model=created(name) if "r-cnn" in name else None)
    assert_same(loaded(IMAGES), p(IMAGES))
    assert_close(loaded(IMAGES).image_novelty, p(IMAGES).image_novelty, atol=1e-3, rtol=1e-3)
    assert dubito.evaluate(loaded, [(IMAGES, targets)], report=tmp_path / "report.html")["plain"]["map_50"] > 0
    first, second = p.stream([discs(0)[0]] * 2)
    assert first.boxes.equal(second.boxes)


@pytest.mark.parametrize("task", ["detection", "instances"])
@pytest.mark.parametrize("method", POSTERIORS)
def test_each_method_works_or_is_refused_with_the_reason(method, task):
    model = created("mask r-cnn")
    if method in ("dropout", "tta", "none"):
        assert len(dubito.wrap(model, task, method, 2)(IMAGES).boxes)
        return
    with pytest.raises(dubito.DubitoError, match="Latent layer" if method == "latent" else "learns from a likelihood"):
        dubito.wrap(model, task, method)


def test_ensembles_and_bayes_layers_need_no_likelihood():
    members = [created("faster r-cnn", seed) for seed in (0, 1)]
    alone = sum(dubito.wrap(each, method="none")(IMAGES).probs.sum() for each in members)
    assert dubito.wrap(members)(IMAGES).probs.sum() == pytest.approx(alone.item() / 2, rel=1e-3)
    assert dubito.wrap(to_bayesian(created("detr"), "bbox_predictor"), method="bbb")(IMAGES).box_std.min() > 0


def test_the_gaussian_box_loss_has_its_known_value_and_optimum():
    zeros, share = torch.zeros(1, 4), torch.tensor([0.25])
    assert box_loss(zeros, zeros + 0.5, zeros, share).item() == pytest.approx(0.79027, abs=1e-4)
    assert min((0.08, 0.1, 0.12), key=lambda std: box_loss(zeros, zeros + std, zeros + 0.1, share)) == 0.1


def test_what_cannot_be_done_is_refused(tmp_path):
    for attempt, message in (
        (lambda: wrapped("faster r-cnn", task="instances")(IMAGES), "gives no masks"),
        (lambda: wrapped("finished", classes=None)(IMAGES), "give classes="),
        (lambda: dubito.wrap(nn.Conv2d(3, 3, 1), "detection")(IMAGES), "needs logits and pred_boxes"),
        (lambda: dubito.export(wrapped("yolo"), tmp_path / "x.onnx", size=(64, 64)), "be exported|onnxruntime"),
        (lambda: list(wrapped("yolo").stream([discs(0)[0]] * 2, smooth="ema")), "not smoothed"),
        (lambda: wrapped("yolo")(IMAGES * torch.nan), "NaN"),
        (
            lambda: dubito.evaluate(wrapped("yolo"), [(IMAGES[:1], [{"boxes": [[0, 0, 5, 5]], "labels": [7]}])]),
            "labels from 7",
        ),
    ):
        with pytest.raises(dubito.DubitoError, match=message):
            attempt()
