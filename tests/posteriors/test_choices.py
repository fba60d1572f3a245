"""Distilling, choosing a method, and what loading keeps."""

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


TRUE_WEIGHTS = torch.tensor([[2.0, 0, 0, 0], [0, 2, 0, 0], [0, 0, 2, 0]])


def drawn_from(weights, count):
    inputs = torch.randn(count, 4)
    return [(inputs, torch.multinomial((inputs @ weights.T).softmax(1), 1)[:, 0])]


def linear(weights):
    model = torch.nn.Linear(4, 3, bias=False)
    model.weight.data = weights.clone()
    return model


def fresh_nll(predictor):
    torch.manual_seed(1)
    return dubito.evaluate(predictor, drawn_from(TRUE_WEIGHTS, 4000))["nll"]


def test_auto_chooses_the_method_that_mends_a_wrong_model():
    """The model leans on an input that means nothing. Of these methods, only the bootstrap trains that away."""
    model = linear(TRUE_WEIGHTS + torch.tensor([[0, 0, 0, 2.0], [0, 0, 0, -2], [0, 0, 0, 0]]))
    p = dubito.wrap(model, "classification", "auto", methods=["laplace", "bootstrap", "dropout"])
    p.fit(drawn_from(TRUE_WEIGHTS, 400), drawn_from(TRUE_WEIGHTS, 400))
    rows = [line.split() for line in p.notes[0].splitlines()[1:5]]
    assert [row[0] for row in rows] == ["none", "laplace", "bootstrap", "dropout"]
    assert [row[0] for row in rows if row[-1] == "chosen"] == [p.posterior.name] == ["bootstrap"]
    best = fresh_nll(dubito.wrap(linear(TRUE_WEIGHTS), "classification", "none"))
    assert fresh_nll(p) < best + 0.03 < fresh_nll(p.plain()) - 0.2


def test_auto_keeps_the_true_model_when_training_would_spoil_it():
    noisy = drawn_from(TRUE_WEIGHTS / 10, 400)
    p = dubito.wrap(linear(TRUE_WEIGHTS), "classification", "auto", methods=["bootstrap"])
    assert p.fit(noisy, drawn_from(TRUE_WEIGHTS, 400)).posterior.name == "none"
    spoiled = dubito.wrap(linear(TRUE_WEIGHTS), "classification", "bootstrap").fit(noisy)
    assert fresh_nll(p) < fresh_nll(spoiled) - 0.2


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
