"""Distilling, choosing a method, and what loading keeps."""

import copy

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from small_tasks import fitted, world, wrapped

import dubito

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.mark.parametrize(("kind", "method"), [("segmentation", "dropout"), ("depth", "bootstrap")])
def test_a_student_learns_its_teacher_from_bare_images(kind, method, tmp_path):
    each = world(kind)
    teacher, images = fitted(kind, method), each.val[0][0]
    student = wrapped(kind, "distill", teacher=teacher, steps=300).fit([batch[0] for batch in each.train])
    ours, theirs = student(images), teacher(images)
    assert student.samples == 1
    assert spearmanr(ours.epistemic.flatten(), theirs.epistemic.flatten())[0] > 0.9
    assert ours.epistemic.mean() == pytest.approx(theirs.epistemic.mean().item(), rel=0.2)
    assert student.task.divergence(ours, theirs) < 0.01
    student.save(tmp_path)
    assert dubito.load(tmp_path, model=each.model).fit(each.train)(images).epistemic.equal(ours.epistemic)


def test_a_teacher_must_suit():
    for teacher, message in (
        (wrapped("segmentation", "none"), "no epistemic"),
        (fitted("depth", "dropout"), "same task"),
    ):
        with pytest.raises(dubito.DubitoError, match=message):
            fitted("segmentation", "distill", teacher=teacher)


@pytest.mark.parametrize("sharpness", [0.2, 1, 4])
def test_auto_is_never_worse_than_the_plain_model(sharpness):
    each = world("classification")
    model = copy.deepcopy(each.model)
    for tensor in model[-1].parameters():
        tensor.data *= sharpness
    p = dubito.wrap(model, each.task, "auto", methods=["laplace", "dropout", "bbb"]).fit(each.train, each.val)
    assert dubito.evaluate(p, each.val)["nll"] <= dubito.evaluate(p.plain(), each.val)["nll"] + 1e-6
    rows = [line.split() for line in p.notes[0].splitlines()[1:5]]
    assert [row[0] for row in rows] == ["none", "laplace", "dropout", "bbb"]
    assert [row[0] for row in rows if row[-1] == "chosen"] == [p.posterior.name]


def test_without_val_auto_never_trains_on_the_slice_that_it_judges_on():
    inputs, labels = torch.eye(100), torch.randint(2, (100,), generator=torch.Generator().manual_seed(0))
    model = torch.nn.Linear(100, 2, bias=False)
    model.weight.data.fill_(3)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, labels), 25, shuffle=True)
    p = dubito.wrap(model, "classification", "auto", methods=["bootstrap"]).fit(loader)
    # Each label can only be learned by heart.
    assert float(p.notes[0].splitlines()[2].split()[1]) == pytest.approx(np.log(2), abs=1e-3)


def test_loading_with_other_options_keeps_only_what_still_holds(tmp_path):
    each = world("segmentation")
    fitted("segmentation", "bbb").calibrate(each.val).save(tmp_path)
    more, resized = (dubito.load(tmp_path, each.model, **options) for options in ({"samples": 64}, {"size": (8, 8)}))
    assert more.samples == 64 and more.calibration and more.novelty
    assert resized.is_ready and not resized.calibration
    assert not dubito.load(tmp_path, each.model, where="all").is_ready
    assert not more.fit(each.train).calibration and "calibrate again" in more.notes[-1]


@pytest.mark.parametrize("method", ["laplace", "distill", "bootstrap", "concrete"])
def test_export_gives_the_same(method, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    p, images = fitted("segmentation", method, samples=4), world("segmentation").val[0][0][:1]
    dubito.export(p, tmp_path / "model.onnx", size=(12, 16))
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(["epistemic"], {"images": images.numpy()})
    np.testing.assert_allclose(found, p(images).epistemic, atol=1e-5)
