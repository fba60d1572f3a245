"""Flips and scales, and that each task undoes them."""

import nets
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import dubito

SMOOTH = F.interpolate(torch.randn(2, 3, 3, 4, generator=torch.Generator().manual_seed(0)), (40, 56), mode="bicubic")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Conv2d(3, 3, 1), function

    def forward(self, images):
        return self.function(self.layer(images))


def of_size(multiple=1, only=None):
    def function(maps):
        if maps.shape[2] % multiple or maps.shape[3] % multiple or only not in (None, maps.shape[2:]):
            raise ValueError("wrong size")
        return maps

    return function


def test_the_draws_are_the_views_turned_back():
    model, expected = nets.segmenter().eval(), []
    for size in ((40, 56), (20, 28)):
        view = F.interpolate(SMOOTH, size, mode="bilinear")
        expected += [
            F.interpolate(each, size, mode="bilinear") for each in (model(view), model(view.flip(-1)).flip(-1))
        ]
    expected = torch.stack([F.interpolate(each, (40, 56), mode="bilinear").softmax(1) for each in expected])
    out = dubito.wrap(model, "segmentation", "tta", scales=[0.5])(SMOOTH, draws=True)
    assert_close(out.draws, expected.detach())
    assert out.epistemic.mean() > 1e-5


@pytest.mark.parametrize("task", ["segmentation", "multilabel_segmentation"])
@pytest.mark.parametrize(
    "function",
    [
        of_size(),
        of_size(32),
        of_size(only=(40, 56)),
        lambda maps: F.avg_pool2d(maps, 2),
        lambda maps: maps[..., 4:-4, 4:-4],
    ],
    ids=["any size", "padded", "one size", "half size", "middle only"],
)
def test_a_model_that_reads_single_pixels_agrees_with_itself_in_every_view(task, function):
    draws = dubito.wrap(Function(function), task, "tta")(SMOOTH, draws=True).draws
    assert len(draws) == 6 and (draws - draws[0]).abs().mean((1, 2, 3, 4)).max() < 0.004
    assert (draws[0] - draws[0].flip(-1)).abs().mean() > 0.04


def test_a_classifier_of_one_fixed_size_gets_views_of_that_size():
    model = nn.Sequential(nn.Flatten(), nn.Linear(3 * 32 * 32, 4))
    draws = dubito.wrap(model, "classification", "tta")(images := torch.randn(2, 3, 32, 32), draws=True).draws
    shrunk = F.pad(F.interpolate(images, 24, mode="bilinear"), (0, 8, 0, 8), "replicate")
    assert_close(draws[2], model(shrunk).softmax(1))


class BrightBox(nn.Module):
    """It finds the pixels that are bright, and gives their mask."""

    def forward(self, images):
        found = []
        for mask in images[:, 0] > 0.5:
            rows, columns = mask.nonzero().T
            box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])[None].float()
            found.append({"boxes": box, "scores": torch.tensor([0.9]), "labels": torch.zeros(1), "masks": mask[None]})
        return found


@pytest.mark.parametrize("task", ["detection", "instances"])
def test_an_object_is_found_in_its_place_in_every_view(task):
    images = torch.zeros(1, 3, 64, 96)
    images[..., 8:40, 12:20] = images[..., 32:40, 12:44] = 1
    out = dubito.wrap(BrightBox(), task, "tta", classes=1)(images)
    assert out.count.tolist() == [1]
    assert_close(out.boxes, torch.tensor([[12.0, 8, 44, 40]]), atol=0.5, rtol=0)
    if task == "instances":
        assert (out.masks[0] - images[0, 0]).abs().sum() < 0.25 * images[0, 0].sum()


def test_values_that_a_mirror_or_zoom_would_change_are_never_shown_one():
    def centre_in_pixels(maps):
        return (maps[:, :1].softmax(3) * torch.arange(maps.shape[3])).sum(3).mean(2)

    def flow(maps):
        return torch.cat(torch.gradient(maps[:, :1], dim=(2, 3)), 1)

    for function in (centre_in_pixels, flow):
        predictor = dubito.wrap(Function(function), "regression", "tta")
        expected = predictor.plain()(SMOOTH).mean
        assert (predictor(SMOOTH).mean - expected).abs().mean() < 0.03 * expected.abs().mean()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("torchscript")
def test_it_needs_nothing_but_calls_of_the_model():
    model = nets.classifier().eval()
    traced = dubito.wrap(torch.jit.trace(model, SMOOTH), "classification", "tta")
    assert_close(traced(SMOOTH).epistemic, dubito.wrap(model, "classification", "tta")(SMOOTH).epistemic)


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_fit_drops_the_mirror_where_it_changes_the_class(is_symmetric):
    def logits(maps):
        left = maps[:, 0].tensor_split(2, 2)[0]
        return 10 * left.mean((1, 2))[:, None] * torch.tensor([0, 1])

    model, images = Function(logits), F.interpolate(torch.randn(64, 3, 1, 2), (8, 8))
    mirrored = model(images.flip(-1)) if is_symmetric else 0
    labelled = [(images, (model(images) + mirrored).argmax(1))]
    assert dubito.wrap(model, "classification", "tta").fit(labelled, novelty=False).posterior.flip == is_symmetric


def test_mistakes_are_named():
    with pytest.raises(dubito.DubitoError, match="no image to mirror"):
        dubito.wrap(nn.Linear(4, 2), "classification", "tta")(torch.randn(3, 4))
    with pytest.raises(dubito.DubitoError, match="give factors from"):
        dubito.wrap(nets.segmenter(), "segmentation", "tta", scales=[0])
    with pytest.raises(dubito.DubitoError, match="every draw is the same"):
        dubito.wrap(nets.segmenter(), "segmentation", "tta", flip=False, scales=[1])
