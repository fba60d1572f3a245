"""What the adapters read from a model, against what its own library does."""

import json

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from torch.testing import assert_close

import dubito
from dubito import adapters
from dubito.adapters.base import Hints


def photo(height=120, width=180):
    coarse = np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def assert_prepares(preprocess, image, expected):
    """To within two grey levels, which is how far resizers differ."""
    found = preprocess(np.asarray(image))[0]
    assert_close(found, expected, atol=2.01 / 255 / min(preprocess.std), rtol=0)


@pytest.mark.parametrize("shape", [(120, 180), (170, 101), (20, 30)])
@pytest.mark.parametrize(
    "settings",
    [
        {"crop_pct": 0.875, "interpolation": "bilinear"},
        {"crop_pct": 0.95, "test_input_size": (3, 96, 96), "mean": (0.5,) * 3, "std": (0.5,) * 3},
        {"crop_pct": 1.0, "crop_mode": "squash"},
        {"crop_pct": 0.9, "crop_mode": "squash"},
        {"crop_pct": 1.0, "crop_mode": "border"},
        {"crop_pct": 1.15},
        {"crop_pct": 1.0, "crop_mode": "squash", "input_size": (3, 64, 48)},
    ],
)
def test_timm(settings, shape):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"input_size": (3, 64, 64)} | settings)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_prepares(adapters.hints_of(model).preprocess, photo(*shape), transform(photo(*shape)))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["cat, puss", "dog", "cow"], ["cat", "dog", "cow"]),
        ({"2": "cow", "0": "cat"}, ["cat", "N/A", "cow"]),
        (["cat", "dog"], None),
    ],
)
def test_timm_labels(labels, names):
    model = timm.create_model("test_resnet", num_classes=3, pretrained_cfg_overlay={"label_names": labels})
    assert adapters.hints_of(model).class_names == names


@pytest.mark.parametrize("name", ["shufflenet_v2_x0_5", "mobilenet_v2", "efficientnet_b0", "lraspp_mobilenet_v3_large"])
def test_torchvision(name):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    hints = adapters.adapter("torchvision").create(name, False, None)[1]
    assert_prepares(hints.preprocess, photo(), weights.transforms()(photo()))
    assert hints.class_names == weights.meta["categories"]


def tiny_model(task="classification", **options):
    if task == "classification":
        config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], **options)
        return transformers.ResNetForImageClassification(config)
    config = transformers.SegformerConfig(depths=[1] * 4, hidden_sizes=[8, 8, 10, 8], decoder_hidden_size=8, **options)
    return transformers.SegformerForSemanticSegmentation(config)


def hints_with(processor, folder, model) -> Hints:
    processor.save_pretrained(folder)
    model.config.name_or_path = folder
    return adapters.hints_of(model)


BOX, SHORT, KEPT = {"height": 32, "width": 48}, {"shortest_edge": 40}, {"height": 32, "width": 32}
PROCESSORS = [
    ("ViT", {"size": BOX}),
    ("ViT", {"do_resize": False}),
    ("ViT", {"size": BOX, "do_normalize": False, "resample": 3}),
    ("ViT", {"size": BOX, "do_rescale": False, "image_mean": [120, 110, 100], "image_std": [50, 60, 70]}),
    ("ViT", {"size": BOX, "rescale_factor": 1 / 127.5, "image_mean": 1.0, "image_std": 1.0}),
    ("EfficientNet", {"size": BOX, "include_top": True}),
    ("EfficientNet", {"size": BOX, "rescale_factor": 1 / 127.5, "rescale_offset": True}),
    ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": KEPT}),
    ("MobileViT", {"size": SHORT, "crop_size": KEPT}),
    ("ConvNext", {"size": {"shortest_edge": 33}, "crop_pct": 0.825}),
    ("Bit", {"size": SHORT, "crop_size": KEPT}),
    ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}),
    ("ConvNext", {"size": {"shortest_edge": 384}, "crop_pct": 0.8}),
    ("PoolFormer", {"size": {"shortest_edge": 32}, "crop_size": KEPT, "crop_pct": 0.8}),
    ("Levit", {"size": {"shortest_edge": 28}, "crop_size": {"height": 28, "width": 28}}),
]
MAP_PROCESSORS = [
    ("Segformer", {"size": BOX, "do_reduce_labels": True}),
    ("DPT", {"size": {"height": 70, "width": 70}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
    ("MobileNetV2", {"size": SHORT, "do_center_crop": False}),
    ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 100}}),
    ("Detr", {"size": {"shortest_edge": 40, "longest_edge": 48}}),
]


@pytest.mark.parametrize(
    ("task", "kind", "settings"),
    [("classification", *each) for each in PROCESSORS] + [("segmentation", *each) for each in MAP_PROCESSORS],
)
def test_transformers(tmp_path, task, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    expected = processor(photo(), return_tensors="pt")["pixel_values"][0]
    assert_prepares(hints_with(processor, tmp_path, tiny_model(task)).preprocess, photo(), expected)


@pytest.mark.parametrize("shape", [(120, 180), (180, 90)])
@pytest.mark.parametrize(
    ("kind", "settings"), [("Donut", {}), ("Perceiver", {"crop_size": {"height": 64, "width": 64}})]
)
def test_processors_that_resize_in_other_steps(tmp_path, kind, settings, shape):
    size = {"height": 48, "width": 32 if kind == "Donut" else 48}
    processor = getattr(transformers, f"{kind}ImageProcessor")(size=size, **settings)
    preprocess = hints_with(processor, tmp_path, tiny_model()).preprocess
    expected = processor(photo(*shape), return_tensors="pt")["pixel_values"]
    assert (preprocess(np.asarray(photo(*shape))) - expected).abs().mean() * preprocess.std[0] < 0.02


@pytest.mark.parametrize(
    ("task", "kind", "settings"),
    [
        ("classification", "Donut", {"do_align_long_axis": True}),
        ("segmentation", "ZoeDepth", {"ensure_multiple_of": 8}),
    ],
)
def test_a_processor_that_is_not_followed_needs_a_size_for_files(tmp_path, task, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(size={"height": 48, "width": 32}, **settings)
    hints_with(processor, tmp_path, model := tiny_model(task))
    dubito.wrap(model, method="none")(torch.rand(1, 3, 32, 32))
    with pytest.raises(dubito.DubitoError, match=f"{kind}.*--size"):
        dubito.wrap(model, method="none").predict(photo())
    dubito.wrap(model, method="none", size=(32, 32)).predict(photo())


def test_independent_labels_get_a_sigmoid_each():
    model = tiny_model(num_labels=3, problem_type="multi_label_classification")
    mine = type("Mine", (type(model),), {"__module__": "mine"})(model.config)
    for given, task in [(model, None), (model, "classification"), (mine, "classification")]:
        assert dubito.wrap(given, task).task.name == "multilabel_classification"
    assert dubito.wrap(model, multilabel=False).task.name == "classification"
    with pytest.raises(dubito.DubitoError, match="only some of these models"):
        dubito.wrap([tiny_model(num_labels=3), model])
    assert (
        dubito.wrap(tiny_model(num_labels=1, problem_type="multi_label_classification")).task.name == "classification"
    )
    assert dubito.wrap(tiny_model(num_labels=1, problem_type="regression")).task.name == "regression"


@pytest.mark.parametrize(
    ("classes", "activation", "is_multilabel"), [(3, "sigmoid", True), (1, "sigmoid", False), (3, None, False)]
)
def test_an_smp_model_with_several_sigmoids_is_multilabel(classes, activation, is_multilabel):
    smp = pytest.importorskip("segmentation_models_pytorch")
    model = smp.Unet("tu-test_resnet", encoder_weights=None, classes=classes, activation=activation).eval()
    images = torch.randn(1, 3, 32, 32)
    out = dubito.wrap(model, method="none")(images)
    assert isinstance(out, dubito.MultiLabelPrediction) == is_multilabel
    assert not is_multilabel or torch.allclose(out.probs, model(images), atol=1e-5)


@pytest.mark.parametrize("task", [None, "segmentation", "instances"])
@pytest.mark.parametrize(
    "name",
    [
        "Mask2FormerForUniversalSegmentation",
        "MaskFormerForInstanceSegmentation",
        "EomtForUniversalSegmentation",
        "DetrForSegmentation",
    ],
)
def test_queries_are_no_classes(name, task):
    torch.nn.Module.__init__(model := object.__new__(type("Subclass", (getattr(transformers, name),), {})))
    with pytest.raises(dubito.DubitoError, match="queries are not classes"):
        dubito.wrap(model, task)


def test_a_grey_transformers_model(tmp_path):
    processor = transformers.ViTImageProcessor(size=BOX, image_mean=[0.3], image_std=[0.2])
    preprocess = hints_with(processor, tmp_path, tiny_model(num_channels=1)).preprocess
    assert (preprocess.mean, preprocess.std) == (pytest.approx([0.3]), pytest.approx([0.2]))


def test_a_timm_model_inside_transformers(tmp_path):
    settings = {"input_size": [3, 32, 32], "crop_pct": 0.8, "mean": [0.1] * 3, "std": [0.4] * 3}
    config = {"architecture": "test_resnet", "num_classes": 2, "pretrained_cfg": settings}
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = transformers.AutoModelForImageClassification.from_config(transformers.AutoConfig.from_pretrained(tmp_path))
    expected = transformers.AutoImageProcessor.from_pretrained(tmp_path)(photo())["pixel_values"][0]
    assert_prepares(adapters.hints_of(model).preprocess, photo(), expected)


def test_a_folder_without_a_processor_gets_the_usual_preprocessing(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    assert dubito.load(f"hf:{tmp_path}").preprocess.size is None


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        ({0: "car, auto", 1: "road, wet", 2: "road, dry"}, ["car", "road, wet", "road, dry"]),
        ({0: "cat", 2: "cow", 3: "dog"}, ["cat", "N/A", "cow"]),
        ({0: "LABEL_0", 1: "LABEL_1"}, None),
    ],
)
def test_transformers_labels_keep_their_index_and_stay_apart(labels, names):
    assert adapters.hints_of(tiny_model(id2label=labels)).class_names == names


def test_a_transformers_detector_may_find_nothing():
    trunk = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8, "encoder_layers": 1, "decoder_layers": 1}
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(backbone_config=trunk, num_queries=3, **sizes))
    with torch.no_grad():
        model.class_labels_classifier.bias[-1] = 50
    assert dubito.wrap(model, samples=3).predict(photo()).boxes.shape == (0, 4)


def test_the_numbering_of_labels_comes_from_the_library_and_is_saved(tmp_path):
    tiny_model("segmentation").save_pretrained(tmp_path / "hf")
    transformers.SegformerImageProcessor(do_reduce_labels=True).save_pretrained(tmp_path / "hf")
    dubito.load(f"hf:{tmp_path / 'hf'}").save(tmp_path / "saved")
    assert dubito.load(tmp_path / "saved").label_numbering == "reduced"
    assert dubito.load(tmp_path / "saved", label_numbering="usual").label_numbering is None
    assert dubito.wrap(timm.create_model("test_resnet")).label_numbering == "natural"
    with pytest.raises(dubito.DubitoError, match="usual, natural, reduced"):
        dubito.wrap(tiny_model(), label_numbering="sorted")
