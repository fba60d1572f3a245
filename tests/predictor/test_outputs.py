"""What a model's output means, and where it lies."""

import nets
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import dubito
from dubito import DubitoError


def ending_in(finish):
    return nets.Custom(lambda net, x: finish(net.head(net.drop_channels(net.stem(x))))).eval()


def two_sided(probs):
    probs = probs[:, None] if probs.ndim == 3 else probs
    return torch.cat([1 - probs, probs], 1) if probs.shape[1] == 1 else probs


GIVE_PROBS = {
    "sigmoid": lambda z: z[:, :1].sigmoid(),
    "in place": lambda z: z[:, :1].clone().sigmoid_(),
    "squeezed": lambda z: z[:, :1].sigmoid().squeeze(1),
    "clamped": lambda z: z[:, :1].sigmoid().clamp(1e-4, 1 - 1e-4),
    "both sides": lambda z: torch.cat([1 - z[:, :1].sigmoid(), z[:, :1].sigmoid()], 1),
    "softmax": lambda z: z.softmax(1).type_as(z).contiguous(),
    "resized": lambda z: F.interpolate(F.avg_pool2d(z, 2).softmax(1), scale_factor=2, mode="bicubic"),
    "channels last": lambda z: z.movedim(1, -1).softmax(-1).movedim(-1, 1),
    "averaged": lambda z: torch.stack([z.softmax(1), (2 * z).softmax(1)]).mean(0),
    "exp of log": lambda z: z.log_softmax(1).exp(),
    "blurred": lambda z: F.conv2d(z[:, :1].sigmoid(), torch.ones(1, 1, 3, 3) / 9, padding=1),
}
GIVE_LOGITS = {
    "log softmax": lambda z: z.log_softmax(1),
    "log of softmax": lambda z: z.softmax(1).clamp(min=1e-9).log(),
    "gated": lambda z: z * z.mean((2, 3), keepdim=True).sigmoid(),
    "attention": lambda z: z.softmax(-1) @ z.transpose(2, 3) @ z,
    "fixed layer": lambda z: F.conv2d(z.sigmoid(), torch.eye(4)[..., None, None] - 0.5),
}


@pytest.mark.parametrize("name", GIVE_PROBS | GIVE_LOGITS)
def test_the_last_steps_decide_between_probabilities_and_logits(name):
    model, images = ending_in((GIVE_PROBS | GIVE_LOGITS)[name]), nets.images()
    expected = two_sided(model(images)) if name in GIVE_PROBS else model(images).softmax(1)
    assert_close(dubito.wrap(model, "segmentation", "none")(images).probs, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [{"runner": "plain"}, {}, {"method": "laplace", "closed_form": False}, {"method": "ensemble", "steps": 5}],
)
def test_a_closing_sigmoid_changes_no_result(options, tmp_path):
    data = [(nets.images(8), nets.images(8)[:, 0].gt(0).long())]
    models = ending_in(GIVE_PROBS["squeezed"]), ending_in(lambda z: z[:, :1])
    ours, theirs = (dubito.wrap(each, "segmentation", **options).fit(data, novelty=False) for each in models)
    ours.save(tmp_path)
    for each in (ours, dubito.load(tmp_path, model=models[0])):
        assert_close(each(nets.images()).probs, theirs(nets.images()).probs, atol=1e-4, rtol=0)


def test_an_activation_that_is_added_later_is_seen():
    model = nets.segmenter().eval()
    predictor = dubito.wrap(model, "segmentation", "none")
    labels = predictor(F.avg_pool2d(nets.images(), 20)).probs
    model.append(nn.Softmax(1))
    assert_close(predictor(F.avg_pool2d(nets.images(), 20)).probs, labels)


def test_deep_supervision_gives_its_finest_map():
    predictor = dubito.wrap(ending_in(lambda z: [-F.avg_pool2d(z, 2), z, -F.avg_pool2d(z, 4)]), "segmentation", "none")
    assert_close(predictor(nets.images()).probs, ending_in(lambda z: z)(nets.images()).softmax(1))


@pytest.mark.parametrize(
    ("finish", "task", "options", "message"),
    [
        (lambda z: [-z, z], "segmentation", {}, "output_key"),
        (lambda z: (z.mean((2, 3)).repeat(1, 9), z.mean((2, 3))), "classification", {}, "output_key"),
        (lambda z: {"a": z, "b": -z}, "regression", {"outputs": "mean_log_var"}, "which is the log variance"),
        (lambda z: z.sigmoid(), "segmentation", {}, "several labels"),
        (lambda z: z.sigmoid(), "segmentation", {"outputs": "probs"}, "several labels"),
        (lambda z: z[:, :1].sigmoid(), "segmentation", {"outputs": "logits"}, "would all mean class 1"),
        (lambda z: 255 * z[:, :1].sigmoid(), "segmentation", {}, "scaling"),
        (lambda z: z.movedim(1, -1), "segmentation", {}, "classes last"),
        (lambda z: {"logits": z[:, :, 0, :3], "pred_masks": z}, "segmentation", {}, "queries are not classes"),
    ],
)
def test_an_unclear_output_is_refused(finish, task, options, message):
    with pytest.raises(DubitoError, match=message) as caught:
        dubito.wrap(ending_in(finish), task, **options)(nets.images())
    assert "outputs='logits'" not in str(caught.value)


def test_an_ensemble_must_agree_on_its_activation():
    with pytest.raises(DubitoError, match="some do not"):
        dubito.wrap([ending_in(lambda z: z), ending_in(lambda z: z.softmax(1))], "segmentation")(nets.images())


def middle_of(kernel, stride=1, axes=2):
    """It copies the pixel in the middle of each window."""
    layer = (nn.Conv2d, nn.Conv3d)[axes - 2](1, 1, kernel, stride, bias=False)
    layer.weight.data.zero_()[(0, 0, *[kernel // 2] * axes)] = 1
    return layer


@given(st.integers(1, 17), st.integers(36, 70), st.integers(36, 70))
def test_a_map_without_padding_lies_where_it_belongs(margin, height, width):
    images = torch.rand(2, 1, height, width)
    assert_close(dubito.wrap(middle_of(2 * margin + 1), "regression", "none")(images).mean, images)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (middle_of(33), (64, 64)),
        (middle_of(17, 2), (47, 47)),
        (middle_of(5, axes=3), (12, 14, 16)),
        (nn.Sequential(middle_of(9), nn.AvgPool2d(4), nn.Upsample(scale_factor=4, mode="bilinear")), (56, 72)),
        (nn.ZeroPad2d(-6), (40, 40)),
    ],
)
def test_other_maps_of_the_middle(model, size):
    ramp = torch.arange(size[-1]).float().expand(1, 1, *size)
    assert_close(dubito.wrap(model, "regression", "none")(ramp).mean[..., 4:-4], ramp[..., 4:-4], atol=0.51, rtol=0)


@pytest.mark.parametrize(
    "model",
    [nn.AvgPool2d(4), nn.AvgPool2d(14), nn.AvgPool2d(3), nn.AdaptiveAvgPool2d(30), nn.Upsample(scale_factor=0.75)],
)
def test_a_smaller_map_of_the_whole_is_stretched(model):
    images = torch.rand(1, 1, 84, 84)
    expected = F.interpolate(model(images), (84, 84), mode="bilinear")
    assert_close(dubito.wrap(model, "regression", "none")(images).mean, expected)


def test_a_model_without_padding_fits_and_finds_novelty_in_place(quick_fits):
    model = nn.Sequential(nn.Conv2d(3, 8, 9), nn.ReLU(), nn.Conv2d(8, 8, 9), nn.ReLU(), nn.Conv2d(8, 2, 1))
    train, val = ([(each, each[:, 0].gt(0).long())] for each in (nets.images(10, 48, 48, seed) for seed in (0, 1)))
    predictor, odd = dubito.wrap(model, "segmentation", "laplace").fit(train).calibrate(val), nets.images(1, 48, 48)
    odd[..., 12:20, 24:32] += 30
    reached = (predictor(odd).novelty != predictor(nets.images(1, 48, 48)).novelty)[0].nonzero()
    assert_close(torch.cat(reached.aminmax(dim=0)), torch.tensor([4, 16, 27, 39]), atol=4, rtol=0)


def test_a_model_without_padding_that_takes_one_size_is_refused():
    model = nets.Custom(lambda net, x: F.conv2d(x, torch.ones(2, 3, 17, 17)) + torch.zeros(32, 32))
    with pytest.raises(DubitoError, match="where its map lies"):
        dubito.wrap(model, "segmentation", "none")(nets.images(1, 48, 48))


@pytest.mark.parametrize("task", ["regression", "segmentation"])
def test_a_larger_map_keeps_its_size(task, quick_fits):
    model, images = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.PixelShuffle(2)), nets.images(10, 16, 20)
    expected = model(images).detach()
    out = dubito.wrap(model, task, "none")(images)
    assert_close(*((out.mean, expected) if task == "regression" else (out.probs, expected.softmax(1))))
    targets = expected + 0.1 * torch.randn_like(expected) if task == "regression" else expected.argmax(1)
    predictor = dubito.wrap(model, task, "ensemble", steps=3).fit([(images, targets)])
    predictor.calibrate([(images + 0.01, targets)])
    pixels = np.zeros((16, 20, 3), np.uint8)
    for each in (predictor.predict(pixels), *predictor.stream([pixels] * 2)):
        assert each.map_size == each.novelty.shape[-2:] == (32, 40)


def test_a_tensor_subclass_gives_plain_results():
    class Tagged(torch.Tensor):
        def new_empty(self, size, dtype=None, device=None, requires_grad=False):
            return torch.empty(size, dtype=dtype or self.dtype).as_subclass(Tagged)

    expected = dubito.wrap(ending_in(lambda z: z), "segmentation")(nets.images()).probs
    out = dubito.wrap(ending_in(lambda z: z.as_subclass(Tagged)), "segmentation")(nets.images().as_subclass(Tagged))
    assert type(out.probs) is torch.Tensor and out.probs.equal(expected)


def tokens(layout):
    def forward(net, x):
        features = net.stem(x)[..., :4, :4]
        windows = features.unflatten(3, (2, 2))
        return net.head(features + layout(net, windows).reshape(features.shape))

    return nets.Custom(forward)


def dropped_as(order, start, end):
    def layout(net, windows):
        moved = windows.permute(order)
        return net.drop(moved.flatten(start, end)).view(moved.shape).permute(np.argsort(order).tolist())

    return layout


@pytest.mark.parametrize("batch", [2, 4, 6])
@pytest.mark.parametrize(
    "create",
    [
        lambda: tokens(dropped_as((0, 3, 1, 2, 4), 0, 1)),
        lambda: tokens(dropped_as((3, 0, 2, 1, 4), 0, 1)),
        lambda: tokens(dropped_as((2, 0, 3, 1, 4), 1, 2)),
        lambda: nets.Custom(nets.own_randomness),
    ],
)
def test_a_result_does_not_depend_on_its_place_in_the_batch(create, batch):
    predictor, images = dubito.wrap(create(), "segmentation", samples=4), nets.images(batch, 4, 4)
    alone = torch.cat([predictor(image[None], draws=True).draws for image in images], 1)
    assert_close(predictor(images, draws=True).draws, alone)


def test_windowed_attention_with_as_many_heads_as_images():
    model = torchvision.models.SwinTransformer([2, 2], 6, [2], [3], [4, 4], dropout=0.2, attention_dropout=0.3)
    predictor, images = dubito.wrap(model, "classification", samples=4), nets.images(3, 16, 16)
    predictor.fit([nets.images(12, 16, 16, seed=1)])
    together, alone = predictor(images), predictor(images[2:])
    assert_close((together.probs[2:], together.novelty[2:]), (alone.probs, alone.novelty))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA out of memory."), RuntimeError("MPS backend out of memory")]
)
def test_running_out_of_memory_is_no_wrong_size(error):
    sizes = set()

    def exhausted(net, x):
        sizes.add(x.shape[2:])
        raise error

    with pytest.raises(DubitoError, match="ran out of memory") as caught:
        dubito.wrap(nets.Custom(exhausted), "segmentation")(nets.images())
    assert isinstance(caught.value, torch.OutOfMemoryError) and sizes == {(20, 24)}


class UnpaddedUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Conv2d(1, 4, 5), nn.Conv2d(4, 4, 5), nn.Conv2d(8, 2, 5)

    def forward(self, x):
        skip = self.down(x).relu()
        deep = F.interpolate(self.middle(F.max_pool2d(skip, 4)), scale_factor=4)
        return self.up(torch.cat([deep, torchvision.transforms.functional.center_crop(skip, deep.shape[2:])], 1))


@pytest.mark.parametrize("size", [(48, 60), (100, 64)])
def test_an_unpadded_unet_keeps_its_own_values_in_the_middle(size):
    model, images = UnpaddedUNet(), torch.randn(1, 1, *size)
    probs = dubito.wrap(model, "segmentation", "none")(images).probs
    assert probs.shape[2:] == images.shape[2:]
    assert_close(probs[..., 12:-12, 12:-12], model(images).softmax(1))
