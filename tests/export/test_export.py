import copy
import json

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli.conftest import run, tiny  # noqa: F401
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.adapters.base import Hints
from dubito.data.preprocess import Preprocess
from dubito.exporting.intake import intake_of

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
from dubito.exporting.check import check_opening, check_outputs, session_of  # noqa: E402
from dubito.exporting.resizing import SCALED, opening  # noqa: E402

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
    predictor = dubito.wrap(nets.Custom(needs_even_sides), "segmentation", samples=2).fit([-data[0][0]]).calibrate(data)
    assert exported(predictor, path, nets.images(1, 21, 27)) == [*CLASSES, "risk", "novelty", "image_novelty"]


def folded_between_plain_layers(net, x):
    return net.head(net.drop(net.norm(net.conv(net.stem(x)))))


@pytest.mark.parametrize(
    "function", [nets.clean_changed_after_use, nets.filled_by_slices, nets.resized_twice, folded_between_plain_layers]
)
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
    pixels = photos(1, 40, 48)
    predictor = dubito.wrap(nets.segmenter(), "segmentation", samples=4, size=(20, 24))
    assert_matches(outputs_of(path, pixels), predictor.predict(pixels[0].numpy()))
    assert json.loads(onnx.load(path).metadata_props[-1].value) == list("abcd")


def test_the_place_is_checked_first_and_no_input_is_replaced(run, tiny, tmp_path):  # noqa: F811
    before = {each: each.read_bytes() for each in tmp_path.iterdir()}
    for name in ("net.pt", "net.py"):
        assert "would replace the input" in run(f"export {tiny} --size 8 --overwrite --out {name}", status=1)
        with pytest.raises(dubito.DubitoError, match="weights or code"):
            dubito.export(dubito.wrap(nets.segmenter(), "segmentation"), name, size=(8, 8), overwrite=True)
    assert "is a file" in run("export --model missing --out net.pt/model.onnx", status=1)
    assert {each: each.read_bytes() for each in before} == before


def photos(count, height, width):
    return torch.from_numpy(np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8))


def test_bytes_of_any_size_give_what_predict_gives(path, quick_fits):
    data = [(nets.images(8, 20, 24), nets.images(8, 20, 24).argmax(1))]
    predictor = dubito.wrap(nets.segmenter(), "segmentation", samples=2, size=(20, 24)).fit(data)
    dubito.export(predictor, path, size=(80, 48), preprocess=True, batch_size=2)  # the working size stays
    for size in [(20, 24), (80, 48), (10, 96)]:  # at powers of two, both libraries round alike
        found = outputs_of(path, pixels := photos(2, *size))
        assert_matches({name: each[1:] for name, each in found.items()}, predictor.predict(pixels[1].numpy()))


def test_labels_follow_the_resized_maps_for_any_task(path):
    predictor = dubito.wrap(nets.segmenter(), "segmentation", samples=2, size=(20, 24), multilabel=True)
    assert dubito.export(predictor, path, preprocess=True) == CLASSES
    found = outputs_of(path, pixels := photos(1, 40, 96))
    assert found.pop("labels").equal(found["probs"] > 0.5)
    assert_matches(found, predictor.predict(pixels[0].numpy()))


def test_the_default_graph_resizes_all_but_the_models_own_input(path):
    hints = Hints(preprocess=Preprocess((16, 16), crop=0.8))
    predictor = dubito.wrap(nets.classifier(), "classification", samples=2, hints=hints)
    dubito.export(predictor, path)
    assert_matches(outputs_of(path, nets.images(1, 16, 16)), predictor(nets.images(1, 16, 16)))
    photo = photos(1, 16, 51) / 255
    normalised = predictor.preprocess.normalise(photo.permute(0, 3, 1, 2)).contiguous()
    assert_matches(outputs_of(path, normalised), predictor.predict(photo[0].numpy()))


def test_an_enlarged_map_keeps_its_detail(path):
    model = nn.Sequential(nets.segmenter(1), nn.Upsample(size=(40, 48)))
    predictor = dubito.wrap(model, "regression", samples=2, size=(20, 24))
    dubito.export(predictor, path, preprocess=True)
    for pixels in (photos(1, 20, 24), photos(1, 80, 96)):
        assert_matches(outputs_of(path, pixels), predictor.predict(pixels[0].numpy()))


def opening_for(pixel_type, size=None, **settings):
    hints = Hints(preprocess=Preprocess((16, 22), **settings))
    intake = intake_of(dubito.wrap(nets.classifier(), "classification", hints=hints), size, 1, pixel_type, None)
    scaled = onnx.helper.make_tensor_value_info(SCALED, onnx.TensorProto.FLOAT, intake.shape)
    rest = onnx.helper.make_graph([], "rest", [scaled], [])
    like = onnx.helper.make_model(rest, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    return session_of(opening(intake, like).SerializeToString()), intake


@pytest.mark.parametrize("pixel_type", [None, "uint8", "int16"])
@pytest.mark.parametrize(
    "settings",
    [
        {"mean": [0.5], "std": [0.2]},
        {"crop": 0.875, "interpolation": "bicubic"},
        {"crop": 0.9, "crop_mode": "floor"},
        {"crop": 0.9, "crop_mode": "squash"},
        {"crop": 0.9, "crop_mode": "border", "bgr": True},
        {"crop": 1.0, "crop_mode": "pad"},
        {"crop": 1.3},
    ],
)
def test_the_graph_crops_and_pads_as_python_does(settings, pixel_type):
    scale, intake = opening_for(pixel_type, pixel_range=(-1000, 400), **settings)
    check_opening(scale, intake)
    for size in np.random.default_rng(0).integers(1, 70, (12, 2)).tolist():
        images, wanted = intake.random_input(size, 0)
        assert_close(scale(images)[0], wanted, atol=2.1 / 255, rtol=0)


def test_another_aspect_ratio_fails_where_the_working_size_follows_it():
    scale, intake = opening_for("uint8", (30, 60), keep_aspect=True, multiple=4)
    assert intake.shape == (1, 3, 12, 24)
    check_opening(scale, intake)
    with pytest.raises(dubito.DubitoError, match="aspect_ratio_of_30x60"):
        scale(photos(1, 60, 30))


def test_the_check_rejects_one_nan():
    risk = torch.zeros(1000)
    with pytest.raises(dubito.DubitoError, match="NaN"):
        check_outputs([risk.index_fill(0, torch.tensor(0), torch.nan)], {"risk": risk})
