"""Each method and task, from wrapping to saving."""

from functools import partial
from itertools import product

import nets
import numpy as np
import pytest
import torch
from devices.samples import IMAGES, METHODS, PHOTO, TARGET_SHAPES, always, batches, net, same_weights, wrapped
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.training.self_labelling import entropy_threshold, self_labelled

DRAW_NOTHING_TO_FIT = ("none", "dropout", "tta")
MAPS = batches("segmentation")


def whole_life(task, method, device, data_on="cpu"):
    """Whatever was drawn to fit it, the saved predictor gives the same on the CPU."""
    p = wrapped(task, method, device).fit(batches(task, 0, data_on), batches(task, 1, data_on))
    p.calibrate(batches(task, 2, data_on)).explain()
    p.save("saved")

    def results(p):
        out = p(IMAGES)
        assert out.total.device.type == p.device.type
        return [out.total, out.novelty, out.risk, dubito.evaluate(p, batches(task, 3, data_on))["nll"]]

    found = results(p)
    on_cpu, again = (dubito.load("saved", model=net(task), device=each) for each in ("cpu", device))
    assert_close([*found, again(IMAGES).total], [*results(on_cpu), found[0]], atol=1e-3, rtol=1e-3, check_device=False)
    return found


@pytest.mark.parametrize(
    ("task", "method"),
    always(
        product(TARGET_SHAPES, METHODS),
        ("segmentation", "dropout"),
        ("classification", "laplace"),
        ("regression", "sgld"),
        ("multilabel_segmentation", "tta"),
    ),
)
def test_a_whole_life(agrees, run_on, device, task, method):
    case = partial(whole_life, task, method)
    agrees(case) if method in DRAW_NOTHING_TO_FIT else run_on(case, device)


@pytest.mark.parametrize("method", always([each for each in METHODS if each not in DRAW_NOTHING_TO_FIT], "ensemble"))
def test_the_seed_fixes_a_fit(repeats, method):
    repeats(lambda device: wrapped("segmentation", method, device).fit(MAPS, MAPS[:1], novelty=False)(IMAGES).total)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", TARGET_SHAPES)
def test_data_that_is_on_the_device(run_on, device, task):
    run_on(lambda device: whole_life(task, "laplace", device, device), device)


@pytest.mark.exhaustive
@pytest.mark.parametrize("task", TARGET_SHAPES)
def test_a_report(agrees, task):
    agrees(lambda device: dubito.evaluate(wrapped(task, "dropout", device), batches(task), report="r.html")["nll"])


@pytest.mark.parametrize(
    "method", always(["dropout", "laplace", "laplace-draws", "ensemble", "bbb", "distill", "concrete"], "ensemble")
)
def test_export(agrees, method):
    pytest.importorskip("onnxruntime")

    def case(device):
        p = wrapped("segmentation", method, device).fit(MAPS, batches("segmentation", 1))
        return len(dubito.export(p.calibrate(batches("segmentation", 2)), "m.onnx", size=(32, 32)))

    agrees(case)


@pytest.mark.parametrize(
    "function", [each for each in nets.AWKWARD if each not in (nets.filled_by_slices, nets.through_numpy)]
)  # those two models are themselves for a CPU
def test_awkward_models(agrees, repeats, function):
    check = repeats if function is nets.own_randomness else agrees
    check(lambda device: dubito.wrap(nets.Custom(function), "segmentation", device=device)(nets.images()).probs)


def test_variance_and_draws(agrees):
    def case(device):
        out = wrapped("segmentation", "dropout", device)(IMAGES, variance=True, draws=True)
        return [out.variance, out.draws]

    agrees(case)


def test_conformal_sets(agrees):
    def case(device):
        out = wrapped("segmentation", "dropout", device).calibrate(MAPS)(IMAGES)
        return [torch.as_tensor(each).float().mean() for each in (out.sets, out.mask(1), out.covers(MAPS[0][1]))]

    agrees(case, 0.01)


@pytest.mark.parametrize(
    "method", always(["laplace", "laplace-draws", "ensemble", "bbb", "concrete", "distill"], "laplace-draws", "bbb")
)
def test_a_model_that_moves_after_the_fit(agrees, method):
    def case(device):
        p = wrapped("segmentation", method, None).fit(MAPS, novelty=False)
        p.model.to(device)
        return p(IMAGES).total

    agrees(case)


def test_given_ensembles(agrees):
    def case(device):
        first, shifted = net("segmentation"), net("segmentation")
        shifted[-1].bias.data += torch.tensor([1.0, 0, 0])
        ensembles = [first, shifted], [first, nets.segmenter(3)]
        return [dubito.wrap(each, "segmentation", device=device)(IMAGES).total for each in ensembles]

    agrees(case)


@pytest.mark.exhaustive
def test_noisy_logits(agrees):
    def case(device):
        p = dubito.wrap(net("segmentation", 6), "segmentation", "laplace", outputs="logits_log_var", device=device)
        return p.fit(MAPS)(IMAGES).total

    agrees(case)


@pytest.mark.exhaustive
def test_one_logit(agrees):
    def case(device):
        data = [(images, labels.clamp(max=1)) for images, labels in MAPS]
        p = dubito.wrap(net("segmentation", 1), "segmentation", "laplace", device=device)
        return p.fit(data).calibrate(data)(IMAGES).risk

    agrees(case)


@pytest.mark.exhaustive
def test_half_precision(agrees):
    def case(device):
        p = dubito.wrap(net("segmentation").half(), "segmentation", "laplace", device=device)
        return p.fit([(images.half(), labels) for images, labels in MAPS]).predict(PHOTO).total

    agrees(case, 0.02)


def test_tiles(agrees):
    agrees(lambda device: wrapped("segmentation", "dropout", device, tile=(32, 32)).predict(PHOTO).total)


@pytest.mark.exhaustive
def test_calibrated_tiles(agrees):
    def case(device):
        p = wrapped("segmentation", "dropout", device, tile=(32, 32))
        return p.fit(MAPS).calibrate(batches("segmentation", 1)).predict(PHOTO).risk

    agrees(case)


@pytest.mark.exhaustive
def test_a_volume(agrees):
    def case(device):
        with same_weights():
            model = nn.Sequential(nn.Conv3d(1, 8, 3, 2, 1), nn.ReLU(), nn.Conv3d(8, 8, 3, 2, 1), nn.Conv3d(8, 2, 1))
            data = [(torch.rand(4, 1, 16, 16, 16), torch.randint(2, (4, 16, 16, 16))) for _ in range(3)]
        p = dubito.wrap(model, "segmentation", device=device, samples=4).fit(data).calibrate(data)
        voxels = np.random.default_rng(0).random((16, 16, 16), np.float32)
        return [p.predict(voxels).risk, dubito.evaluate(p, data)["nll"]]

    agrees(case)


@pytest.mark.parametrize("smooth", ["flow", "rta", "ta", "ema", "none"])
def test_a_stream(agrees, smooth):
    frames = [np.roll(PHOTO, step, 1) for step in range(3)]
    agrees(
        lambda device: [out.total for out in wrapped("segmentation", "dropout", device).stream(frames, smooth=smooth)]
    )


@pytest.mark.exhaustive
def test_a_stream_of_the_street_model(agrees):
    agrees(lambda device: [out.total for out in dubito.load("street", device=device, samples=4).stream([PHOTO] * 3)])


def test_judging_a_video(agrees):
    data = [(IMAGES[:1], labels[:1]) for _, labels in MAPS]
    agrees(
        lambda device: dubito.evaluate(wrapped("segmentation", "dropout", device), data, smooth="flow", fps=30)["nll"]
    )


@pytest.mark.exhaustive
def test_self_labelling(agrees):
    def case(device):
        p, data = wrapped("classification", "dropout", device), batches("classification")
        return len(self_labelled(p, data, entropy_threshold(p, data, 0.1)))

    agrees(case)


def test_the_model_stays_where_it_is(agrees):
    def case(device):
        with same_weights():
            model = nets.Custom(nets.residual_in_place)
        out = dubito.wrap(model, "segmentation", device=device)(IMAGES)
        assert model.stem.weight.is_cpu
        return out.probs

    agrees(case)


@pytest.mark.parametrize("task", always(TARGET_SHAPES, "segmentation", "regression"))
def test_a_predictor_with_an_observer(task, device, encoder_folder, small_observers, tmp_path):
    p = wrapped(task, "none", device).fit(batches(task, 0), batches(task, 1), observer=encoder_folder)
    p.calibrate(batches(task, 2)).save(tmp_path)
    for is_on in (True, False):
        found, on_cpu = p.with_observer(is_on)(IMAGES), dubito.load(tmp_path, net(task), observer=is_on)(IMAGES)
        assert found.risk.device.type == p.device.type
        assert_close(found.scores(), on_cpu.scores(), atol=2e-3, rtol=2e-3, check_device=False)
