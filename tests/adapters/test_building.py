"""A saved architecture gives back the very model, from nothing but its JSON."""

import socket
from contextlib import suppress

import pytest
import torch
import torchvision
import transformers

from dubito import DubitoError, adapters

SMALL_DETR = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}


@pytest.fixture(autouse=True)
def sealed(monkeypatch):
    for library in ("dubito", "segmentation_models_pytorch", "timm", "torchvision", "transformers"):
        adapters.adapter(library)  # Imported under the meta device, a module would keep empty constants.

    def refuse(*arguments, **_):
        pytest.fail(f"It reached outside, for {arguments}")

    for owner, name in [(socket, "getaddrinfo"), (socket.socket, "connect"), (torch, "load")]:
        monkeypatch.setattr(owner, name, refuse)
    monkeypatch.setattr("timm.models._factory.load_checkpoint", refuse)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        "googlenet",
        "inception_v3",
        "lraspp_mobilenet_v3_large",
        "deeplabv3_mobilenet_v3_large",
        "fasterrcnn_mobilenet_v3_large_320_fpn",
        "maskrcnn_resnet50_fpn",
        "retinanet_resnet50_fpn",
        "ssdlite320_mobilenet_v3_large",
    ],
)
def test_pretrained_torchvision_models_are_rebuilt(name, monkeypatch):
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: {})
    monkeypatch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
    with torch.device("meta"):
        model, _ = adapters.adapter("torchvision").create(name, True, None)
        assert adapters.architecture_of(model) is not None


def test_a_weights_file_goes_into_the_published_googlenet():
    with torch.device("meta"):
        model, _ = adapters.adapter("torchvision").create("googlenet", False, 3)
    assert model.transform_input and model.aux1 is None


def test_detr_on_a_timm_backbone_is_rebuilt():
    trunk = transformers.TimmBackboneConfig(backbone="test_resnet", out_indices=[1, 2])
    config = transformers.DetrConfig(backbone_config=trunk, id2label={0: "N/A", 1: "a: b"}, **SMALL_DETR)
    rebuilt = adapters.build(adapters.architecture_of(transformers.DetrForObjectDetection(config)))
    assert rebuilt.config.id2label == config.id2label


def test_a_timm_model_inside_transformers_is_rebuilt():
    config = transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=5)
    assert adapters.architecture_of(transformers.TimmWrapperForImageClassification(config)) is not None


@pytest.mark.parametrize("name", ["DeiTForImageClassificationWithTeacher", "YolosForObjectDetection"])
def test_a_second_class_for_one_head_and_tuples_in_a_config_are_rebuilt(name):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(hidden_size=12, num_hidden_layers=1, intermediate_size=8))
    assert adapters.architecture_of(model) is not None


def detr(**options):
    return "transformers", {"head": "ForObjectDetection", "options": {"model_type": "detr"} | SMALL_DETR | options}


def wrapper(**options):
    return "transformers", {"head": "ForImageClassification", "options": {"model_type": "timm_wrapper"} | options}


def unet(**options):
    return "segmentation_models_pytorch", {"name": "Unet", "options": {"encoder_name": "tu-resnet10t"} | options}


REPO = "nobody/nothing"


@pytest.mark.parametrize(
    ("library", "config"),
    [
        ("timm", {"name": f"hf-hub:{REPO}"}),
        ("timm", {"name": "test_resnet", "pretrained": True, "checkpoint_path": "a.pt"}),
        ("torchvision", {"name": "lraspp_mobilenet_v3_large", "num_classes": 2, "weights": "DEFAULT"}),
        ("dubito", {"name": "classifier", "encoder": "test_resnet", "num_classes": 2, "pretrained": True}),
        ("dubito", {"name": "light_fpn", "encoder": f"hf:{REPO}", "num_classes": 2}),
        unet(encoder_weights="imagenet"),
        unet(checkpoint_path="a.pt"),
        unet(encoder_name=f"tu-hf-hub:{REPO}"),
        detr(backbone="nothing", use_pretrained_backbone=True, use_timm_backbone=False),
        detr(use_timm_backbone=False),
        detr(backbone_kwargs={"out_indices": [1]}),
        detr(backbone_config={"model_type": "timm_backbone", "backbone": f"hf-hub:{REPO}"}),
        detr(attn_implementation=REPO, _attn_implementation=REPO),
        detr(attribute_map={"other": "_attn_implementation_internal"}, other=REPO),
        detr(auto_map={"AutoModelForObjectDetection": f"{REPO}--code.Model"}),
        wrapper(architecture=f"hf-hub:{REPO}"),
        wrapper(architecture="test_resnet", model_args={"checkpoint_path": "a.pt"}),
    ],
)
def test_building_fetches_nothing_and_opens_no_file(library, config):
    with suppress(DubitoError), torch.device("meta"):
        adapters.build({"library": library, "config": config})
