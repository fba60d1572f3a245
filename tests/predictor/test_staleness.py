import copy

import pytest
import small_tasks
import torch
from torch import nn
from torch.testing import assert_close

from dubito import DubitoError

pytestmark = pytest.mark.usefixtures("quick_fits")


@pytest.fixture
def world():
    return small_tasks.world("classification")


def stepped(model):
    model(torch.randn(4, 3, 12, 16)).square().mean().backward()
    torch.optim.SGD(model.parameters(), 1e-3).step()


@torch.no_grad()
def one_weight(model):
    model[0].weight[0, 0, 0, 1] += 0.1


CHANGES = [
    stepped,
    one_weight,
    lambda model: model[0].weight.data.mul_(1.01),
    lambda model: setattr(model[0].weight, "data", model[0].weight.data.flip(3)),
    lambda model: model.__setitem__(1, nn.GELU()),
    lambda model: setattr(model[1], "forward", lambda x: x),
]


@pytest.mark.parametrize("change", CHANGES)
def test_what_was_fitted_is_refused_once_the_model_has_changed(change, world, tmp_path):
    predictor = small_tasks.fitted("classification", "laplace", model := copy.deepcopy(world.model))
    change(model)
    for use in (
        lambda: predictor(world.val[0][0]),
        lambda: predictor.save(tmp_path),
        lambda: predictor.calibrate(world.val),
    ):
        with pytest.raises(DubitoError, match="have changed"):
            use()
    expected = small_tasks.fitted("classification", "laplace", model)(world.val[0][0])
    assert_close(predictor.fit(world.train, world.val)(world.val[0][0]).epistemic, expected.epistemic)


def test_calibrating_again_is_enough_where_nothing_else_was_fitted(world):
    predictor = small_tasks.wrapped("classification", "dropout", model := copy.deepcopy(world.model)).calibrate(
        world.val
    )
    model[4].weight.data *= 3
    with pytest.raises(DubitoError, match="; calibrate again"):
        predictor(world.val[0][0])
    expected = small_tasks.wrapped("classification", "dropout", model).calibrate(world.val)
    assert_close(predictor.calibrate(world.val)(world.val[0][0]).probs, expected(world.val[0][0]).probs)


@pytest.mark.parametrize(
    "harmless",
    [
        lambda model: model.load_state_dict(copy.deepcopy(model.state_dict())),
        lambda model: model.to(memory_format=torch.channels_last),
        lambda model: model.train().requires_grad_(False),
        lambda model: model.half().float().half(),
    ],
)
def test_the_same_weights_in_another_form_are_no_change(harmless, world):
    predictor = small_tasks.fitted("classification", "laplace", model := copy.deepcopy(world.model))
    expected = predictor(world.val[0][0]).probs
    harmless(model)
    assert_close(predictor(world.val[0][0].to(predictor.dtype)).probs, expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("method", ["bbb", "concrete"])
def test_a_half_precision_model_fits(method, world):
    train = [(images.half(), targets) for images, targets in world.train]
    predictor = small_tasks.wrapped("classification", method, copy.deepcopy(world.model).half()).fit(train)
    expected = small_tasks.wrapped("classification", method).fit(world.train)(world.val[0][0]).probs
    assert_close(predictor(world.val[0][0].half()).probs, expected, atol=0.02, rtol=0)
