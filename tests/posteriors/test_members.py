import copy
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from small_tasks import Upsampled, fitted, pooling, world, wrapped
from torch import nn
from torch.testing import assert_close

import dubito
from dubito.core.errors import DivergedError
from dubito.posteriors.parts.trainer import Trainer
from dubito.predictor import cached_batches

pytestmark = pytest.mark.usefixtures("quick_fits")


def with_statistics(model):
    model.train()(torch.randn(4, 3, 12, 16) + torch.randn(()))
    return model.eval()


def other_slopes():
    return [nn.Sequential(nn.Conv2d(3, 4, 1), nn.LeakyReLU(slope), nn.Conv2d(4, 3, 1)) for slope in (0.1, 0.9)]


def shared_trunk():
    trunk = Upsampled(8).eval()
    return [nn.Sequential(trunk, nn.Conv2d(8, 3, 1)) for _ in range(3)]


LISTS = {
    "alike": lambda: [with_statistics(Upsampled(3)) for _ in range(3)],
    "unlike": lambda: [with_statistics(Upsampled(3)), nn.Conv2d(3, 3, 1)],
    "settings": other_slopes,
    "heads": shared_trunk,
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_of_models_gives_each_once_and_is_saved(kind, tmp_path):
    models, images = LISTS[kind](), torch.randn(2, 3, 12, 16)
    p = dubito.wrap(models, "segmentation", "ensemble", samples=30)
    for _ in range(2):
        expected = torch.stack([model(images).detach().softmax(1) for model in models])
        assert_close(p(images, draws=True).draws, expected)
        list(models[1].parameters())[-1].data += torch.randn(3)
    p.save(tmp_path)
    loaded = dubito.load(tmp_path, model=models[0] if kind == "alike" else LISTS[kind]())
    assert_close(loaded(images).epistemic, p(images).epistemic)


def test_a_shared_trunk_runs_once_even_as_copies():
    p = dubito.wrap([copy.deepcopy(each) for each in shared_trunk()], "segmentation")
    assert "repeats only 1." in p.explain(torch.randn(1, 3, 12, 16))


def test_two_gaussian_members_merge():
    models = [nn.Linear(1, 2) for _ in range(2)]
    for model, mean in zip(models, (0, 2), strict=True):
        model.weight.data.zero_()
        model.bias.data = torch.tensor([mean, 0.0])
    out = dubito.wrap(models, "regression", outputs="mean_log_var")(torch.ones(1, 1))
    assert (out.mean.item(), out.total.item()) == (1, 2)


def test_library_models_are_rebuilt_and_saved_folders_combine(tmp_path):
    models = [timm.create_model("test_resnet", num_classes=3).eval() for _ in range(2)]
    for number, model in enumerate(models):
        dubito.wrap(model).save(tmp_path / str(number))
    dubito.load([tmp_path / "0", tmp_path / "1"]).save(tmp_path / "both")
    images = torch.randn(2, 3, 32, 32)
    assert_close(dubito.load(tmp_path / "both")(images).epistemic, dubito.wrap(models)(images).epistemic)
    dubito.wrap(models[1], size=(20, 20)).save(tmp_path / "1")
    with pytest.raises(dubito.DubitoError, match="differ in their preprocess"):
        dubito.load([tmp_path / "0", tmp_path / "1"])


@pytest.mark.parametrize("kind", ["alike", "unlike"])
def test_members_take_turns_in_video_and_novelty_stays_that_of_the_first(kind):
    p = dubito.wrap(LISTS[kind](), "segmentation").fit(world("segmentation").train)
    frame = np.kron(np.random.default_rng(0).integers(70, 180, (3, 4, 3)), np.ones((4, 4, 1))).astype("uint8")
    outs, count = list(p.stream([frame] * 25, smooth="ema")), p.samples
    assert (outs[-1].probs - outs[-2].probs).abs().max() > 1e-3
    assert_close(outs[-1].probs, outs[-1 - count].probs, atol=1e-4, rtol=0)
    assert (torch.stack([out.probs for out in outs[-count:]]).mean(0) - outs[0].probs).abs().mean() < 0.01
    assert all(out.image_novelty == pytest.approx(outs[0].image_novelty.item(), rel=1e-3) for out in outs)


def test_a_resample_holds_the_known_share_of_the_examples():
    batches = [SimpleNamespace(targets=torch.zeros(size)) for size in (4000, 6000)]
    counts = torch.cat([*Trainer(None, batches, None, "").resampled([0, 1], np.random.default_rng(0)).values()])
    assert counts.sum() == 10_000 and (counts > 0).float().mean() == pytest.approx(0.632, abs=0.015)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("bootstrap", {"members": 24, "steps": 60}),
        ("bbb", {"samples": 200}),
        ("sgld", {"members": 60}),
        ("sgld", {"members": 60, "sampler": "sgld"}),
        ("sgld", {"members": 60, "sampler": "psgld", "steps": 1500}),
        ("sgld", {"members": 30, "sampler": "sgld", "cycles": 30, "steps": 1500}),
    ],
)
def test_a_line_has_about_its_textbook_uncertainty(method, options):
    inputs = torch.randn(200, 4)
    targets = inputs.sum(1) + 0.5 * torch.randn(200)
    model = nn.Linear(4, 1, bias=False)
    model.weight.data = torch.linalg.lstsq(inputs, targets[:, None]).solution.T
    p = dubito.wrap(model, "regression", method, noise_variance=0.25, **options).fit([(inputs, targets)])
    assert p(torch.eye(4)).epistemic.mean() == pytest.approx(0.25 / 200, rel=0.45)


@pytest.mark.parametrize("method", ["ensemble", "bbb", "sgld", "laplace"])
def test_uncertainty_is_greatest_where_the_data_says_nothing(method):
    inputs = torch.randn(200, 2) * torch.tensor([1, 0])
    model = nn.Linear(2, 1)
    model.weight.data.fill_(1)
    p = dubito.wrap(model, "regression", method).fit([(inputs, model(inputs).detach() + 0.1 * torch.randn(200, 1))])
    seen, unseen = p(torch.eye(2)).epistemic
    assert unseen > 10 * seen


@pytest.mark.parametrize("method", ["bootstrap", "concrete", "bbb", "laplace", "sgld"])
@pytest.mark.parametrize(("where", "layers"), [(2, 2), ("all", 3), ("trunk", 2)])
def test_where_chooses_the_layers(method, where, layers):
    p = fitted("segmentation", method, where=where)
    images = world("segmentation").val[0][0]
    assert p.explain(images).count("\n  ") == layers * (1 if method in ("laplace", "concrete") else 2)
    assert dubito.evaluate(p, world("segmentation").val)["accuracy"] > 0.6


def test_fresh_members_learn_from_scratch():
    each = world("classification")
    p = fitted("classification", "ensemble", pooling(3), where="all", fresh=True, steps=150, members=2)
    assert dubito.evaluate(p, each.train)["accuracy"] > 0.85


@pytest.mark.parametrize(("method", "rate"), [("sgld", 1e3), ("bootstrap", 1e12)])
def test_a_diverging_fit_names_the_cause_and_changes_nothing(method, rate):
    each = world("regression")
    p = fitted("regression", method)
    before = p(each.val[0][0])
    p.posterior = type(p.posterior)(**vars(p.posterior) | {"learning_rate": rate})
    with pytest.raises(DivergedError, match=r"diverged in step \d+.*learning_rate"):
        p.fit(each.train)
    assert p(each.val[0][0]).epistemic.equal(before.epistemic)


def test_data_past_the_memory_limit_is_sampled(monkeypatch):
    monkeypatch.setattr(cached_batches, "MEMORY", 30_000)
    assert "learned from 1 of 3 batches" in fitted("segmentation", "bootstrap").notes[0]


def test_a_model_with_its_own_branch_still_trains():
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = world("classification").model

        def forward(self, images):
            logits = self.inner(images)
            return logits if logits.tolist() else -logits

    images = world("classification").val[0][0]
    plainly, taped = (fitted("classification", "bootstrap", model) for model in (Branching(), None))
    assert_close(plainly(images).probs, taped(images).probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dubito.wrap([pooling(3)], "classification"), "at least two"),
        (lambda: dubito.wrap([pooling(3)] * 2, "classification")(torch.ones(1, 3, 8, 8)), "all the same"),
        (lambda: dubito.wrap([pooling(3)] * 2, "classification", "laplace"), "list of models is an ensemble"),
        (lambda: dubito.wrap([pooling(3), pooling(4)], "classification")(torch.ones(1, 3, 8, 8)), "differ in shape"),
        (lambda: wrapped("classification", "bootstrap", members=1), "members is 1"),
        (lambda: wrapped("classification", "sgld", sampler="nuts"), "sampler is 'nuts'"),
        (lambda: wrapped("classification", "bbb", steps=0), "steps is 0"),
        (lambda: wrapped("classification", "concrete", where="decoder"), "'decoder' names no module"),
    ],
)
def test_bad_options_are_named(make, message):
    with pytest.raises(dubito.DubitoError, match=message):
        make()
