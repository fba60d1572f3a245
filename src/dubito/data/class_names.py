"""Telling which names in two lists stand for the same class."""

import re
import shlex
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from difflib import SequenceMatcher

GIVE_NAMES = "give the data's class names in the model's order with --class-names (class_names= in Python)"
MOST_NAMES = 40  # in an error's advice
_VOID = frozenset({"void", "ignore", "ignored", "unlabeled", "unlabelled", "unannotated"})
_BACKGROUND = frozenset({"background", "bg", "backgroundclass"})
_ANY_CLASS = frozenset({"", "foreground", "fg", "object"})
# Where Pascal VOC and COCO have other words for one class.
_SYNONYMS = {"aeroplane": "airplane", "motorbike": "motorcycle", "sofa": "couch", "tvmonitor": "tv"}
_NEGATIONS = frozenset({"no", "non", "not", "un", "in", "ab", "anti", "without", "fe", "wo"})
_LEAST_LIKENESS = 0.6


def plain(name: str) -> str:
    """Without letter case and separators, and with accents encoded in one way."""
    return re.sub(r"[\s_\-.'/]", "", unicodedata.normalize("NFKC", name).casefold())


def is_void(name: str) -> bool:
    return plain(name) in _VOID


def is_background(name: str) -> bool:
    return plain(name) in _BACKGROUND


def names_option(names: Sequence[str]) -> str:
    """Advice that can be pasted, if the list is short enough."""
    listed = shlex.quote(",".join(name or "N/A" for name in names))
    return f"give --class-names {listed} (class_names= in Python)" if len(names) <= MOST_NAMES else GIVE_NAMES


def same_names(ours: Sequence[str], theirs: Sequence[str]) -> dict[int, list[int]]:
    """For each of our names that they have too, its places in their list. The closest spelling comes first."""
    found: dict[int, list[int]] = {}
    for key in (str, plain, _loose):
        taken = {place for places in found.values() for place in places}
        offered = _grouped(theirs, (place for place, name in enumerate(theirs) if name), key)
        for word, indices in _grouped(ours, (index for index in range(len(ours)) if index not in found), key).items():
            places = [place for place in offered[word] if place not in taken] or offered[word] * (key is plain)
            if len(places) == len(indices):  # a name that both repeat is paired in order
                found |= {index: [place] for index, place in zip(indices, places, strict=True)}
            elif places:
                found |= dict.fromkeys(indices, places)
    return found


def similar_names(ours: dict[int, str], theirs: dict[int, str]) -> dict[int, int]:
    """Among names that are left over, those that are each other's closest, and close."""
    if len(ours) == len(theirs) == 1 and plain(*theirs.values()) in _ANY_CLASS:
        return dict(zip(ours, theirs, strict=True))
    words = [{index: plain(name) for index, name in side.items()} for side in (ours, theirs)]
    likeness = {(i, j): _likeness(first, second) for i, first in words[0].items() for j, second in words[1].items()}
    closest = {i: _clear_best({j: likeness[i, j] for j in theirs}) for i in ours}
    return {i: j for i, j in closest.items() if j is not None and _clear_best({k: likeness[k, j] for k in ours}) == i}


def _grouped(names: Sequence[str], indices: Iterable[int], key: Callable[[str], str]) -> dict[str, list[int]]:
    groups = defaultdict(list)
    for index in indices:
        groups[key(names[index])].append(index)
    return groups


def _loose(name: str) -> str:
    word = "background" if is_background(name) else plain(name)
    letters = unicodedata.normalize("NFKD", _SYNONYMS.get(word, word))
    return "".join(each for each in letters if not unicodedata.combining(each)).removesuffix("s")


def _likeness(first: str, second: str) -> float:
    short, long = sorted((first, second), key=len)
    numbers = [re.findall(r"\d+", word) for word in (short, long)]
    # class1 is spelt much like class2, and normal like abnormal.
    if (all(numbers) and numbers[0] != numbers[1]) or long.removesuffix(short) in _NEGATIONS:
        return 0.0
    matcher = SequenceMatcher(None, short, long)
    if len(short) > 2 and short in long:
        return max(matcher.ratio(), _LEAST_LIKENESS)
    return matcher.ratio() if matcher.quick_ratio() >= _LEAST_LIKENESS else 0.0


def _clear_best(likeness: dict[int, float]) -> int | None:
    best = max(likeness.values(), default=0.0)
    winners = [index for index, value in likeness.items() if value == best]
    return winners[0] if len(winners) == 1 and best >= _LEAST_LIKENESS else None
