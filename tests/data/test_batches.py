from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch

import dubito
from dubito.core.batches import Batch, batches_of
from dubito.tasks import TASKS

IMAGES, LABELS = torch.zeros(3, 3, 4, 4), torch.tensor([1, 0, 1])
MASKS = torch.ones(3, 4, 4, dtype=torch.long)


def only(item):
    (batch,) = batches_of([item])
    return batch


@pytest.mark.parametrize(
    ("given", "clips"),
    [
        (torch.tensor([0, 0, 1]), [0, 0, 1]),
        (list(torch.tensor([0, 0, 1])), [0, 0, 1]),
        (np.array(["a", "", ""]), ["a", "", ""]),
        (np.array([0.0, np.nan, 2]), [0, None, 2]),
        (torch.tensor([[0, 1], [0, 1], [0, 2]]), [(0, 1), (0, 1), (0, 2)]),
        (range(3), [0, 1, 2]),
        ([Path("a")] * 3, ["a"] * 3),
        (0, [0] * 3),
        ("abc", ["abc"] * 3),
    ],
)
def test_clip_ids_become_plain_values(given, clips):
    frames = namedtuple("Frames", "image clip_id label")(IMAGES, given, LABELS)
    for item in (Batch(IMAGES, clips=given), {"image": IMAGES, "video_id": given}, frames):
        assert only(item).clips == clips and len(set(only(item).clips)) == len(set(clips))
    assert only(frames).subset(LABELS.bool()).clips == clips[::2]


def test_each_image_needs_a_clip_id():
    with pytest.raises(dubito.DubitoError, match="3 images and 2 clips"):
        Batch(IMAGES, clips=[0, 1])


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ((IMAGES, torch.arange(3), LABELS), "3 parts"),
        ((IMAGES, LABELS, ["drive", "drive", "walk"]), "3 parts"),
        (([IMAGES, torch.zeros(3, 2)], LABELS), "only one"),
        (([IMAGES, IMAGES], LABELS), "only one"),
        (([IMAGES[:2], IMAGES[:2]], LABELS[:2]), "only one"),
        (({"left": IMAGES, "right": IMAGES}, LABELS), "only input"),
        ((IMAGES, ["cat", "dog", "cat"]), "makes no tensor"),
        ({"image": IMAGES, "mask": MASKS, "label": MASKS * 2}, "both 'mask' and 'label'"),
    ],
)
def test_a_batch_that_could_be_misread_is_refused(item, message):
    with pytest.raises(dubito.DubitoError, match=message):
        only(item)


def test_names_and_lists_of_images_are_understood():
    for names in (["a.png", "a.png", Path("b.JPG")], ["a", "b", "c"]):
        assert only((IMAGES, LABELS, names)).targets is LABELS
    assert [each.targets.item() for each in batches_of([(list(IMAGES), LABELS)])] == [1, 0, 1]
    assert only({"image": IMAGES, "mask": MASKS, "label": LABELS}).targets is MASKS


def test_the_task_chooses_between_a_mask_and_depth():
    batch = {"image": IMAGES, "mask": MASKS, "depth": torch.full((3, 4, 4), 5.0)}
    model = torch.nn.Conv2d(3, 1, 1, bias=False)
    assert dubito.evaluate(dubito.wrap(model, "regression", "none"), [batch])["rmse"] == pytest.approx(5)
    assert TASKS["segmentation"]().labels(only(batch)) is MASKS


def test_tensor_subclasses_become_plain():
    class Tagged(torch.Tensor):
        def new_empty(self, size):
            raise NotImplementedError

    images = torch.randn(12, 3, 8, 8)
    plain = [{"image": images, "label": images[:, :1].gt(0).float()}]
    tagged = [{name: each.as_subclass(Tagged) for name, each in plain[0].items()}]
    assert type(only(tagged[0]).images) is type(only(tagged[0]).targets) is torch.Tensor
    predictor = dubito.wrap(torch.nn.Conv2d(3, 2, 1), "segmentation", "none").fit(tagged, novelty=False)
    assert dubito.evaluate(predictor, tagged)["nll"] == dubito.evaluate(predictor, plain)["nll"]


def test_frames_under_the_key_of_a_clip_are_no_ids():
    assert only({"image": IMAGES, "clip": [0, 0, 1]}).clips == [0, 0, 1]
    assert only({"image": IMAGES, "clip": IMAGES[:, None]}).clips is None
