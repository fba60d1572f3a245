"""A saved folder, and a job's fingerprint, when the model is no longer quite the one that was saved."""

import copy
import json

import nets
import pytest
import timm
import torch
import transformers
from small_tasks import fitted, world
from torch import nn
from torch.testing import assert_close

import dubito
from dubito import DubitoError
from dubito.calibration.classes import ClassCalibration
from dubito.predictor.saving import fingerprint_of

IMAGES = nets.images(1, 32, 32)


def calibrated(model, task="segmentation", **options):
    predictor = dubito.wrap(model, task, samples=3, **options)
    predictor.calibration = ClassCalibration(temperature=2.0)
    return predictor


def usual(net, x):
    return net.head(net.stem(x).relu())


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize(
    "changed",
    [
        lambda net, x: net.head(nn.functional.gelu(net.stem(x))),
        lambda net, x: usual(net, x) * 1.05,
        lambda net, x: usual(net, x.flip(1)),
        lambda net, x: usual(net, x)[:, :3],
    ],
)
def test_what_was_fitted_is_refused_once_the_code_computes_something_else(changed, half, tmp_path):
    calibrated(nets.Custom(usual)).save(tmp_path, half=half)
    with pytest.raises(DubitoError, match=r"code has changed.*--unfitted \(fitted=False"):
        dubito.load(tmp_path, nets.Custom(changed))
    afresh = dubito.load(tmp_path, nets.Custom(changed), fitted=False)
    assert afresh.calibration is None and afresh.samples == 3
    assert dubito.load(tmp_path, nets.Custom(lambda net, x: net.head(net.stem(x).clamp(min=0)))).calibration
    assert dubito.load(tmp_path, nets.Custom(usual).bfloat16()).calibration


def test_a_new_dropout_rate_and_a_change_in_any_member_count_too(tmp_path):
    calibrated(nets.segmenter(rate=0.3)).save(tmp_path / "one")
    calibrated([nets.Custom(usual), nets.Custom(usual)]).save(tmp_path / "two")
    others = [nets.Custom(usual), nets.Custom(lambda net, x: -usual(net, x))]
    for folder, model in (("one", nets.segmenter(rate=0.5)), ("two", others)):
        with pytest.raises(DubitoError, match="code has changed"):
            dubito.load(tmp_path / folder, model)


def test_other_code_is_welcome_where_nothing_was_fitted(tmp_path):
    dubito.wrap(nets.Custom(usual), "segmentation").save(tmp_path)
    dubito.load(tmp_path, nets.Custom(lambda net, x: -usual(net, x)))


def test_a_model_with_randomness_of_its_own_has_not_changed(tmp_path):
    noise = torch.Generator()
    model = nets.Custom(lambda net, x: usual(net, x + torch.randn(x.shape, generator=noise)))
    calibrated(model).save(tmp_path)
    assert dubito.load(tmp_path, model).calibration


def test_a_model_of_one_size_is_probed_at_that_size(tmp_path):
    def model(activation):
        return nn.Sequential(nn.Conv2d(3, 2, 3, 4), activation, nn.Flatten(), nn.Linear(128, 3))

    (predictor := calibrated(model(nn.ReLU()), "classification"))(IMAGES)
    predictor.save(tmp_path)
    with pytest.raises(DubitoError, match="code has changed"):
        dubito.load(tmp_path, model(nn.Tanh()))


def edit(folder, change):
    settings = json.loads((folder / "dubito.json").read_text())
    change(settings)
    (folder / "dubito.json").write_text(json.dumps(settings))


def test_a_release_that_computes_something_else_is_named(tmp_path):
    config = transformers.ViTConfig(
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=8,
        image_size=32,
        initializer_range=1.0,
    )
    dubito.wrap(transformers.ViTForImageClassification(config), size=(32, 32)).save(tmp_path)
    edit(tmp_path, lambda settings: settings["releases"].update(transformers="5.0.0"))
    dubito.load(tmp_path)
    edit(tmp_path, lambda settings: settings["architecture"]["config"]["options"].update(hidden_act="tanh"))
    with pytest.raises(DubitoError, match=r"go back to transformers==5\.0\.0"):
        dubito.load(tmp_path)


def compiled(module):
    return torch.compile(module, backend="eager")


def test_wrappers_make_no_difference_to_a_folder(tmp_path, quick_fits):
    each = world("segmentation")
    part = copy.deepcopy(each.model)
    part.trunk, part.head = nn.DataParallel(part.trunk), compiled(part.head)
    (predictor := fitted("segmentation", "laplace")).save(tmp_path / "plain")
    fitted("segmentation", "laplace", part).save(tmp_path / "part")
    expected = predictor(IMAGES)
    for folder in ("plain", "part"):
        for model in (each.model, part, compiled(nn.DataParallel(each.model))):
            out = dubito.load(tmp_path / folder, model)(IMAGES)
            assert_close((out.total, out.novelty), (expected.total, expected.novelty), atol=1e-3, rtol=1e-3)


def test_a_library_model_with_a_compiled_part_is_rebuilt(tmp_path):
    model = timm.create_model("test_resnet")
    model.layer1 = compiled(model.layer1)
    dubito.wrap(model, where="layer1._orig_mod.0.conv1").save(tmp_path)
    assert dubito.load(tmp_path).posterior.where == ["layer1.0.conv1"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["default_dynamic_qconfig", "per_channel_dynamic_qconfig"])
def test_a_model_with_an_int8_part_is_saved(scheme, tmp_path):
    def quantised(model):
        return torch.ao.quantization.quantize_dynamic(model, {nn.Linear: getattr(torch.ao.quantization, scheme)})

    blank = nets.classifier()
    nn.init.ones_(blank[-1].weight)
    (predictor := calibrated(quantised(nets.classifier()), "classification", method="none")).save(tmp_path, half=True)
    loaded = dubito.load(tmp_path, quantised(blank))
    assert_close(loaded(IMAGES).probs, predictor(IMAGES).probs, atol=1e-3, rtol=0)
    assert (
        fingerprint_of(calibrated(quantised(blank), "classification"))["weights"] != fingerprint_of(loaded)["weights"]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("torchscript")
def test_a_torchscript_model_is_saved_and_fingerprinted(tmp_path):
    model, other = (torch.jit.script(nn.Sequential(nn.Conv2d(3, 2, 1), last)) for last in (nn.ReLU(), nn.Tanh()))
    (predictor := calibrated(model, method="none")).save(tmp_path)
    assert fingerprint_of(dubito.load(tmp_path, model)) == fingerprint_of(predictor)
    assert fingerprint_of(dubito.load(tmp_path, other, fitted=False))["code"] != fingerprint_of(predictor)["code"]


def test_whatever_is_left_out_is_named(tmp_path):
    calibrated(model := nets.segmenter()).save(tmp_path)
    with pytest.warns(UserWarning, match="are left out: calibration.* saved rate"):
        assert "left out" in dubito.load(tmp_path, model, rate=0.5).explain(IMAGES)


@pytest.mark.filterwarnings("ignore:.*are left out")
@pytest.mark.parametrize("options", [{"method": "none"}, {"rate": 0.6}])
@pytest.mark.parametrize(("where", "is_kept"), [("trunk.3", False), ("head", True)])
def test_novelty_outlives_other_noise_only_if_it_lies_ahead_of_it(where, is_kept, options, tmp_path):
    each = world("segmentation")
    dubito.wrap(each.model, each.task, where=where).fit([images for images, _ in each.train]).save(tmp_path)
    assert (dubito.load(tmp_path, each.model, **options).novelty is not None) == is_kept


SOURCE = """
import torch
from torch import nn

SCALE = 2

def helper(x):
    return x.relu() * SCALE

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.shift = nn.Conv2d(3, 3, 3, padding=1), 0.5
        self.steps = nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Tanh())
        self.register_buffer("mean", torch.ones(1), persistent=False)

    def forward(self, x):
        return helper(self.conv(x - self.mean)) + self.shift
"""


@pytest.mark.parametrize(
    ("old", "new", "is_same"),
    [
        ("class Net", "# A comment.\n\nclass Net", True),
        ("SCALE = 2", "SCALE = 3", False),
        ("x.relu()", "x.tanh()", False),
        ("+ self.shift", "- self.shift", False),
        ("nn.Tanh())", "nn.Sigmoid())", False),
        ("0.5", "0.6", False),
        ("padding=1", "padding=1, padding_mode='reflect'", False),
        ("torch.ones", "torch.zeros", False),
    ],
)
def test_the_fingerprint_follows_the_code(old, new, is_same, tmp_path):
    fingerprints = []
    for source in (SOURCE, SOURCE.replace(old, new)):
        (tmp_path / "net.py").write_text(source)
        fingerprints.append(fingerprint_of(dubito.load(f"{tmp_path / 'net.py'}:Net", task="segmentation")))
    assert fingerprints[0]["weights"] == fingerprints[1]["weights"]
    assert (fingerprints[0] == fingerprints[1]) == is_same
