import nets
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dubito
from dubito.predictor import tiling
from dubito.predictor.tiling import tiles_over, usual_tile


def strided(classes=4):
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Dropout2d(0.3), nn.Conv2d(8, classes, 1)]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2, mode="bilinear"))


@given(st.lists(st.tuples(st.integers(1, 400), st.integers(8, 200)), min_size=2, max_size=2), st.booleans())
def test_the_weights_of_all_tiles_add_up_to_one(axes, aligned):
    size, tile = zip(*axes, strict=True)
    sums = torch.zeros(size)
    for each in tiles_over(size, tile, aligned):
        assert all(
            len(weights) <= side + aligned * (side // 8) for weights, side in zip(each.weights, tile, strict=True)
        )
        assert all((weights >= 0).all() for weights in each.weights)
        sums[each.region] += each.weights[0][:, None] * each.weights[1]
    torch.testing.assert_close(sums, torch.ones(size))


@pytest.mark.parametrize("task", ["segmentation", "regression"])
def test_tiles_of_a_local_network_give_the_one_pass_exactly(task):
    images = nets.images(2, 150, 202)
    whole, tiled = (dubito.wrap(strided(), task, samples=4, tile=tile)(images, draws=True) for tile in (None, (64, 64)))
    assert whole.epistemic.min() > 0
    for name in ("total", "epistemic", "draws", "probs" if task == "segmentation" else "mean"):
        torch.testing.assert_close(getattr(tiled, name), getattr(whole, name), atol=2e-6, rtol=1e-4)


def test_tiles_that_disagree_leave_no_step():
    ramp = torch.linspace(-3, 3, 400).expand(1, 3, 40, 400)
    model = nets.Custom(lambda net, x: (x - x.mean())[:, :1])  # each tile is off by its own mean
    steps = dubito.wrap(model, "regression", "none", tile=(40, 96))(ramp).mean.diff().abs()
    assert steps.max() < 0.15  # butted together, neighbours would differ by over 1


def test_a_model_of_one_size_gets_tiles_of_that_size():
    model = nets.Custom(lambda net, x: net.head(net.drop_channels(net.stem(x + torch.zeros(64, 64)))))
    assert dubito.wrap(model, "segmentation", samples=2, tile=(64, 64))(nets.images(1, 131, 70)).total.shape == (
        1,
        131,
        70,
    )


def test_an_image_too_large_for_one_pass_is_tiled_unasked(monkeypatch):
    images, predictor, seen = nets.images(1, 100, 180), dubito.wrap(strided(), "segmentation", samples=4), []
    whole = predictor(images)
    monkeypatch.setattr(tiling, "MOST_IN_ONE_PASS", 10_000), monkeypatch.setitem(tiling._USUAL_SIDE, 2, 80)
    predictor.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[2:].numel()))
    torch.testing.assert_close(predictor(images).total, whole.total, atol=2e-6, rtol=1e-4)
    assert len(seen) > 1 and max(seen) < 10_000


@given(st.integers(3001, 16000), st.integers(3001, 16000))
def test_unasked_tiles_are_small_and_waste_little(height, width):
    areas = [
        len(down) * len(across)
        for down, across in (t.weights for t in tiles_over((height, width), usual_tile((height, width))))
    ]
    assert max(areas) < tiling.MOST_IN_ONE_PASS / 2 and sum(areas) < 2 * height * width


def test_a_tiled_predictor_is_fitted_saved_and_streamed(tmp_path, quick_fits):
    images = nets.images(12, 70, 100)
    data = [(images, images[:, 0].gt(0).long())]
    predictor = dubito.wrap(strided(), "segmentation", "laplace", tile=(48, 48)).fit(data)
    predictor.calibrate([(-images, images[:, 0].lt(0).long())])
    predictor.save(tmp_path)
    out, again = predictor(images[:1]), dubito.load(tmp_path, model=strided())(images[:1])
    assert out.risk.shape == out.novelty.shape == (1, 70, 100)
    torch.testing.assert_close(out.risk, again.risk)
    frames = [torch.randint(256, (70, 100, 3), dtype=torch.uint8).numpy()] * 2
    assert all(each.total.equal(predictor.predict(frames[0]).total) for each in predictor.stream(frames))


def test_tiles_keep_the_image_at_its_own_size():
    predictor = dubito.load("street", tile=(360, 480))
    assert predictor.preprocess.size is None and predictor.calibration and predictor.novelty
    with pytest.warns(UserWarning, match="are left out"):
        assert dubito.load("street", tile=(64, 64)).calibration is None


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (nets.classifier, {"task": "classification", "tile": (8, 8)}, "leave tile out"),
        (nets.classifier, {"task": "regression", "tile": (8, 8)}, "only maps"),
        (nets.segmenter, {"task": "segmentation", "tile": (8, 0)}, "positive"),
        (nets.segmenter, {"task": "segmentation", "tile": (8, 8, 8)}, "a length for each"),
    ],
)
def test_tiles_that_make_no_sense_are_refused(model, options, message):
    with pytest.raises(dubito.DubitoError, match=message):
        dubito.wrap(model(), **options)(nets.images())


def test_a_model_of_one_size_fits_and_calibrates_in_tiles(quick_fits):
    model = nets.Custom(lambda net, x: net.head(net.stem(x) + torch.zeros(64, 64)))
    train, val = ([(each, each[:, 0].gt(0).long())] for each in (nets.images(2, 70, 150, seed) for seed in (0, 1)))
    out = dubito.wrap(model, "segmentation", tile=(64, 64), samples=2).fit(train).calibrate(val)(val[0][0])
    assert out.risk.shape == out.novelty.shape == (2, 70, 150)
