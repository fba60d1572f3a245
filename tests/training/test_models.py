import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.models import BayesianUNet, Classifier, LightFPN, MultiTaskFPN, SegNet, SegNetBasic, SmallConvNet
from dubito.models.votes import centroid_offsets, instances_from_votes
from dubito.nn import LearnedTaskWeights, median_frequency_weights

TINY_DINO = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2, "mlp_ratio": 1, "image_size": 28}
TINY_DINO |= {"patch_size": 14, "use_swiglu_ffn": False, "layer_norm_eps": 1e-6, "qkv_bias": True}


def test_the_segnets_have_their_published_size():
    with torch.device("meta"):
        assert [sum(each.numel() for each in net(11).parameters()) for net in (SegNet, SegNetBasic)] == [
            29_449_355,
            1_416_587,
        ]


@pytest.mark.parametrize("architecture", [SegNet, SegNetBasic])
@pytest.mark.parametrize("placement", ["encoder", "decoder", "encoder_decoder", "centre", "central", "classifier"])
def test_each_placement_has_its_noise_where_it_says(architecture, placement):
    deepest = 4 if architecture is SegNet else 3
    down, up = {
        "encoder": (range(deepest + 1), ()),
        "decoder": ((), range(deepest + 1)),
        "encoder_decoder": (range(deepest + 1), range(deepest + 1)),
        "centre": ([deepest], ()),
        "central": (range(2, deepest + 1), range(2, deepest + 1)),
        "classifier": ((), [0]),
    }[placement]
    model = architecture(3, placement, width=4).eval()
    lines = dubito.wrap(model, samples=2).explain(torch.randn(1, 3, 45, 60)).splitlines()
    expected = [f"encoder_dropout.{unit}" for unit in down] + [f"decoder_dropout.{unit}" for unit in reversed(up)]
    assert [line.strip() for line in lines if line.startswith("  ")] == [
        f"{site}: dropout at rate 0.5, the model's own" for site in expected
    ]


def test_segnet_starts_from_vgg16(monkeypatch):
    vgg = timm.models.vgg.VGG(timm.models.vgg.cfgs["vgg16"], mlp_ratio=0.001, norm_layer=nn.BatchNorm2d).eval()
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained: vgg)
    model, features = SegNet(3, pretrained=True).eval(), (images := torch.randn(1, 3, 32, 32))
    for unit in model.encoders:
        features = nn.functional.max_pool2d(unit(features), 2)
    assert_close(features, vgg.features(images))


@pytest.mark.parametrize(
    "create",
    [
        lambda: SegNet(3, "centre", width=4),
        lambda: SegNetBasic(3, width=4),
        lambda: BayesianUNet(3, width=2),
        lambda: LightFPN("test_resnet", 3, width=8, detail=4),
        lambda: LightFPN("test_convnext", 3, width=8),
        lambda: LightFPN("test_vit", 3, width=8),
        lambda: LightFPN("swin_tiny_patch4_window7_224", 3, width=8),
        lambda: LightFPN(TINY_DINO, 3, width=8),
        lambda: MultiTaskFPN("test_resnet", 3, width=8),
        lambda: Classifier("test_efficientnet", 3),
        lambda: SmallConvNet(3, width=2),
    ],
)
def test_each_takes_an_odd_size_on_the_fast_path_and_is_rebuilt(create, tmp_path):
    model, images = create().eval(), torch.randn(2, 3, 45, 61)
    p = dubito.wrap(model, samples=3)
    shape = (2, 3) if isinstance(model, (Classifier, SmallConvNet)) else (2, 3, 45, 61)
    assert p(images).shape == shape and p.placed.where == "own"
    assert_close(p(images).probs, dubito.wrap(model, samples=3, runner="plain")(images).probs, atol=1e-4, rtol=0)
    p.save(tmp_path)
    assert_close(dubito.load(tmp_path)(images).probs, p(images).probs)


def test_median_frequency_weights_have_their_known_values():
    assert median_frequency_weights([torch.tensor([[0, 0, 0, 1, -1], [0, 0, 2, 2, -1]])]).tolist() == pytest.approx(
        [0.8, 2, 1]
    )
    assert median_frequency_weights([torch.tensor([0, 0, 0, 0, 1, 3, 3])]).tolist() == pytest.approx([0.5, 2, 0, 1])


def test_learned_task_variances_settle_at_their_optimum_and_skip_a_missing_task():
    weights = LearnedTaskWeights({"labels": "classes", "depth": "gaussian", "offsets": "laplace", "absent": "gaussian"})
    optimizer = torch.optim.SGD(weights.parameters(), 0.5)
    for _ in range(300):
        optimizer.zero_grad()
        weights({"labels": torch.tensor(0.3), "depth": torch.tensor(5.0), "offsets": torch.tensor(2.0)}).backward()
        optimizer.step()
    assert weights.log_vars.exp().tolist() == pytest.approx([0.6, 5, 8, 1], rel=1e-3)


def test_exact_votes_give_the_instances_even_one_cut_in_two():
    instances = np.zeros((40, 60), int)
    instances[5:20, 5:15] = instances[5:20, 25:30] = 7
    instances[5:35, 15:25], instances[30:36, 40:55] = 3, 900
    offsets = centroid_offsets(instances)
    assert offsets[:, 30, 40].tolist() == [7, 2.5] and np.isnan(offsets[:, 0, 0]).all()
    found = instances_from_votes(offsets + np.random.default_rng(0).normal(0, 0.3, offsets.shape), instances > 0)
    assert len(set(zip(instances.flat, found.flat, strict=True))) == 4 == len(np.unique(found))
    assert not instances_from_votes(offsets, np.zeros_like(instances)).any()
