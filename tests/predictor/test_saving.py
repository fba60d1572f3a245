import copy
import json

import nets
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torchvision
import transformers
from torch import nn

import dubito
from dubito import DubitoError


def tiny_segformer():
    config = transformers.SegformerConfig(
        num_labels=3, depths=[1] * 4, hidden_sizes=[8, 8, 10, 8], decoder_hidden_size=8
    )
    return transformers.SegformerForSemanticSegmentation(config)


@pytest.fixture
def saved(tmp_path):
    predictor = dubito.wrap(
        nets.segmenter(), "segmentation", samples=5, rate=0.2, size=(8, 9), class_names=list("abcd")
    )
    predictor.save(tmp_path)
    return predictor


def assert_same(first, second):
    images = nets.images(1, 64, 64)
    assert first(images).probs.equal(second(images).probs)


def test_a_home_made_model_comes_back_whole(saved, tmp_path):
    blank = nets.segmenter()
    nn.init.zeros_(blank[0].weight)
    loaded = dubito.load(tmp_path, model=blank)
    assert_same(saved, loaded)
    assert (loaded.class_names, list(loaded.preprocess.size)) == (list("abcd"), [8, 9])
    assert not blank[0].weight.any()
    assert dubito.load(tmp_path, model=blank, method="none").samples == 1


@pytest.mark.parametrize(
    "create",
    [
        lambda: timm.create_model("resnet10t", num_classes=7, drop_rate=0.2),
        lambda: smp.FPN("mobilenet_v2", encoder_weights=None, classes=3),
        lambda: timm.create_model("test_vit", img_size=64, drop_path_rate=0.1),
        tiny_segformer,
    ],
)
def test_library_architectures_are_rebuilt(create, tmp_path):
    predictor = dubito.wrap(create(), samples=3)
    predictor(nets.images(1, 64, 64))
    predictor.save(tmp_path)
    assert_same(predictor, dubito.load(tmp_path))


def test_an_edited_library_model_is_not_rebuilt_wrongly(tmp_path):
    model = timm.create_model("resnet10t")
    model.act1 = nn.GELU()
    dubito.wrap(model).save(tmp_path)
    with pytest.raises(DubitoError, match="pass it with model="):
        dubito.load(tmp_path)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_model_with_weight_norm_loads(tmp_path):
    model = nets.segmenter()
    nn.utils.weight_norm(model[0])
    predictor = dubito.wrap(model, "segmentation")
    predictor.save(tmp_path)
    assert_same(predictor, dubito.load(tmp_path, model=model))


def test_saving_again_replaces_the_earlier_save(saved, tmp_path):
    saved.model[0].weight.data += 1
    saved.save(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert_same(saved, dubito.load(tmp_path, model=nets.segmenter()))


def test_a_failed_save_leaves_the_earlier_one(saved, tmp_path, monkeypatch):
    syncs = iter([None])
    monkeypatch.setattr("os.fsync", lambda _: next(syncs))
    with pytest.raises(StopIteration):
        dubito.wrap(nets.classifier(), "classification").save(tmp_path)
    assert_same(saved, dubito.load(tmp_path, model=nets.segmenter()))


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


def edit(folder, **changes):
    (folder / "dubito.json").write_text(json.dumps(json.loads((folder / "dubito.json").read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: flip_a_byte(next(folder.glob("*.safetensors"))), "checksum"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), "damaged"),
        (lambda folder: (folder / "dubito.json").write_text("{"), "damaged"),
        (lambda folder: (folder / "dubito.json").unlink(), "not a saved predictor"),
        (lambda folder: edit(folder, task=None), "damaged"),
        (lambda folder: edit(folder, version=99), "upgrade dubito"),
    ],
)
def test_damage_is_named(saved, tmp_path, damage, message):
    damage(tmp_path)
    with pytest.raises(DubitoError, match=message):
        dubito.load(tmp_path, model=nets.segmenter())


def test_a_saved_folder_cannot_name_code(saved, tmp_path):
    edit(tmp_path, architecture={"library": "os", "config": {}})
    with pytest.raises(DubitoError, match="damaged"):
        dubito.load(tmp_path)


def test_the_wrong_architecture_is_named(saved, tmp_path):
    with pytest.raises(DubitoError, match=r"4.weight is \(4, 12, 1, 1\), not \(9, 12, 1, 1\)"):
        dubito.load(tmp_path, model=nets.segmenter(9))


@pytest.mark.parametrize(
    ("name", "create"),
    [
        ("torchvision:shufflenet_v2_x0_5", lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=3)),
        ("timm:resnet10t", lambda: timm.create_model("resnet10t", num_classes=3)),
    ],
)
def test_a_library_name_with_a_training_checkpoint(name, create, tmp_path):
    model = create()
    torch.save({"epoch": 3, "state_dict": nn.DataParallel(model).state_dict()}, tmp_path / "last.ckpt")
    loaded = dubito.load(name, weights=tmp_path / "last.ckpt", num_classes=3, samples=3)
    assert_same(dubito.wrap(model, samples=3), loaded)
    loaded.variant(model=copy.deepcopy(loaded.model)).save(tmp_path / "saved")  # as on another device
    assert_same(loaded, dubito.load(tmp_path / "saved"))


def test_a_transformers_folder_brings_its_preprocessing(tmp_path):
    model = tiny_segformer()
    model.config.id2label = dict(enumerate("xyz"))
    model.save_pretrained(tmp_path)
    transformers.SegformerImageProcessor(size={"height": 32, "width": 64}, image_mean=[0.5] * 3).save_pretrained(
        tmp_path
    )
    loaded = dubito.load(f"hf:{tmp_path}")
    assert (loaded.task.name, loaded.class_names) == ("segmentation", list("xyz"))
    assert (tuple(loaded.preprocess.size), tuple(loaded.preprocess.mean)) == ((32, 64), (0.5,) * 3)
    assert_same(dubito.wrap(model), loaded)


def test_an_smp_model_by_name_from_its_own_folder(tmp_path):
    import segmentation_models_pytorch as smp

    model = smp.FPN("resnet18", encoder_weights=None, classes=3).eval()
    model.save_pretrained(tmp_path)
    images = torch.randn(1, 3, 32, 32)
    out = dubito.load("smp:fpn/resnet18", weights=tmp_path, num_classes=3, method="none")(images)
    torch.testing.assert_close(out.probs, model(images).softmax(1), atol=1e-4, rtol=0)
