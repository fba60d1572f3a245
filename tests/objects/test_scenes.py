"""Scene context, open-set segmentation, annealing and self-labelling."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from objects.scenes import grouped
from torch.testing import assert_close
from worlds import labelled, oracle

import dubito
from dubito.mcmc import anneal
from dubito.objects import SceneCRF, cooccurrence, open_set
from dubito.objects.context import enumerated, propagated
from dubito.objects.hierarchy import build_hierarchy, colour_boundaries
from dubito.objects.open_set import best_cut, unknown_energy
from dubito.training.self_labelling import entropy_threshold, self_labelled

PAIR = torch.tensor([[0.9, 0.1], [0.4, 0.6]])


def test_the_crf_has_its_known_marginals():
    assert SceneCRF(torch.eye(2), log_unaries=False).marginals(PAIR)[:, 0].tolist() == pytest.approx(
        [0.66992, 0.53863], abs=1e-5
    )
    assert SceneCRF(torch.eye(2), 1, 0, log_unaries=False).marginals(PAIR)[0, 0] == pytest.approx(0.68997, abs=1e-5)
    assert_close(SceneCRF(torch.eye(2), 1, 0).marginals(PAIR), PAIR)


@given(seed=st.integers(0, 1000), count=st.integers(1, 5))
def test_belief_propagation_is_exact_for_two_objects_and_near_for_more(seed, count):
    source = torch.Generator().manual_seed(seed)
    unaries, pairs = torch.randn(count, 4, generator=source).double(), torch.rand(4, 4, generator=source).double() / 4
    assert_close(
        propagated(unaries, pairs + pairs.T),
        enumerated(unaries, pairs + pairs.T),
        atol=1e-6 if count < 3 else 0.01,
        rtol=0,
    )


def test_context_corrects_an_object_that_does_not_belong():
    pairs = cooccurrence([[0, 1], [2, 3], []], 4)
    scenes = [(torch.tensor([[0.9, 0.04, 0.03, 0.03], [0.05, 0.4, 0.5, 0.05]]), torch.tensor([0, 1]))] * 10
    out = grouped([[([0, 0, 9, 9], [0.9, 0, 0, 0]), ([20, 20, 30, 30], [0, 0.35, 0.45, 0])]])
    smoothed = SceneCRF(pairs).fitted(scenes).smoothed(out)
    assert out.labels.tolist() == [0, 2] and smoothed.labels.tolist() == [0, 1]
    assert_close(smoothed.probs.sum(1), out.probs.sum(1))


def test_annealing_leaves_a_local_minimum_and_refuses_a_bad_start():
    def energy(x):
        return math.nan if abs(x) > 30 else (x - 20) ** 2 / 100 + 3 * (x % 5 != 0)

    def step(x, rng):
        return x + int(rng.choice([-1, 1]))

    assert anneal(energy, 0, step, temperature=1e-3).state == 0
    assert anneal(energy, 0, step, steps=20_000, temperature=5).state == 20
    with pytest.raises(dubito.DubitoError, match="energy at the start is nan"):
        anneal(energy, 99, step)


def test_the_unknown_energy_and_the_tree_cut_have_their_known_values():
    assert (unknown_energy(100, 5000, 0, 1), unknown_energy(100, 5000, 0.3, 0.3)) == pytest.approx((150, 350))
    assert best_cut([1, 2, 3], {3: (1, 2)}, {1: 4, 2: 5, 3: 10}.get) == {1, 2}
    assert best_cut([1, 2, 3], {3: (1, 2)}, {1: 6, 2: 5, 3: 10}.get) == {3}


@given(st.lists(st.floats(0, 10), min_size=7, max_size=7))
def test_the_tree_cut_equals_brute_force(values):
    energies = dict(zip([1, 2, 4, 8, 3, 12, 15], values, strict=True))
    cut = best_cut(energies, {3: (1, 2), 12: (4, 8), 15: (3, 12)}, energies.get)
    least = min(sum(map(energies.get, each)) for each in ([15], [3, 12], [1, 2, 12], [3, 4, 8], [1, 2, 4, 8]))
    assert sum(map(energies.get, cut)) == pytest.approx(least)


@pytest.fixture
def two_things():
    image, rows, columns = np.full((120, 160, 3), 90, np.uint8), *np.indices((120, 160))
    known, unknown = np.hypot(rows - 60, columns - 45) < 25, (abs(rows - 50) < 20) & (abs(columns - 120) < 18)
    image[known], image[unknown] = (220, 40, 40), (40, 60, 230)
    return image, known, unknown


def test_the_hierarchy_joins_each_thing_before_it_crosses_the_outline(two_things):
    image, known, unknown = two_things
    tree = build_hierarchy(colour_boundaries(image))
    assert tree.nodes[-1] == 2 ** (int(tree.cells.max()) + 1) - 1
    for mask in (known, unknown):
        inside = np.bincount(tree.cells.ravel(), mask.ravel()) > np.bincount(tree.cells.ravel()) / 2
        ends = inside[tree.edges].sum(1)
        assert tree.levels[ends == 2].max() < tree.levels[ends == 1].min()
        assert sum(1 << int(cell) for cell in np.flatnonzero(inside)) in tree.nodes


@pytest.mark.parametrize("detections", [[], [([20, 35, 70, 85], [0.95])], [([20, 35, 70, 85], [0.95], [[1]])]])
def test_each_region_is_a_detection_or_unknown(two_things, detections):
    image, known, unknown = two_things
    prediction = grouped([detections], size=(120, 160))
    annealed = open_set(image, prediction, steps=500)
    assert np.array_equal(np.unique(annealed.regions), np.arange(len(annealed.objects)))
    for mask, expected in ((known, 0 if detections else -1), (unknown, -1)):
        region = np.bincount(annealed.regions[mask]).argmax()
        found = annealed.regions == region
        assert (found & mask).sum() / (found | mask).sum() > 0.7 and annealed.objects[region] == expected


def test_annealing_joins_two_halves_that_the_hierarchy_keeps_apart():
    """The green half merges with the background first, so no node of the tree is the detected object."""
    image, prediction = np.full((60, 80, 3), 90, np.uint8), grouped([[([16, 6, 60, 54], [0.95])]], size=(60, 80))
    image[10:30, 20:56], image[30:50, 20:56] = (220, 40, 40), (90, 130, 90)
    cut, annealed = (open_set(image, prediction, steps=steps) for steps in (0, 500))
    assert cut.unknown.all() and annealed.energy < cut.energy
    assert not annealed.unknown[12:48, 22:54].any() and annealed.unknown[:, :15].all()


def test_accepted_labels_are_as_accurate_as_asked_and_can_be_balanced():
    p, val, target = dubito.wrap(oracle(), "classification", "none"), labelled(4000), labelled(4000, seed=1)
    threshold = entropy_threshold(p, val, 0.9)
    accepted = self_labelled(p, target, threshold, balance=False)
    truth = {
        tuple(image.tolist()): label for images, labels in target for image, label in zip(images, labels, strict=True)
    }
    assert np.mean([truth[tuple(image.tolist())] == label for image, label in accepted]) == pytest.approx(0.9, abs=0.02)
    assert len(set(torch.stack([label for _, label in self_labelled(p, target, threshold)]).bincount().tolist())) == 1
    with pytest.raises(dubito.DubitoError, match="No threshold"):
        entropy_threshold(dubito.wrap(oracle(scale=-1), "classification", "none"), val)
