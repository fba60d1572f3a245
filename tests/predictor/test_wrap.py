import copy
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import nets
import numpy as np
import pytest
import segmentation_models_pytorch as smp
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from PIL import Image
from torch import nn
from torch.testing import assert_close

import dubito
from benchmarks.cases import warmed_up
from dubito import DubitoError


def fingerprint(model):
    tensors = {name: (value.tolist(), value.stride()) for name, value in model.state_dict().items()}
    modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks), list(vars(m))) for m in model.modules()]
    return tensors, modules, torch.get_rng_state().tolist()


@pytest.mark.parametrize("options", [{}, {"runner": "plain"}, {"where": "head"}, {"method": "none"}])
def test_the_model_and_the_generator_are_left_as_they_were(options):
    model, images = nets.segmenter().train(), nets.images()
    model[2].eval()
    before = fingerprint(model)
    predictor = dubito.wrap(model, "segmentation", **options)
    predictor(images)
    predictor.explain()
    with pytest.raises(DubitoError, match=r"failed on a float32 input of shape \(2, 1, 20, 24\)"):
        predictor(images[:, :1])
    assert fingerprint(model) == before
    assert images.equal(nets.images())


def test_a_model_that_caches_tensors_can_still_train():
    def cached(net, x):
        net.table = getattr(net, "table", torch.ones(1))
        return net.head(net.drop(net.stem(x))) * net.table

    model = nets.Custom(cached)
    dubito.wrap(model, "segmentation")(nets.images())
    model(nets.images()).sum().backward()
    assert model.head.weight.grad.any()


def test_method_none_is_the_plain_softmax():
    model, images = nets.classifier().eval(), nets.images()
    out = dubito.wrap(model, "classification", "none")(images)
    assert_close(out.probs, model(images).softmax(1))
    assert not out.epistemic.any() and out.draws is None


def test_draws_follow_the_distribution_of_torch_dropout():
    model, images = nets.segmenter(dropout=nn.Dropout).eval(), 3 * nets.images(1, 8, 8)
    out = dubito.wrap(model, "regression", samples=2000)(images)
    model[3].train()
    reference = F.interpolate(model(images.expand(20_000, -1, -1, -1)), (8, 8), mode="bilinear")
    assert_close(out.mean[0], reference.mean(0), atol=0.02, rtol=0)
    assert_close(out.epistemic[0], reference.var(0), atol=0, rtol=0.15)


def test_stratified_draws_give_a_more_accurate_mean():
    def error(stratified):
        predictor = dubito.wrap(nets.segmenter(rate=0.25), "segmentation", samples=8, stratified=stratified)
        return torch.stack([predictor(nets.images(), seed=seed).probs for seed in range(10)]).std(0).mean()

    assert error(True) < error(False) / 3


def test_results_depend_on_the_seed_and_not_on_the_batch():
    predictor, images = dubito.wrap(nets.Custom(nets.reused_modules), "segmentation"), nets.images(3)
    out = predictor(images)
    assert out.epistemic.equal(predictor(images).epistemic)
    assert not out.epistemic.equal(predictor(images, seed=1).epistemic)
    assert_close(out.epistemic[1:2], predictor(images[1:2]).epistemic)


def test_threads_may_share_a_model():
    predictor = dubito.wrap(nets.segmenter(rate=0), "segmentation")
    with ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda seed: predictor(nets.images(), seed=seed), range(8)))
    assert all(out.probs.equal(predictor(nets.images(), seed=seed).probs) for seed, out in enumerate(outs))


def tiny_vit():
    config = transformers.ViTConfig(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16, image_size=64
    )
    return transformers.ViTForImageClassification(config)


def lraspp():
    return warmed_up(torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None))


@pytest.mark.parametrize(
    ("create", "site"),
    [
        (
            lambda: timm.create_model("resnet10t", drop_rate=0.3),
            "ResNet: dropout at rate 0.3, the model's own",
        ),
        (lambda: timm.create_model("resnet10t"), "fc: dropout at rate 0.1, added"),
        (tiny_vit, "classifier: dropout at rate 0.1, added"),
        (lraspp, "classifier.high_classifier: channel dropout"),
        (
            lambda: smp.Unet("resnet18", encoder_weights=None, aux_params={"classes": 3}),
            "segmentation_head.0: channel",
        ),
    ],
)
def test_library_models_get_noise_that_reaches_the_output(create, site):
    predictor, images = dubito.wrap(create(), samples=4), nets.images(2, 64, 64)
    assert len(predictor(images, draws=True).draws.unique(dim=0)) == 4
    assert site in predictor.explain()


def test_explain_works_before_any_call():
    assert "4: channel dropout at rate 0.1, added" in dubito.wrap(nets.segmenter(rate=0), "segmentation").explain()


def test_named_sites_replace_the_models_own():
    text = dubito.wrap(nets.Custom(nets.residual_in_place), "segmentation", where=["he*"], rate=0.2).explain()
    assert "head: channel dropout at rate 0.2, added" in text and "model's own" not in text


def test_an_input_that_skips_the_dropout_still_gets_noise():
    model = nets.Custom(lambda net, x: net.head(net.drop(net.stem(x)) if x.mean() > 0 else net.stem(x)))
    predictor = dubito.wrap(model, "segmentation")
    assert all(predictor(nets.images() + shift).epistemic.mean() > 1e-4 for shift in (1, -1))


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: (y, y.mean()),
        lambda y: [y.mean((2, 3)), y],
        lambda y: {"seg": y},
        lambda y: SimpleNamespace(logits=y, x=-y),
    ],
)
def test_packed_outputs(pack):
    def predict(pack):
        return dubito.wrap(nets.Custom(lambda net, x: pack(nets.residual_in_place(net, x))), "segmentation")(
            nets.images()
        )

    assert_close(predict(pack).probs, predict(lambda y: y).probs)


def test_a_width_that_breaks_the_network_is_padded():
    predictor, images = (
        dubito.wrap(smp.FPN("resnet18", encoder_weights=None, classes=3), samples=3),
        nets.images(1, 50, 75),
    )
    expected = predictor(F.pad(images, (0, 21, 0, 14), mode="replicate")).probs[..., :50, :75]
    assert predictor(images).probs.equal(expected) and predictor(images).probs.equal(expected)


def test_a_map_that_loses_its_edge_stays_aligned():
    model = nets.Custom(lambda net, x: F.interpolate(F.max_pool2d(x[:, :2], 8), scale_factor=8))
    images = torch.zeros(1, 3, 38, 38)
    images[:, 1, :, 24:] = 1
    assert dubito.wrap(model, "segmentation", "none")(images).labels.equal(images[:, 1].long())


@pytest.mark.parametrize("outputs", ["logits", "probs"])
def test_the_binary_forms_agree(outputs):
    def predict(finish, outputs):
        model = nets.Custom(lambda net, x: finish(nets.residual_in_place(net, x)[:, :1]))
        return dubito.wrap(model, "segmentation", outputs=outputs)(nets.images())

    one = predict(lambda z: z[:, 0] if outputs == "logits" else z.sigmoid(), outputs)
    two = predict(lambda z: torch.cat([-z / 2, z / 2], 1), "logits")
    assert_close((one.probs, one.epistemic), (two.probs, two.epistemic))


def test_150_classes_and_volumes():
    assert dubito.wrap(nets.segmenter(150), "segmentation")(nets.images()).probs.sum(1).allclose(torch.ones(1))
    model = nn.Sequential(nn.Conv3d(1, 6, 3, 2, 1), nn.Dropout3d(0.3), nn.Conv3d(6, 3, 1))
    volume = torch.randn(2, 1, 6, 8, 10)
    out = dubito.wrap(model, "segmentation")(volume, draws=True)
    assert out.epistemic.shape == (2, 6, 8, 10) and out.epistemic.min() > 0
    assert_close(out.probs, out.draws.mean(0))


@pytest.mark.parametrize(
    "pack", [lambda a, b: (a, b), lambda a, b: torch.cat([a, b], 1), lambda a, b: {"log_var": b, "mu": a}]
)
def test_a_variance_head_gives_the_aleatoric_part(pack):
    def forward(net, x):
        mean = nets.residual_in_place(net, x)[:, :1]
        return pack(mean, torch.full_like(mean, 4.0).log())

    out = dubito.wrap(nets.Custom(forward), "regression", outputs="mean_log_var")(nets.images(), draws=True)
    assert_close(out.aleatoric, torch.full((2, 1, 20, 24), 4.0))
    assert_close((out.mean, out.epistemic), (out.draws.mean(0), out.draws.var(0, correction=0)))


def test_vector_regression_has_the_known_dropout_variance():
    model, x = nn.Sequential(nn.Dropout(0.2), nn.Linear(3, 2)).eval(), torch.randn(5, 3)
    out = dubito.wrap(model, "regression", samples=5000)(x)
    assert_close(out.mean, model(x))
    assert_close(out.epistemic, 0.25 * x**2 @ model[1].weight.T ** 2, rtol=0.06, atol=0)


def test_a_closing_squeeze_may_take_a_batch_of_one():
    predictor = dubito.wrap(nets.Custom(lambda net, x: net.drop(x).mean((1, 2, 3)).squeeze()), "regression")
    assert_close(predictor(nets.images()[:1]).mean, predictor(nets.images()).mean[:1])


def test_predict_takes_paths_pil_images_and_arrays(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(30, 41, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    predictor = dubito.wrap(nets.segmenter(), "segmentation", size=(16, 16))
    outs = [predictor.predict(each) for each in (pixels, Image.fromarray(pixels), tmp_path / "a.png")]
    assert outs[0].labels.shape == (1, 30, 41)
    assert all(out.probs.equal(outs[0].probs) for out in [*outs, *predictor.stream([pixels])])
    assert_close(predictor.predict(pixels.astype(np.uint16) * 257).probs, outs[0].probs, atol=0.01, rtol=0)


def test_timm_preprocessing_matches_timm():
    model = timm.create_model("resnet10t")
    pixels = np.asarray(Image.radial_gradient("L").resize((400, 300)).convert("RGB"))
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(Image.fromarray(pixels))
    assert_close(dubito.wrap(model).prepare(pixels)[0], expected, atol=0.04, rtol=0)


def broken():
    model = copy.deepcopy(nets.segmenter())
    model[4].bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: dubito.wrap(nets.segmenter()), "give task as one of"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", "magic"), "no method 'magic'"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", samples=0), "samples is 0"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", rate=1), "rate is 1"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", where="nowhere"), "names no module"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", colour=1), "colour is no option"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", device="cuda:99"), "Cannot use device"),
        (lambda: dubito.wrap(nets.segmenter(), "classification")(nets.images()), "use task 'segmentation'"),
        (lambda: dubito.wrap(nets.classifier(), "segmentation")(nets.images()), "use task 'classification'"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation")(nets.images()[0]), "check the size"),
        (lambda: dubito.wrap(nn.Conv2d(3, 3, 1), "segmentation")(nets.images()[0]), "give a batch"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation", class_names="ab")(nets.images()), "2 class names for 4"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation")("photo.jpg"), r"use \.predict"),
        (
            lambda: dubito.wrap(nets.segmenter(), "segmentation", outputs="probs")(nets.images()),
            "not probabilities",
        ),
        (
            lambda: dubito.wrap(nets.segmenter(rate=0), "segmentation", where="own")(nets.images()),
            "No dropout reaches",
        ),
        (lambda: dubito.wrap(broken(), "segmentation")(nets.images()), "NaN or infinity; check its weights"),
        (lambda: dubito.wrap(broken(), "regression")(nets.images()), "NaN or infinity"),
        (lambda: dubito.wrap(nets.segmenter(), "segmentation")(nets.images() * torch.nan), "check the input"),
        (
            lambda: dubito.wrap(nets.Custom(lambda net, x: {"a": x, "b": -x}), "segmentation")(nets.images()),
            "output_key=",
        ),
    ],
)
def test_bad_input_gets_one_clear_line(attempt, message):
    with pytest.raises(DubitoError, match=message) as caught:
        attempt()
    assert "\n" not in str(caught.value)


def test_one_number_normalises_every_channel():
    predictor = dubito.wrap(nets.segmenter(), "segmentation", mean=0.5, std=0.25)
    assert predictor.prepare(torch.zeros(4, 4, 3).byte().numpy()).equal(torch.full((1, 3, 4, 4), -2.0))
