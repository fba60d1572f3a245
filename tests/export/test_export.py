import copy
import json

import nets
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from cli.conftest import run, tiny  # noqa: F401
from torch import nn
from torch.testing import assert_close

import dubito

CLASSES = ["probs", "labels", "total", "aleatoric", "epistemic"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def outputs_of(path, images):
    session = onnxruntime.InferenceSession(path)
    values = session.run(None, {"images": images.numpy()})
    return {each.name: torch.from_numpy(value) for each, value in zip(session.get_outputs(), values, strict=True)}


def assert_matches(found, out):
    assert found["epistemic"].max() > 1e-6
    for name, values in found.items():
        assert_close(values, getattr(out, name), atol=1e-4, rtol=1e-3)


def exported(predictor, path, images, seed=0):
    names = dubito.export(predictor, path, size=images.shape[2:], batch_size=len(images), seed=seed)
    found = outputs_of(path, images)
    assert list(found) == names
    assert_matches(found, predictor(images, seed=seed))
    return names


def test_the_trunk_is_there_once_and_the_model_is_untouched(path):
    model = nets.segmenter()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert exported(dubito.wrap(model, "segmentation", samples=4), path, nets.images(), seed=5) == CLASSES
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in model.modules())
    assert torch.get_rng_state().equal(state)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Conv") == 1 + 4
    assert b"site-packages" not in path.read_bytes()


def test_classification_from_probabilities(path):
    model = nn.Sequential(nets.classifier(), nn.Softmax(1))
    assert exported(dubito.wrap(model, "classification", samples=3, outputs="probs"), path, nets.images()) == CLASSES


def test_calibrated_regression(path):
    predictor = dubito.wrap(nets.segmenter(2), "regression", samples=3, outputs="mean_log_var")
    predictor.calibrate([(nets.images(4), nets.images(4, seed=1)[:, 0])])
    assert exported(predictor, path, nets.images()) == ["mean", "total", "aleatoric", "epistemic"]


def test_a_fitted_segmenter_at_a_size_that_needs_padding(path, quick_fits):
    def needs_even_sides(net, x):
        features = net.stem(x)
        return net.head(net.drop_channels(features + F.interpolate(net.conv(F.avg_pool2d(features, 2)), None, 2)))

    data = [(nets.images(8, 32, 32), nets.images(8, 32, 32).argmax(1))]
    predictor = dubito.wrap(nets.Custom(needs_even_sides), "segmentation", samples=2).fit(data).calibrate(data)
    assert exported(predictor, path, nets.images(1, 21, 27)) == [*CLASSES, "risk", "novelty", "image_novelty"]


@pytest.mark.parametrize("function", [nets.clean_changed_after_use, nets.filled_by_slices, nets.resized_twice])
def test_awkward_models(function, path):
    exported(dubito.wrap(nets.Custom(function), "segmentation", samples=2), path, nets.images())


@pytest.mark.parametrize(
    "function",
    [nets.branch_on_input, nets.scale_by_item, nets.shape_from_noise, nets.through_numpy, nets.own_randomness],
)
def test_what_one_graph_cannot_hold_is_refused(function, path):
    with pytest.raises(dubito.DubitoError, match=r"^One graph cannot stand for this model, because .*$"):
        dubito.export(dubito.wrap(nets.Custom(function), "segmentation", samples=2), path, size=(20, 24))
    assert not list(path.parent.iterdir())


def test_a_graph_that_differs_leaves_the_earlier_file(path):
    def smuggle(net, x):
        return net.head(net.drop(net.stem(x))) * float(repr(x.max())[7:12])

    path.write_text("earlier")
    predictor = dubito.wrap(nets.Custom(smuggle), "segmentation", samples=2)
    with pytest.raises(dubito.DubitoError, match="already exists"):
        dubito.export(predictor, path, size=(20, 24))
    with pytest.raises(dubito.DubitoError, match="did not match"):
        dubito.export(predictor, path, size=(20, 24), overwrite=True)
    assert [each.read_text() for each in path.parent.iterdir()] == ["earlier"]


def test_the_command_with_preprocessing(run, tiny, path):  # noqa: F811
    assert "give a size" in run(f"export {tiny}", status=1)
    path.write_text("earlier")
    assert "is kept as" in run(f"export {tiny} --size 20x24 --preprocess --class-names a,b,c,d")
    pixels = (nets.images(1).sigmoid() * 255).byte().permute(0, 2, 3, 1).contiguous()
    predictor = dubito.wrap(nets.segmenter(), "segmentation", samples=4)
    assert_matches(outputs_of(path, pixels), predictor.predict(pixels[0].numpy()))
    assert json.loads(onnx.load(path).metadata_props[-1].value) == list("abcd")
