"""The weights that users bring."""

import argparse
import collections
import copy
import enum
import functools
import os
import pathlib
import sys
import types

import nets
import numpy as np
import pytest
import timm
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import dubito
from dubito import DubitoError

IMAGES = nets.images(1, 32, 32)


def trained(seed=1):
    model = nets.segmenter()
    torch.manual_seed(seed)
    nn.init.normal_(model[0].weight)
    return model.eval()


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def assert_loads(path, expected):
    loaded = dubito.load(nets.segmenter(), weights=path, task="segmentation")
    assert_close(dict(loaded.model.state_dict()), dict(expected.state_dict()))


class Stage(enum.Enum):
    FIT = 1


class Scores(list):
    pass


class Tagged(torch.Tensor):
    pass


def extras():
    loop = {}
    loop["self"] = loop
    return {
        "args": argparse.Namespace(lr=0.1, data=pathlib.Path("data")),
        "best": np.float64(0.9),
        "spacing": np.ones(3),
        "history": collections.defaultdict(Scores, loss=Scores([1.0, 2.0])),
        "callbacks": {Stage.FIT: collections.deque([1]), Scores: {1, 2}, "best": torch.tensor(0.5)},
        "schedule": functools.partial(max, 1),
        "loop": loop,
    }


RAW, AVERAGED = trained(1), trained(2)
CHECKPOINTS = {
    "timm": {"state_dict": RAW.state_dict(), "state_dict_ema": prefixed("module.", AVERAGED)},
    "DeiT": {"model": RAW.state_dict(), "model_ema": AVERAGED.state_dict()},
    "Lightning": {
        "pytorch-lightning_version": "2.6",
        "current_model_state": prefixed("net.", RAW),
        "state_dict": prefixed("net._orig_mod.", AVERAGED) | {"loss.weight": torch.ones(4)},
    },
    "MMEngine": {"meta": {"epoch": 3}, "ema_state_dict": prefixed("module.", RAW), "state_dict": AVERAGED.state_dict()},
    "nnU-Net": {"network_weights": AVERAGED.state_dict(), "optimizer_state": {"state": {0: {"step": torch.ones(1)}}}},
    "AveragedModel": {"swa": torch.optim.swa_utils.AveragedModel(AVERAGED).state_dict()},
    "wrapped parts": {name.replace("0.", "0.module._orig_mod."): t for name, t in AVERAGED.state_dict().items()},
    "the same twice": {"last": AVERAGED.state_dict(), "best": copy.deepcopy(AVERAGED).state_dict()},
    "a whole module": {"model": AVERAGED},
    "subclasses": {"net": {name: each.as_subclass(Tagged) for name, each in AVERAGED.state_dict().items()}},
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_checkpoint_gives_the_weights_that_its_library_would_take(name, tmp_path):
    allowed = torch.serialization.get_safe_globals()
    torch.save(CHECKPOINTS[name] | extras(), tmp_path / "last.pt")
    assert_loads(tmp_path / "last.pt", AVERAGED)
    assert set(torch.serialization.get_safe_globals()) == set(allowed)


@pytest.mark.parametrize("options", [{}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}])
def test_nothing_that_a_checkpoint_names_is_imported_or_run(options, tmp_path, monkeypatch):
    class Call:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    absent = types.ModuleType("absent")
    absent.Config = type("Config", (), {"__module__": "absent"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "absent", absent)
        torch.save((RAW.state_dict(), Call(), absent.Config(), extras()), tmp_path / "last.pt", **options)
    assert_loads(tmp_path / "last.pt", RAW)
    assert not (tmp_path / "ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("torchscript")
def test_torchscript_and_a_cut_file_are_refused(tmp_path):
    torch.jit.script(RAW).save(tmp_path / "script.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "script.pt").read_bytes()[:300])
    for name in ("script.pt", "cut.pt"):
        with pytest.raises(DubitoError, match="Cannot read weights"):
            assert_loads(tmp_path / name, RAW)


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"model": RAW.state_dict(), "teacher": AVERAGED.state_dict()}, "teacher"),
        ({"state_dict": prefixed("net.", RAW) | prefixed("ema.module.", AVERAGED)}, "state_dict.ema"),
    ],
)
def test_two_sets_that_fit_are_named_and_either_can_be_chosen(content, key, tmp_path):
    torch.save(content, tmp_path / "last.pt")
    with pytest.raises(DubitoError, match=f"2 sets of weights.*--weights .*last.pt:{key} "):
        assert_loads(tmp_path / "last.pt", RAW)
    assert_loads(f"{tmp_path / 'last.pt'}:{key}", AVERAGED)
    with pytest.raises(DubitoError, match="no weights under 'other'"):
        assert_loads(f"{tmp_path / 'last.pt'}:other", RAW)


def test_a_layer_too_many_is_another_architecture(tmp_path):
    torch.save(RAW.state_dict() | {"5.weight": torch.ones(2)}, tmp_path / "last.pt")
    with pytest.raises(DubitoError, match=r"5\.weight has no place"):
        assert_loads(tmp_path / "last.pt", RAW)


_TOKENS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
_TRUNK = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
PUBLISHED = {
    "ViTForImageClassification": _TOKENS | {"intermediate_size": 8},
    "Dinov2ForImageClassification": _TOKENS | {"use_swiglu_ffn": True},  # its tensors are joined on saving
    "DeformableDetrForObjectDetection": {"backbone_config": _TRUNK, "d_model": 32, "num_feature_levels": 1}
    | {"encoder_layers": 1, "decoder_layers": 2, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8},  # its heads are tied
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_transformers_folder_serves_as_a_name_and_as_weights(name, tmp_path):
    kind = getattr(transformers, name)
    model, blank = (kind(kind.config_class(**PUBLISHED[name])) for _ in range(2))
    model.config.id2label = {0: "cat", 1: "dog"}
    model.save_pretrained(tmp_path, max_shard_size="5kB")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    ways = [(tmp_path, {}), (f"hf:{tmp_path}", {}), (f"hf:{tmp_path}", {"weights": tmp_path})]
    for source, options in [*ways, (blank, {"weights": tmp_path})]:
        loaded = dubito.load(source, **options)
        assert_close(dict(loaded.model.state_dict()), dict(model.state_dict()))
        assert (loaded.class_names, tuple(loaded.preprocess.size)) == (["cat", "dog"], (32, 32))
    assert transformers.logging.is_progress_bar_enabled() and blank.config.id2label[0] == "LABEL_0"


def test_a_transformers_folder_without_its_head_is_refused(tmp_path):
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**PUBLISHED["ViTForImageClassification"]))
    model.save_pretrained(tmp_path, state_dict={name: t for name, t in model.state_dict().items() if "vit." in name})
    for name in (tmp_path, f"hf:{tmp_path}"):
        with pytest.raises(DubitoError, match="classifier"):
            dubito.load(name)


def test_a_timm_folder_brings_its_names_and_preprocessing(tmp_path):
    model = timm.create_model("test_resnet", num_classes=2, pretrained_cfg_overlay={"mean": (0.1,) * 3})
    timm.models._hub.save_for_hf(model, tmp_path, {"label_names": ["cat", "dog"]})
    for loaded in (dubito.load(tmp_path), dubito.load("timm:test_resnet", weights=tmp_path)):
        assert_close(loaded.model.fc.weight, model.fc.weight)
        assert (loaded.class_names, tuple(loaded.preprocess.mean)) == (["cat", "dog"], (0.1,) * 3)


def test_each_file_imports_its_own_neighbours_and_leaves_the_path_alone(tmp_path):
    path = list(sys.path)
    for width in (2, 3):
        (folder := tmp_path / str(width)).mkdir()
        (folder / "widths_beside.py").write_text(f"WIDTH = {width}")
        (folder / f"late_{width}.py").write_text("")
        (folder / "net.py").write_text(
            "import torch, widths_beside\n"
            "def build():\n"
            "    model = torch.nn.Conv2d(3, widths_beside.WIDTH, 1)\n"
            f"    model.register_forward_hook(lambda *_: __import__('late_{width}') and None)\n"
            "    return model"
        )
        loaded = dubito.load(f"{folder / 'net.py'}:build", task="segmentation", method="none")
        assert loaded(IMAGES).probs.shape[1] == width and sys.path == path


def test_a_file_that_seeds_builds_what_it_builds_elsewhere(tmp_path):
    (tmp_path / "net.py").write_text("import torch\nbuild = lambda: torch.manual_seed(7) and torch.nn.Conv2d(3, 2, 1)")
    before = torch.get_rng_state()
    loaded = dubito.load(f"{tmp_path / 'net.py'}:build", task="segmentation")
    assert torch.get_rng_state().equal(before)
    torch.manual_seed(7)
    assert loaded.model.weight.equal(nn.Conv2d(3, 2, 1).weight)
