"""What every registered method does on every registered task. For objects, see ``tests/objects/test_detectors.py``."""

import copy
import os
import sys
from functools import cache

import numpy as np
import pytest
import torch
from small_tasks import KINDS, fitted, world, wrapped
from torch.distributions import Bernoulli, Categorical
from torch.testing import assert_close

import dubito
from dubito.engines.plain import PlainEngine
from dubito.posteriors import POSTERIORS
from dubito.tasks import TASKS

WITH_LIKELIHOOD = [name for name, task in TASKS.items() if task.has_likelihood]
# Latent draws need a layer that these models lack; see tests/generative/test_vae.py.
METHODS = [name for name in POSTERIORS if name != "latent"]
pytestmark = [
    pytest.mark.parametrize("kind", dict.fromkeys([*WITH_LIKELIHOOD, *KINDS])),
    pytest.mark.parametrize("method", METHODS),
]


@cache
def _shared(kind, method):
    return fitted(kind, method)


@pytest.fixture
def predictor(kind, method, quick_fits):
    return _shared(kind, method).variant()


def centre(out):
    return out.mean if isinstance(out, dubito.RegressionPrediction) else out.probs


def assert_same(first, second, tolerance=1e-4):
    for read in (centre, lambda out: out.aleatoric, lambda out: out.epistemic):
        assert_close(read(first), read(second), atol=tolerance, rtol=10 * tolerance)


def test_the_fast_path_is_the_plain_loop(predictor, kind):
    images = world(kind).val[0][0]
    out = predictor(images)
    assert out.total.isfinite().all() and out.aleatoric.min() >= 0 and out.epistemic.min() >= 0
    assert (out.epistemic.mean() > 1e-6) == predictor.posterior.stochastic
    assert_same(out, predictor.variant(engine=PlainEngine())(images))
    assert ("whole model" in predictor.explain(images)) == bool(predictor.posterior.augmentations)


def test_the_uncertainties_are_those_of_the_draws(predictor, kind):
    if predictor.posterior.basis is not None:
        pytest.skip("a closed form has no draws; its own tests compare it with sampling")
    out = predictor(world(kind).val[0][0], draws=True)
    draws = out.draws.double()
    if world(kind).task == "regression":
        expected = {"mean": draws.mean(0), "epistemic": draws.var(0, correction=0)}
    else:
        law = Bernoulli if "multilabel" in world(kind).task else lambda probs: Categorical(probs.movedim(2, -1))
        total, aleatoric = law(draws.mean(0, keepdim=True)).entropy()[0], law(draws).entropy().mean(0)
        expected = {"probs": draws.mean(0), "total": total, "aleatoric": aleatoric, "epistemic": total - aleatoric}
    assert_close({name: getattr(out, name).double() for name in expected}, expected, atol=1e-5, rtol=1e-3)


def test_a_result_depends_on_the_seed_and_its_own_image_alone(predictor, kind):
    images = world(kind).val[0][0]
    out = predictor(images, seed=3)
    assert_same(out, predictor(images, seed=3), 0)
    assert_same(out.map(lambda values: values[2:3]), predictor(images[2:3], seed=3))


def test_fit_repeats_itself_and_leaves_the_model_and_the_generator_alone(predictor, kind, method):
    model = copy.deepcopy(world(kind).model).train()
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with torch.no_grad():
        again = wrapped(kind, method, model).fit(iter(world(kind).train), iter(world(kind).val))
    assert torch.get_rng_state().equal(state)
    assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(each.training and not each._forward_hooks for each in model.modules())
    assert all(each.grad is None and each.requires_grad for each in model.parameters())
    assert_same(again(world(kind).val[0][0]), predictor(world(kind).val[0][0]))


def test_it_is_about_as_good_as_the_model_and_survives_saving(predictor, kind, tmp_path):
    val = world(kind).val
    predictor.calibrate(val)
    plain = dubito.evaluate(predictor.plain().calibrate(val), val)["nll"]
    assert dubito.evaluate(predictor, val)["nll"] < plain + 0.15
    predictor.save(tmp_path)
    loaded = dubito.load(tmp_path, model=world(kind).model)
    assert loaded.describe() == predictor.describe()
    assert_same(loaded(val[0][0]), predictor(val[0][0]), 1e-6)
    assert_close(loaded(val[0][0]).novelty, predictor(val[0][0]).novelty, atol=1e-3, rtol=1e-3)


def test_one_that_learns_says_so_before_fit(kind, method):
    unfitted = wrapped(kind, method)
    assert unfitted.is_ready == (method in ("dropout", "tta", "none"))
    if not unfitted.is_ready:
        assert "needs fit" in unfitted.explain()
        with pytest.raises(dubito.DubitoError, match=f"'{method}' has to learn from data first; call fit"):
            unfitted(world(kind).val[0][0])


def test_bfloat16_is_close(predictor, kind):
    images = world(kind).val[0][0]
    low, exact = predictor.variant(precision="bfloat16")(images), predictor(images)
    assert low.total.dtype == torch.float32
    assert (centre(low) - centre(exact)).abs().mean() < 0.02


def is_converted(kind, method):
    """A conversion to ONNX takes seconds, so by default each method gets one for one kind of output."""
    return os.environ.get("DUBITO_ALL_CASES") or METHODS.index(method) % len(KINDS) == list(KINDS).index(kind)


def test_the_exported_graph_gives_the_same(predictor, kind, method, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    if not is_converted(kind, method):
        pytest.skip("DUBITO_ALL_CASES is not set")
    images = world(kind).val[0][0][:2]
    predictor.calibrate(world(kind).val)
    names = dubito.export(predictor, tmp_path / "model.onnx", size=images.shape[2:], batch_size=2)
    found = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(names, {"images": images.numpy()})
    out = predictor(images)
    assert {"total", "epistemic", "novelty", "mean" if world(kind).task == "regression" else "risk"} <= set(names)
    assert_close(list(map(torch.from_numpy, found)), [getattr(out, name) for name in names], atol=1e-3, rtol=1e-2)


def test_a_still_video_gives_the_result_of_its_image(predictor, kind, method, monkeypatch):
    if not is_converted(kind, method):
        monkeypatch.setitem(sys.modules, "onnxruntime", None)
    frame = np.kron(np.random.default_rng(0).integers(70, 180, (3, 4, 3)), np.ones((4, 4, 1))).astype("uint8")
    single, (first, *_, last) = predictor.predict(frame), predictor.stream([frame] * 4)
    assert_same(first, single)
    assert (centre(last) - centre(single)).abs().mean() < 0.1  # smoothed maps are summed at half size
    assert_close(last.image_novelty, single.image_novelty, atol=1e-3, rtol=1e-3)
