"""What a target means."""

from dataclasses import replace

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from training.shapes import net, square, squares

import dubito
from dubito.data.layouts import Example, open_split
from dubito.data.preprocess import Preprocess
from dubito.tasks import Regression, Segmentation
from dubito.training.recipe import recipe_for
from dubito.training.samples import Samples

QUICK = {"epochs": 12, "learning_rate": 0.05, "calibrate": False, "precision": "float32"}


def pairs(count=8):
    images = torch.randn(count, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    return [(image, image[0].gt(0).long()) for image in images]


def accuracy(predictor, data):
    images, masks = map(torch.stack, zip(*data, strict=True))
    return (predictor(images).labels == masks).float().mean()


@pytest.mark.parametrize("whites", [[255] * 8, [1, 255] * 4, [1] * 7 + [255]])
@pytest.mark.parametrize("place", ["data", "val"])
def test_masks_with_255_for_the_object_are_refused_before_any_step(whites, place):
    masks = [replace(each, target=each.target * white) for each, white in zip(squares(8), whites, strict=True)]
    with pytest.raises(dubito.DubitoError, match="255"):
        dubito.train(net(), task="segmentation", on_step=pytest.fail, **{"data": squares(4, 50), place: masks})


@pytest.mark.parametrize(
    "form", [np.float32, np.bool_, lambda mask: mask[..., None], lambda mask: torch.tensor(mask)[None]]
)
def test_masks_of_any_type_and_layout_are_classes(form):
    def batch(data):
        objective = Segmentation().objective()
        samples = Samples(data, Preprocess(), recipe_for(objective), [""], objective)
        return next(samples.batches(range(1), 0, 1))[1][""]

    assert batch([replace(each, target=form(each.target)) for each in squares(4)]).equal(batch(squares(4)))


def regression_targets(target, **options):
    recipe = recipe_for(Regression().objective(), **options)
    samples = Samples([Example(square(0)[0], target, "")], Preprocess(), recipe, [""], Regression().objective())
    return next(samples.batches(range(1), 0, 1))[1][""]


def test_only_depth_follows_the_zoom():
    values = square(0)[1].astype(np.float32) * 2 - 2
    assert regression_targets(values, zoom=(2, 2)).unique().tolist() == [-2, 0]
    assert regression_targets(values + 4, zoom=(2, 2), depth=True).unique().tolist() == [1, 2]
    assert set(regression_targets(values.astype(int), zoom=(0.5, 0.5)).nan_to_num(9).unique().tolist()) == {-2, 0, 9}


def test_vectors_are_not_mirrored():
    flow = np.random.default_rng(0).normal(size=(32, 32, 2)).astype(np.float32)
    assert all(np.array_equal(each, flow.transpose(2, 0, 1)) for each in regression_targets(flow))
    assert regression_targets(np.array([3.0, -1.0]), zoom=(2, 2)).unique(dim=0).tolist() == [[3, -1]]
    with pytest.raises(dubito.DubitoError, match="flip=False"):
        regression_targets(flow, flip=True)


def test_the_classes_of_val_and_of_the_model_are_matched_by_name(tmp_path):
    colours = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}
    for root, names, shade in (("a", colours, 0), ("b", ("green", "red"), 9)):
        for name, number in [(name, number) for name in names for number in range(4)]:
            (tmp_path / root / name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.full((4, 4, 3), colours[name], np.uint8) + number + shade).save(
                tmp_path / root / name / f"{number}.png"
            )
    model, steps = nn.Sequential(nn.Flatten(), nn.Linear(48, 3)), []
    data, val = (open_split(tmp_path / root, None) for root in "ab")
    for names in (None, ["red", "blue", "green"]):
        p = dubito.train(model, data, "classification", val=val, class_names=names, on_step=steps.append, **QUICK)
        assert steps[-1].val["accuracy"] == 1
        assert p.class_names[p.predict(tmp_path / "b/red/0.png").labels] == "red"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([(image, image[1], mask) for image, mask in pairs()], "3 parts"),
        ([((image, image), mask) for image, mask in pairs()], "only input"),
        ([(image, mask * (3 if n == 6 else 1)) for n, (image, mask) in enumerate(pairs())], "Example 6 .* id 3"),
        ([(image, mask * 0 + 255) for image, mask in pairs()], "ignored"),
        ([(image, torch.stack([mask, 1 - mask])) for image, mask in pairs()], "shape"),
        (DataLoader(pairs()), "loader's dataset"),
    ],
)
def test_what_could_be_misread_is_refused(data, message):
    with pytest.raises(dubito.DubitoError, match=message):
        dubito.train(net(), data, "segmentation", on_step=pytest.fail)


def test_dicts_names_and_indices_are_read():
    forms = [
        [{"mask": mask, "image": image} for image, mask in pairs()],
        [(*pair, f"{index}.png", index) for index, pair in enumerate(pairs())],
    ]
    options = QUICK | {"epochs": 1}
    weights = [dubito.train(net(), data, "segmentation", **options).model[0].weight for data in (pairs(), *forms)]
    assert weights[0].equal(weights[1]) and weights[0].equal(weights[2])


class SoftmaxOnceTrained(nn.Module):
    def forward(self, logits):
        return logits if self.training else logits.softmax(1)


@pytest.mark.parametrize(("outputs", "end"), [(1, nn.Sigmoid()), (2, nn.Softmax(1)), (2, SoftmaxOnceTrained())])
def test_a_closing_activation_changes_nothing(outputs, end):
    body = nn.Conv2d(3, outputs, 1)
    plain, closed = (dubito.train(each, pairs(), "segmentation", **QUICK) for each in (body, nn.Sequential(body, end)))
    images = pairs()[0][0][None]
    torch.testing.assert_close(closed.plain()(images).probs, plain.plain()(images).probs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("rim", [0, 2])
def test_a_map_without_padding_is_not_stretched(rim):
    model, data = nn.Conv2d(3, 2, 5), pairs(32)
    given = [(image, mask[rim : 8 - rim, rim : 8 - rim]) for image, mask in data]
    p = dubito.train(model, given[4:], "segmentation", val=given[:4], **QUICK)
    assert accuracy(p.plain(), data) > 0.8


def test_a_size_that_the_model_cannot_take_is_padded():
    def even_only(net, x):
        return net.head(net.stem(x) + 0 * F.interpolate(F.avg_pool2d(net.stem(x), 2), scale_factor=2))

    data = [(image[:, :7, :5], mask[:7, :5]) for image, mask in pairs(32)]
    assert accuracy(dubito.train(nets.Custom(even_only), data, "segmentation", **QUICK).plain(), data) > 0.8


def test_white_objects_are_refused_with_any_number_of_classes():
    with pytest.raises(dubito.DubitoError, match="only 0 and 255"):
        dubito.train(nn.Conv2d(3, 5, 1), [(image, mask * 255) for image, mask in pairs()], "segmentation")


def test_a_val_that_is_numbered_otherwise_is_refused_once_that_shows():
    val = [replace(each, target=1 - each.target) for each in squares(12, 50)]
    with pytest.raises(dubito.DubitoError, match="val does not number its classes"):
        dubito.train(net(noisy=False), squares(8), "segmentation", val=val, **QUICK | {"epochs": 30})
