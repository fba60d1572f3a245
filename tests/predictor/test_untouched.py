"""The user's model and torch's global generator stay as they are, also while dubito is at work."""

import copy
import pickle
import threading
from functools import partial
from types import MethodType, SimpleNamespace

import nets
import pytest
import small_tasks
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dubito
from dubito.core.seeds import seeded


def state_of(model):
    """All that a call of the model reads, by identity and by value."""
    return [
        (name, id(value), [(key, id(each)) for key, each in value.items()] if isinstance(value, dict) else None)
        for module in model.modules()
        for name, value in vars(module).items()
    ], [each.tolist() for each in (*model.parameters(), *model.buffers())]


def watched(model):
    """A list that grows by whether all was as it is now, whenever a layer runs."""
    unchanged, before, unseen = [], [], threading.local()
    unseen.model = model  # a hook that refers to the model itself would be pointed at the shadow

    def look(*_):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            unchanged.append([state_of(unseen.model), torch.get_rng_state().tolist()] == before)

    list(model.modules())[-1].register_forward_hook(look)
    before += state_of(model), torch.get_rng_state().tolist()
    return unchanged


@pytest.mark.parametrize("method", ["dropout", "none", "laplace", "ensemble", "bbb", "concrete", "distill", "sgld"])
def test_nothing_changes_even_for_a_moment(method, quick_fits):
    world = small_tasks.world("segmentation")
    model = copy.deepcopy(world.model).train()
    unchanged = watched(model)
    predictor = small_tasks.fitted("segmentation", method, model, **{"samples": 3}).calibrate(world.val)
    predictor.explain()
    assert len(unchanged) > 5 and all(unchanged)


def test_a_thread_may_call_the_model_in_the_middle_of_a_draw():
    model, images, found = nets.segmenter().eval(), nets.images(), []
    expected, call = model(images), threading.local()
    call.model = model

    def interrupt(*_):
        if own := getattr(call, "model", None):
            thread = threading.Thread(target=lambda: found.append(own(images)))
            thread.start(), thread.join()

    model[2].register_forward_hook(interrupt)
    dubito.wrap(model, "segmentation", where="head")(images)
    assert found and all(each.equal(expected) for each in found)


def grid_for(x):
    return torch.arange(x.shape[3]).repeat(x.shape[2]).float()


class Cached(nn.Module):
    """It keeps a grid beside the size that it was made for, as YOLO heads do."""

    def __init__(self, keep):
        super().__init__()
        self.conv, self.keep, self.size = nn.Conv2d(3, 1, 1), keep, None
        self.grid, self.grids, self.helper = None, [None], SimpleNamespace(grids={})
        self.register_buffer("buffer", torch.zeros(96))

    def forward(self, x):
        if self.size != x.shape[2:]:
            self.size = x.shape[2:]
            self.keep(self, grid_for(x))
        grid = next(
            each for each in (self.grid, self.grids[0], self.helper.grids.get(0), self.buffer) if each is not None
        )
        return (0 * self.conv(x).flatten(1) + grid).view_as(x[:, :1])


@pytest.mark.parametrize(
    "keep",
    [
        lambda net, grid: setattr(net, "grid", grid),
        lambda net, grid: net.grids.__setitem__(0, grid),
        lambda net, grid: net.helper.grids.update({0: grid}),
        lambda net, grid: net.buffer.copy_(grid),
    ],
)
def test_a_cached_grid_stays_right(keep):
    model, wide, tall = Cached(keep), torch.rand(1, 3, 8, 12), torch.rand(1, 3, 12, 8)
    model(wide)
    predictor = dubito.wrap(model, "regression", "none")
    assert all(predictor(tall).mean.flatten().equal(grid_for(tall)) for _ in range(2))
    assert all(model(each).flatten().equal(grid_for(each)) for each in (wide, tall))


@pytest.mark.parametrize(
    "write", [lambda weight: weight.data.clamp_(-0.1, 0.1), lambda weight: setattr(weight, "data", weight.data / 2)]
)
def test_a_model_that_writes_to_its_weights_writes_to_copies(write):
    model = nets.Custom(lambda net, x: (write(net.head.weight), net.head(net.drop(net.stem(x))))[1]).eval()
    before, expected = state_of(model), copy.deepcopy(model)(nets.images()).softmax(1)
    assert_close(dubito.wrap(model, "segmentation", "none")(nets.images()).probs, expected)
    dubito.wrap(model, "segmentation")(nets.images())
    assert state_of(model) == before


def plain_forward(net, x):
    return net.head(net.drop(net.norm(net.stem(x))))


def by_closure(net):
    net.function = lambda _, x: plain_forward(net, x)


def by_bound_method(net):
    net.forward = MethodType(plain_forward, net)


def by_partial(net):
    net.forward = partial(plain_forward, net)


def by_plain_list(net):
    net.layers = [net.stem, net.norm, net.drop, net.head]
    net.function = lambda own, x: nn.Sequential(*own.layers)(x)


def by_hook(net):
    net.norm.register_forward_hook(lambda _, args, output: setattr(net, "features", output))
    net.function = lambda own, x: (own.norm(own.stem(x)), own.head(own.drop(own.features)))[1]


def by_compiled_part(net):
    net.stem, net.drop = (torch.compile(each, backend="eager") for each in (net.stem, net.drop))


def by_compiling_in_place(net):
    net.compile(backend="eager")


def by_compiled_function(net):
    net.forward = torch.compile(net.forward, backend="eager")


def by_parallel_part(net):
    net.norm = nn.DataParallel(net.norm)


def by_scripted_part(net):
    net.norm = torch.jit.script(net.norm)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("rewire", [each for name, each in list(globals().items()) if name.startswith("by_")])
def test_the_shadow_follows_every_way_back_to_the_model(rewire, request):
    if rewire is by_scripted_part:
        request.getfixturevalue("torchscript")
    expected, model = dubito.wrap(nets.Custom(plain_forward), "segmentation")(nets.images()), nets.Custom(plain_forward)
    rewire(model)
    before = [list(vars(each)) for each in model.modules()], state_of(model)[1]
    assert_close(dubito.wrap(model, "segmentation")(nets.images()).epistemic, expected.epistemic)
    assert ([list(vars(each)) for each in model.modules()], state_of(model)[1]) == before
    assert all(each.training for each in model.modules())


@pytest.mark.parametrize("is_method", [True, False])
def test_a_compiled_function_runs_as_plain_code(is_method):
    compiled = torch.compile(plain_forward, backend="eager")

    class Compiled(nets.Custom):
        forward = compiled if is_method else lambda self, x: compiled(self, x)

    expected = dubito.wrap(nets.Custom(plain_forward), "segmentation")(nets.images())
    predictor = dubito.wrap(Compiled(None), "segmentation")
    if is_method or torch.__version__ >= "2.10":
        assert_close(predictor(nets.images()).epistemic, expected.epistemic)
    else:  # there the compiler cannot be kept out of a free function, but no wrong result comes of it
        with pytest.raises(dubito.DubitoError):
            predictor(nets.images())


RANDOM = [
    lambda x: torch.rand(3),
    lambda x: torch.randn_like(x),
    lambda x: torch.randint(2, 9, (30,)),
    lambda x: torch.randint_like(x, 100),
    lambda x: torch.randperm(30),
    lambda x: F.dropout(x),
    lambda x: F.dropout2d(x),
    lambda x: torch.native_dropout(x, 0.5, True)[0],
    lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    lambda x: F.gumbel_softmax(x),
    lambda x: torch.distributions.Beta(x, x).sample(),
    lambda x: torch.distributions.Categorical(x).sample(),
    lambda x: torch.poisson(x),
    lambda x: nn.Linear(4, 4).weight,
    lambda x: nn.init.trunc_normal_(x.clone()),
]


@pytest.mark.parametrize("draw", RANDOM)
def test_seeded_numbers_come_from_generators_of_their_own(draw):
    def drawn(seed):
        with seeded(seed):
            values = draw(torch.ones(2, 9, 4, 4))
            assert torch.get_rng_state().equal(before)
        return values

    before = torch.get_rng_state()
    assert drawn(0).equal(drawn(0)) and not drawn(0).equal(drawn(1))


def test_seeded_dropout_gives_right_gradients_under_checkpointing():
    values = torch.ones(100, requires_grad=True)
    with seeded(0):
        dropped = checkpoint(F.dropout, values, use_reentrant=False)
    dropped.sum().backward()
    assert values.grad.equal(dropped)


def test_a_predictor_that_has_been_used_can_be_pickled(quick_fits):
    predictor, images = small_tasks.fitted("classification", "laplace"), small_tasks.world("classification").val[0][0]
    assert predictor(images).probs.equal(pickle.loads(pickle.dumps(predictor))(images).probs)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.usefixtures("torchscript")
def test_a_scripted_model_in_training_mode_is_left_in_it():
    model, images = torch.jit.script(nn.Sequential(nn.Conv2d(3, 1, 1), nn.BatchNorm2d(1), nn.Sigmoid())), nets.images()
    out = dubito.wrap(model, "segmentation", "none")(images)
    assert model.training and not model.state_dict()["1.running_mean"].any()
    assert_close(out.probs[:, 1:], model.eval()(images))
