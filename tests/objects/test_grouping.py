import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from objects.scenes import discs, grouped
from torch import nn
from torch.testing import assert_close
from torchvision.tv_tensors import BoundingBoxes

import dubito
from dubito.calibration.objects import ObjectCalibration
from dubito.core.objects import Objects
from dubito.models.embeddings import embedding_loss
from dubito.objects import instance_map, likely_mistakes, mask_entropy

BOX, FULL = [10, 10, 38, 24], [[1]]


class Fixed(nn.Module):
    def __init__(self, is_list=False, **parts):
        super().__init__()
        self.is_list, self.parts = is_list, {name: torch.tensor([each]) for name, each in parts.items()}

    def forward(self, images):
        return [self.parts] if self.is_list else {name: each[None].float() for name, each in self.parts.items()}


def test_an_observation_has_its_known_scores():
    out = grouped([[(BOX, [0.9], [[1, 1, 1, 1]])], [(BOX, [0.8], [[1, 1, 1, 1]])], [(BOX, [0.7], [[1, 1, 1, 0]])], []])
    assert (out.semantic.item(), out.count.item(), out.confidence.item()) == pytest.approx((0.8, 0.75, 0.6))
    assert (out.spatial.item(), out.hybrid.item()) == pytest.approx((11 / 12, 0.55), abs=0.01)
    assert out.masks[0, 15, [5, 15, 35]].tolist() == pytest.approx([0, 1, 2 / 3], abs=1e-4)
    assert out.total.item() == pytest.approx(-0.6 * math.log(0.6) - 0.4 * math.log(0.4))
    assert mask_entropy(out)[15, 15].item() == pytest.approx(0.56234, abs=1e-4)


@given(st.integers(0, 1000))
def test_boxes_get_the_moments_of_their_own_draws_in_any_order(seed):
    rng = np.random.default_rng(seed)
    boxes = np.array([[3, 3, 20, 20], [12, 5, 30, 22], [30, 20, 45, 36]]) + rng.normal(0, 0.4, (9, 3, 4))
    out = grouped([[(list(draw[n]), [0.9 - n / 10, 0.05]) for n in rng.permutation(3)] for draw in boxes])
    assert_close(out.boxes, torch.tensor(boxes.mean(0)).float())
    expected = np.stack([np.cov(boxes[:, n].T, bias=True) for n in range(3)])
    assert_close(out.box_covariance, torch.tensor(expected).float(), atol=1e-4, rtol=0)
    assert out.count.tolist() == [1, 1, 1]


def test_a_draw_gives_each_observation_at_most_one_member():
    twice = [(BOX, [0.9, 0]), ([11, 10, 38, 24], [0, 0.6])]
    out = grouped([twice, twice[::-1], twice])
    assert out.count.tolist() == [1, 1] and out.labels.tolist() == [0, 1] and not out.box_std.any()


def test_nothing_hundreds_and_the_border():
    nothing = grouped([[], []])
    assert nothing.boxes.shape == (0, 4) and nothing.image_scores()["total"].tolist() == [0]
    many = [([x, y, x + 8, y + 8], [0.9]) for x in range(-2, 240, 10) for y in range(-2, 200, 10)]
    out = grouped([many, many], size=(200, 240))
    assert len(out.boxes) == len(many) > 500 and out.boxes.min() == 0 and out.boxes[:, 2].max() == 240


def test_a_heads_own_noise_becomes_the_covariance_of_the_corners():
    model = Fixed(boxes=[10, 10, 30, 20], box_stds=[1, 2, 2, 2], probs=[0.9])
    covariance = dubito.wrap(model, "detection", "none")(torch.zeros(1, 3, 40, 50)).box_covariance[0]
    assert_close(covariance, torch.tensor([[2.0, 0, 0, 0], [0, 5, 0, 3], [0, 0, 2, 0], [0, 3, 0, 5]]))


@pytest.mark.parametrize(("apart", "kind", "instances"), [(1, "merge", (1,)), (3, "split", (1, 2))])
def test_draws_that_split_or_merge_are_listed(apart, kind, instances):
    one, two = [([5, 5, 45, 15], [0.9], FULL)], [([5, 5, 24, 15], [0.9], FULL), ([26, 5, 45, 15], [0.9], FULL)]
    out = grouped([two] * apart + [one] * (4 - apart))
    (doubt,) = likely_mistakes(out)
    assert (doubt.kind, doubt.instances, doubt.probability) == (kind, instances, 0.25)
    assert instance_map(out).unique().tolist() == [0, *instances]


def test_the_embedding_loss_has_its_known_value():
    embeddings, ids = torch.tensor([[0.0], [2], [3], [5]], requires_grad=True), torch.tensor([4, 4, 9, 9])
    assert embedding_loss(embeddings, ids, margin=2).item() == pytest.approx(2)
    (gradient,) = torch.autograd.grad(
        embedding_loss(embeddings * 0, ids, 2) + embedding_loss(embeddings[:0], ids[:0], 2), embeddings
    )
    assert gradient.isfinite().all()


@given(st.integers(0, 1000))
def test_clean_embeddings_are_clustered_into_their_instances(seed):
    ids = torch.from_numpy(discs(seed)[1].astype(int))
    noise = 0.2 * torch.randn(2, 64, 64, generator=torch.Generator().manual_seed(seed))
    maps = torch.cat([torch.stack([9.0 * (ids == 0), 9.0 * (ids > 0), 0.0 * ids]), 3 * ids + noise])
    found = instance_map(dubito.wrap(nn.Identity(), "instances", "none", outputs="embeddings")(maps[None]))
    assert len(set(zip(ids.flatten().tolist(), found.flatten().tolist(), strict=True))) == 5 == len(found.unique())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Fixed(boxes=[10, 10, 30, 20], probs=[4.2, -1]), "probabilities from 0 to 1"),
        (Fixed(True, boxes=[10, 10, 30, 20], scores=87.0, labels=0), "probabilities from 0 to 1"),
        (Fixed(boxes=[0.2, 0.2, 0.6, 0.5], probs=[0.9]), "first pixel"),
        (Fixed(boxes=[30, 20, 10, 10], probs=[0.9]), "x1, y1, x2, y2"),
        (Fixed(pred_boxes=[20, 20, 10, 10], logits=[5, 0]), "shares of the image"),
        (Fixed(pred_boxes=[0.5, 0.5, 0.2, 0.2], logits=[5]), "sigmoid_logits"),
        (Fixed(True, boxes=[10, 10, 20, 20], scores=0.9, labels=0, masks=[[1.0] * 28] * 28), "outside their boxes"),
    ],
)
def test_detections_in_another_form_are_refused(model, message):
    task = "instances" if "masks" in model.parts else "detection"
    with pytest.raises(dubito.DubitoError, match=message):
        dubito.wrap(model, task, "none", classes=1)(torch.zeros(1, 3, 40, 50))


def test_a_box_has_a_usual_spread_until_it_is_calibrated():
    predictor = dubito.wrap(Fixed(boxes=[10, 10, 30, 20], probs=[0.9]), "detection", "none")
    images = torch.zeros(1, 3, 40, 50)
    assert predictor(images).box_std[0].tolist() == pytest.approx([2, 1, 2, 1])
    saved = ObjectCalibration([0, 1], [0, 1, 0, 0], box_scale=9, box_noise=0.05**2)
    assert predictor.variant(calibration=saved)(images).box_std[0].tolist() == pytest.approx([1, 0.5, 1, 0.5])
    predictor.calibrate([(images, [{"boxes": [[10.4, 10.2, 30.4, 20.2]], "labels": [0]}])])
    assert predictor(images).box_std[0].tolist() == pytest.approx([0.4, 0.2, 0.4, 0.2], rel=1e-3)


def test_true_boxes_are_read_in_the_form_that_they_name():
    boxes = BoundingBoxes([[10, 10, 20, 10]], format="XYWH", canvas_size=(40, 50))
    assert Objects.from_dict({"boxes": boxes, "labels": [0]}, (40, 50)).boxes.tolist() == [[10, 10, 30, 20]]
    with pytest.raises(dubito.DubitoError, match="not in shares"):
        Objects.from_dict({"boxes": [[0.2, 0.2, 0.6, 0.5]], "labels": [0]}, (40, 50))
