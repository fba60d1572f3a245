import copy
import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from training.shapes import net, square, squares, without_noise

import dubito
from dubito.core.errors import DivergedError
from dubito.data.layouts import Example
from dubito.tasks import Segmentation
from dubito.training import progress
from dubito.training.augment import augment
from dubito.training.recipe import recipe_for

pytestmark = pytest.mark.usefixtures("quick_fits")


@given(st.integers(0, 1000))
def test_augmented_targets_stay_on_their_images_and_depth_follows_the_zoom(seed):
    image, mask = square(0, 64)
    targets = {"labels": mask.astype(np.int32), "depth": np.where(mask, 2, np.nan).astype(np.float32)}
    recipe = recipe_for(Segmentation().objective(), crop=(48, 56), zoom=(1.5, 1.5) if seed % 2 else (0.75, 1.5))
    view, moved = augment(image.astype(np.float32) / 255, targets, recipe, np.random.default_rng(seed))
    assert ((view[..., 0] > view[..., 2]) == moved["labels"])[moved["labels"] >= 0].mean() > 0.98
    assert np.array_equal(np.isfinite(moved["depth"]), moved["labels"] == 1)
    assert not seed % 2 or np.nanmean(moved["depth"]) == pytest.approx(2 / 1.5, rel=1e-4)


class Stop(Exception):
    pass


def stop_at(last):
    def on_step(step):
        if step.done == last:
            raise Stop

    return on_step


@pytest.mark.parametrize(("last", "options"), [(4, {}), (6, {}), (9, {}), (5, {"preset": "segnet"})])
def test_a_stopped_run_goes_on_exactly(last, options, tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_SAVES", 0)
    options = options | {"val": squares(2), "epochs": 3, "batch_size": 4, "calibrate": False}
    whole = dubito.train(net(), squares(12), "segmentation", out=tmp_path / "whole", **options)
    with pytest.raises(Stop):
        dubito.train(net(), squares(12), "segmentation", out=tmp_path / "cut", on_step=stop_at(last), **options)
    with pytest.raises(dubito.DubitoError, match="unfinished run with another seed"):
        dubito.train(net(), squares(12), "segmentation", out=tmp_path / "cut", seed=1, **options)
    steps = []
    resumed = dubito.train(net(), squares(12), "segmentation", out=tmp_path / "cut", on_step=steps.append, **options)
    assert len(steps) == 9 - last
    assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)
    assert (tmp_path / "cut/curves.csv").read_text() == (tmp_path / "whole/curves.csv").read_text()
    assert (tmp_path / "cut/curves/miou.png").is_file() and not (tmp_path / "cut" / progress.RESUME).exists()
    with pytest.raises(dubito.DubitoError, match="already holds a predictor"):
        dubito.train(net(), squares(12), "segmentation", out=tmp_path / "cut", **options)


def test_two_processes_take_the_steps_of_one_with_twice_the_batch(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, *launch, Path(__file__).with_name("shapes.py"), tmp_path], check=True, timeout=240)
    two, one = dubito.load(tmp_path, net(noisy=False)).model, without_noise(4).model
    assert_close(two.state_dict(), one.state_dict(), atol=1e-5, rtol=1e-4)
    assert (one[0].weight - net()[0].weight).abs().max() > 0.01


def test_the_best_epoch_is_kept_and_calibrated_and_the_model_is_left_alone(tmp_path):
    # The held-out labels are the opposite, so every step of learning makes them worse.
    val = [Example(each.image, 1 - each.target, each.source) for each in squares(3, 50)]
    model, state = net(), torch.get_rng_state()
    before = copy.deepcopy(model.state_dict())
    p = dubito.train(model, squares(8), "segmentation", val=val, out=tmp_path, epochs=8, learning_rate=0.02)
    curve = [float(row["miou"]) for row in csv.DictReader((tmp_path / "curves.csv").read_text().splitlines())]
    batches = [(p.prepare(each.image), torch.from_numpy(each.target)[None]) for each in val]
    assert dubito.evaluate(dubito.load(tmp_path, model).plain(), batches)["miou"] == pytest.approx(max(curve))
    assert max(curve) > curve[-1] and p.calibration and p.novelty
    assert_close(model.state_dict(), before)
    assert torch.get_rng_state().equal(state)


def test_frozen_modules_keep_their_weights_and_statistics():
    model = net()
    trained = dubito.train(model, squares(4), "segmentation", epochs=2, frozen=["0", "1"], calibrate=False).model
    assert_close(trained[:2].state_dict(), model[:2].state_dict())
    assert not trained[-1].weight.equal(model[-1].weight) and trained[0].weight.requires_grad


def test_bfloat16_learns_too():
    p = dubito.train(net(), squares(8), "segmentation", epochs=15, learning_rate=0.05, precision="bfloat16")
    image, mask = square(99)
    assert (p.predict(image).labels[0].numpy() == mask).mean() > 0.9


def test_a_diverging_run_keeps_its_last_good_save(tmp_path):
    poisoned = iter([1.0] * 11 + [np.nan] * 99)

    class Poisoned(nn.Module):
        def forward(self, features):
            return features * next(poisoned) if self.training else features

    with pytest.raises(DivergedError, match="nan in step 12"):
        dubito.train(nn.Sequential(net(), Poisoned()), squares(8), "segmentation", out=tmp_path, batch_size=2)
    assert dubito.load(tmp_path, nn.Sequential(net(), Poisoned())).predict(square(0)[0]).total.isfinite().all()


@pytest.mark.parametrize("noise", ["gaussian", "laplace"])
def test_a_variance_head_learns_the_true_noise(noise):
    torch.manual_seed(0)
    inputs = torch.randn(64, 2, 8, 8)
    errors = getattr(torch.distributions, {"gaussian": "Normal"}.get(noise, "Laplace"))(0.0, 1.0).sample((64, 8, 8))
    targets = inputs[:, 0] + (inputs[:, 1] / 2).exp() * errors / errors.std()
    options = {"outputs": "mean_log_var", "noise": noise, "method": "none", "learning_rate": 0.05, "weight_decay": 0}
    p = dubito.train(nn.Conv2d(2, 2, 1), list(zip(inputs, targets, strict=True)), "regression", epochs=50, **options)
    assert (p(inputs).aleatoric[:, 0].log() - inputs[:, 1]).abs().mean() < 0.1
    assert dubito.evaluate(p, [(inputs, targets)])["auce"] < 0.015
    assert p.calibrate([(inputs.flip(2), targets.flip(1))]).calibration.scale[0] == pytest.approx(1, abs=0.05)
