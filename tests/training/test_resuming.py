"""Nothing is lost, and nothing else is gone on with."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from training.shapes import net, squares
from training.test_promises import Noisy
from training.test_train import Stop, stop_at

import dubito
from dubito.core.files import locked
from dubito.training import progress


def steps_of(out, model=None, data=None, **options):
    steps = []
    options = {"epochs": 3, "batch_size": 4, "calibrate": False, "on_step": steps.append} | options
    dubito.train(model or net(), data or squares(4), "segmentation", out=out, **options)
    return len(steps)


@pytest.fixture(autouse=True)
def blank_plots(monkeypatch):
    """Drawing takes longer than these runs do."""

    def write(self, folder):
        folder.mkdir(exist_ok=True)
        for name in list(self.rows[0])[1:]:
            (folder / f"{name}.png").touch()

    monkeypatch.setattr(progress.Progress, "_write_plots", write)


@pytest.fixture
def stopped(tmp_path):
    with pytest.raises(Stop):
        steps_of(tmp_path, on_step=stop_at(2))
    return tmp_path


def files_in(folder):
    return {each.relative_to(folder): each.read_bytes() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_that_dies_at_any_write_ends_with_everything(overwrite, tmp_path, monkeypatch):
    replace_file, left = type(tmp_path).replace, 0

    def dying(*paths):
        nonlocal left
        if (left := left - 1) == 0:
            raise Stop
        return replace_file(*paths)

    monkeypatch.setattr(type(tmp_path), "replace", dying)
    steps_of(tmp_path / "whole", epochs=1)
    for write in range(1, 1 - left):
        left = write
        with pytest.raises(Stop):
            steps_of(tmp_path / str(write), epochs=1, overwrite=overwrite)
        assert steps_of(tmp_path / str(write), epochs=1, overwrite=overwrite) == (write <= 2)
        assert files_in(tmp_path / str(write)) == files_in(tmp_path / "whole")


def other_weights():
    model = net()
    nn.init.zeros_(model[0].bias)
    return model


def other_code():
    model = net()
    model[3] = nn.Tanh()
    return model


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda: {"data": [*squares(3), replace(squares(4)[3], image=squares(1, 9)[0].image)]}, "other images"),
        (lambda: {"data": [*squares(3), replace(squares(4)[3], target=np.eye(32, dtype=int))]}, "other labels"),
        (lambda: {"model": other_weights()}, "other starting weights"),
        (lambda: {"model": other_code()}, "other code"),
    ],
)
def test_other_inputs_are_not_gone_on_with_unasked(change, word, stopped):
    before = files_in(stopped)
    with pytest.raises(dubito.DubitoError, match=word):
        steps_of(stopped, **change())
    assert files_in(stopped) == before
    assert steps_of(stopped, resume=True, **change()) == 1


def test_overwrite_starts_another_run_anew_and_takes_the_old_plots(tmp_path):
    steps_of(tmp_path, val=squares(2, 50))
    (tmp_path / "curves/mine.png").touch()
    with pytest.raises(Stop):
        steps_of(tmp_path, overwrite=True, seed=1, on_step=stop_at(2))
    assert steps_of(tmp_path, overwrite=True) == 3
    assert sorted(each.name for each in (tmp_path / "curves").iterdir()) == ["loss.png", "mine.png"]


def test_a_data_set_that_augments_itself_goes_on_and_no_global_generator_moves(tmp_path):
    models = net(), net()
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    with pytest.raises(Stop):
        steps_of(tmp_path, models[0], Noisy(), on_step=stop_at(6))
    assert steps_of(tmp_path, models[1], Noisy()) == 3
    assert torch.get_rng_state().equal(states[0]) and random.getstate() == states[2]
    assert np.array_equal(np.random.get_state()[1], states[1])


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("tensors-*", lambda data: data[:99]),
        ("*.json", lambda data: b""),
        ("*.json", lambda data: json.dumps(json.loads(data) | {"loop": {}}).encode()),
        ("*.json", lambda data: json.dumps(json.loads(data) | {"rows": []}).encode()),
    ],
)
def test_damaged_progress_gets_one_line(name, damage, stopped):
    file = next((stopped / progress.RESUME).glob(name))
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(dubito.DubitoError, match=r"^The progress .* is damaged; .*--overwrite.*$"):
        steps_of(stopped)
    assert steps_of(stopped, overwrite=True) == 3


@pytest.mark.parametrize(
    "mistake",
    [{"zoom": (2, 1)}, {"epochs": 2.5}, {"crop": 16}, {"frozen": ["*"]}, {"class_names": list("abc")}, {"rates": 1}],
)
def test_a_mistake_costs_no_earlier_run(mistake, stopped):
    before = files_in(stopped)
    with pytest.raises(dubito.DubitoError):
        steps_of(stopped, overwrite=True, **mistake)
    assert files_in(stopped) == before


def test_a_busy_or_impossible_folder_is_refused(tmp_path):
    with locked(tmp_path), pytest.raises(dubito.DubitoError, match="Another run"):
        steps_of(tmp_path, overwrite=True)
    (tmp_path / "curves").touch()
    with pytest.raises(dubito.DubitoError, match="is a file"):
        steps_of(tmp_path, overwrite=True, on_step=pytest.fail)


def test_running_out_of_memory_is_named():
    class Hungry(nn.Module):
        def forward(self, features):
            if len(features) > 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return features

    with pytest.raises(dubito.DubitoError, match=r"ran out of memory .* --batch-size"):
        steps_of(None, nn.Sequential(net(), Hungry()))
