"""Telling labels that are numbered otherwise than the model's classes from a model that is merely poor."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dubito.data.class_names import MOST_NAMES, names_option
from dubito.data.files import natural_key
from dubito.tasks.votes import MISSED

Votes = Mapping[tuple[int, int], Sequence[float]]
Renumbering = dict[int, int]

_LEAST_CURED, _LEAST_GAIN, _LEAST_KAPPA = 0.5, 5, 0.3
_FALSE_ALARMS = 1e-3
# In nats. An untrained model may sort easy images consistently, but it hardly prefers one class to the next.
_LEAST_MARGIN = 0.9
_MOST_PAIRS = 12


def likely_renumbering(votes: Votes, classes: int, kind: str) -> tuple[Renumbering, float, float] | None:
    """The model's class for each true one, with the accuracy on the renumbered classes before and after.

    ``kind`` is ``"images"``, ``"pixels"`` or ``"objects"``.
    """
    if not _any_class_strays(votes):
        return None
    rows, best = {true for true, _ in votes}, _best_pairs(votes)
    for mapping, judged, log_choices in _candidates(best, rows, classes, kind):
        now, cured = _share(votes, judged, {row: row for row in judged}), _sure_share(votes, judged, mapping)
        if cured < max(_least_cured(judged), _LEAST_GAIN * now):
            continue
        is_shift = shift_of(mapping) and len(mapping) >= len(rows) - 1
        # Where only some classes are exchanged, the model has to know the others too.
        is_good = is_shift or _sure_share(votes, rows, best) >= _least_cured(rows)
        if is_good and _evidence(votes, mapping, classes, kind) > log_choices - math.log(_FALSE_ALARMS):
            return mapping if is_shift else best, now, _share(votes, judged, mapping)
    return None


def _share(votes: Votes, rows: set[int], mapping: Renumbering) -> float:
    """The accuracy on those true classes."""
    total = sum(values[0] for (true, _), values in votes.items() if true in rows)
    return sum(votes[pair][0] for pair in mapping.items() if pair in votes and pair[0] in rows) / (total or 1)


def _sure_share(votes: Votes, rows: set[int], mapping: Renumbering) -> float:
    sure = (pair for pair in mapping.items() if pair in votes and votes[pair][2] >= _LEAST_MARGIN * votes[pair][1])
    return _share(votes, rows, dict(sure))


def _least_cured(rows: set[int]) -> float:
    """The fewer classes there are, the more a poor model gets right under some numbering."""
    return _LEAST_CURED + 0.6 / max(len(rows), 2)


def shift_of(mapping: Renumbering) -> int:
    """1 or -1 if every class is off by that, or else 0."""
    steps = {to - row for row, to in mapping.items()}
    return steps.pop() if steps in ({1}, {-1}) else 0


def _best_pairs(votes: Votes) -> Renumbering:
    """The one-to-one mapping under which most is right."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    pairs = [pair for pair in votes if pair[1] != MISSED]
    count = 1 + max(max(pair) for pair in votes)
    # Each class has a column of its own beyond the others, so that it may stay without a partner.
    weights = {pair: 1 + votes[pair][0] + (pair[0] == pair[1]) / 4 for pair in pairs}
    weights |= {(row, count + row): 1 for row in range(count)}
    graph = csr_array((list(weights.values()), tuple(np.array(list(weights), np.int32).T)))
    rows, columns = min_weight_full_bipartite_matching(graph, maximize=True)
    return {row: to for row, to in zip(rows.tolist(), columns.tolist(), strict=True) if to < count}


def _any_class_strays(votes: Votes) -> bool:
    """Whether any class is taken for another far more often than for itself."""
    own = {true: values[0] for (true, predicted), values in votes.items() if true == predicted}
    return any(pair[1] != MISSED and votes[pair][0] >= _LEAST_GAIN * own.get(pair[0], 0) for pair in votes)


def _candidates(
    best: Renumbering, rows: set[int], classes: int, kind: str
) -> Iterator[tuple[Renumbering, set[int], float]]:
    """Each with the classes whose accuracy counts, and the log of how many such mappings chance could choose from."""

    def orders(count: int) -> float:
        return math.lgamma(classes + 1) - math.lgamma(classes - count + 1) if classes > 2 else 0.0

    for step in (1, -1):
        shifted = {row: row + step for row in rows if 0 <= row + step < classes}
        # The class that falls off one end may be the one at the other.
        shifted |= {row: best[row] for row in rows - shifted.keys() if best.get(row) == (row + step) % classes}
        if shifted.keys() == rows or (kind, step) == ("pixels", -1):  # in masks, 0 may mean unlabelled
            yield shifted, set(shifted), math.log(2) * (classes > 2)
    yield best, rows, orders(len(best))
    # Most pixels may be right because the background is, and some classes may keep their place by luck.
    if kind == "pixels" and best.get(0) == 0:
        yield best, rows - {0}, orders(len(best) - 1)
    cycles = list(_cycles(best))
    for cycle in [set().union(*cycles), *cycles]:
        yield {row: best[row] for row in cycle}, cycle, orders(len(cycle))


def _cycles(mapping: Renumbering) -> Iterator[set[int]]:
    left = {row: to for row, to in mapping.items() if row != to}
    while left:
        first, row = left.popitem()
        cycle = {first}
        while row in left:
            cycle.add(row)
            row = left.pop(row)
        if row == first:
            yield cycle


def _evidence(votes: Votes, mapping: Renumbering, classes: int, kind: str) -> float:
    """Chernoff's bound, in nats, against so many hits from a model whose answers do not depend on the truth."""
    rows, columns = Counter[int](), Counter[int]()
    for (true, predicted), (_, cases, _) in votes.items():
        if true in mapping:
            rows[true] += cases  # type: ignore[assignment]
            columns[predicted] += cases  # type: ignore[assignment]
    hits, total = sum(votes[pair][1] for pair in mapping.items() if pair in votes), rows.total()
    share, chance = hits / total, sum(rows[true] * columns[to] for true, to in mapping.items()) / total**2
    if kind == "objects" and len(mapping) == 1:  # to find them at all shows that the model knows them
        chance = 1 / (classes + 1)
    if share - chance <= _LEAST_KAPPA * (1 - chance) + 1e-9:
        return 0.0
    return total * sum(p * math.log(p / q) for p, q in ((share, chance), (1 - share, 1 - chance)) if p > 1e-9)


def described(mapping: Renumbering, names: Sequence[str] | None) -> str:
    if step := shift_of(mapping):
        return f"each label k is the model's class k {'+' if step > 0 else '-'} 1"
    pairs = [f"{(names and names[row]) or row} -> {to}" for row, to in sorted(mapping.items()) if row != to]
    return f"the labels are the model's classes {', '.join(pairs[:_MOST_PAIRS])}{', ...' * (len(pairs) > _MOST_PAIRS)}"


def remedy(mapping: Renumbering, classes: int, names: Sequence[str] | None, kind: str, has_channels: bool) -> str:
    """How to give the mapping, for labels from files that have these ``names`` or else for tensors."""
    step, order = shift_of(mapping), _completed(mapping, classes)
    if has_channels:
        channels = sorted(range(classes), key=order.__getitem__)
        return names_option([names[each] for each in channels]) if names else f"give targets[:, {channels}]"
    if names is None:
        if step:
            return "add 1 to the targets" if step > 0 else "subtract 1 from the targets"
        lookup = f", as torch.tensor({order})[targets] does" if classes <= MOST_NAMES else ""
        return f"renumber the targets{lookup}{', and keep their void as it is' * (kind == 'pixels')}"
    ordered = [names[row] for row in sorted(range(classes), key=order.__getitem__)]
    advice = names_option(ordered)
    if kind == "pixels" and step < 0:
        return f"give --label-numbering reduced if 0 means unlabelled, or else {advice}"
    if kind == "pixels" and step > 0:
        return f"give --label-numbering usual if the model's processor has do_reduce_labels, or else {advice}"
    usual = {"natural": sorted(names, key=natural_key), "usual": sorted(names)}
    if kind == "images" and classes > MOST_NAMES:
        return next((f"give --label-numbering {way}" for way in usual if usual[way] == ordered), advice)
    return advice


def _completed(mapping: Renumbering, classes: int) -> list[int]:
    """A place for every class. Those that were not seen keep their own if it is free."""
    taken = set(mapping.values())
    known = {row: row for row in range(classes) if row not in taken} | mapping
    free = iter(sorted(set(range(classes)) - set(known.values())))
    return [known[row] if row in known else next(free) for row in range(classes)]
