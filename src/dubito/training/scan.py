"""One pass over the data before training: it checks every label, and notes what each example is."""

import hashlib
from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle, islice

import numpy as np
import torch

from dubito.calibration.seen import fingerprints, is_blank, is_training_set
from dubito.core.batches import Batch
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.prediction import Prediction
from dubito.core.processes import Processes
from dubito.core.protocols import Task
from dubito.tasks.classes import USUAL_VOID
from dubito.tasks.label_check import LabelCheck
from dubito.training.items import Name, origin_of
from dubito.training.samples import PlainBatches, Sample, Samples, readers

Outlines = Mapping[str, tuple[Task, Prediction]]
"""For each head with a likelihood: its task, and a prediction for one image that holds only zeros."""

_READ_AGAIN, _READ_AT_ONCE = 32, 32
_SECONDS_APART = 1.0  # frames of a clip that are nearer than this show the same scene
_TRAINED_CLIPS = "the clips that were trained on"


@dataclass(frozen=True, slots=True)
class Entry:
    """``image`` and ``targets`` are fingerprints."""

    image: int
    targets: bytes
    is_blank: bool
    clip: Hashable
    time: float | None

    @classmethod
    def of(cls, sample: Sample) -> "Entry":
        digest = hashlib.sha256()
        for target in sample.targets.values():
            digest.update(target.cpu().numpy().tobytes())
        images = sample.image[None]
        clip = sample.clip if sample.clip is None else Batch(images, clips=[sample.clip]).clips[0]  # type: ignore[index]
        return cls(int(fingerprints(images)[0]), digest.digest()[:8], bool(is_blank(images)[0]), clip, sample.time)


@dataclass
class _Share:
    """What one process found in its share of the data."""

    entries: list[Entry] = field(default_factory=list)
    check: LabelCheck = field(default_factory=LabelCheck)
    has_labels: bool = False
    has_foreground: bool = False
    has_white: bool = False
    refusal: str | None = None


class DataScan:
    """Reads every example, and refuses bad ones. ``name`` is what errors call the data."""

    def __init__(self, samples: Samples, outlines: Outlines, processes: Processes, name: str) -> None:
        self.samples = samples
        own = _read(samples, outlines, processes.block_of(range(len(samples.items))), name)
        shares = processes.gathered(own)
        processes.from_first(lambda: _refuse_bad(shares, bool(outlines), name))
        self.entries = [entry for share in shares for entry in share.entries]
        repeats = Counter(entry.clip for entry in self.entries)
        self.clips = [None if isinstance(e.clip, Name) and repeats[e.clip] == 1 else e.clip for e in self.entries]

    def batches(self) -> PlainBatches:
        return PlainBatches(self.samples, self.samples.heads[0], range(len(self.entries)), self.clips)

    def images(self) -> np.ndarray:
        """The fingerprints of the images that are not blank."""
        return np.array([entry.image for entry in self.entries if not entry.is_blank], np.int64)

    def digests(self, prefix: str) -> dict[str, str | None]:
        """One hash of the images and one of the targets. Each is None if the data set changes that part at random."""
        places = islice(cycle(range(len(self.entries))), _READ_AGAIN * self.samples.may_be_random)
        again = [(Entry.of(self.samples.plain_sample(index)), self.entries[index]) for index in places]
        return {
            prefix + name: hashlib.sha256(repr([getattr(each, part) for each in self.entries]).encode()).hexdigest()
            if all(getattr(first, part) == getattr(second, part) for first, second in again)
            else None
            for name, part in (("images", "image"), ("labels", "targets"))
        }


def _read(samples: Samples, outlines: Outlines, indices: Sequence[int], name: str) -> _Share:
    found = _Share()
    try:
        for index, sample, entry in _each_read(samples, indices):
            if not sample.image.sum().isfinite():
                raise DubitoError(f"Example {index} of the {name} has NaN or infinity in its image; replace them.")
            found.entries.append(entry)
            for head, (task, outline) in outlines.items():
                batch = Batch(sample.image[None], sample.targets[head][None], [f"Example {index}"], [entry.clip])
                try:
                    targets = task.checked_targets(batch, outline)
                except DubitoError as error:
                    raise DubitoError(f"Example {index} of the {name}: {error}") from error
                found.check.see(batch, outline)
                found.has_labels = found.has_labels or bool(known(targets).any())
                if not found.has_foreground:
                    found.has_foreground = bool((targets > 0).any())
                    found.has_white |= bool((batch.labels() == USUAL_VOID).any())
    except DubitoError as error:
        found.refusal = str(error)  # the other processes are waiting
    return found


def _each_read(samples: Samples, indices: Sequence[int]) -> Iterator[tuple[int, Sample, Entry]]:
    def read(index: int) -> tuple[int, Sample, Entry]:
        return index, (sample := samples.plain_sample(index)), Entry.of(sample)

    with readers() as pool:
        for start in range(0, len(indices), _READ_AT_ONCE):
            yield from pool.map(read, indices[start : start + _READ_AT_ONCE])


def _refuse_bad(shares: Sequence[_Share], needs_labels: bool, name: str) -> None:
    check = LabelCheck()
    for share in shares:
        if share.refusal:
            raise DubitoError(share.refusal)
        check.merge(share.check)
    check.finish()
    if needs_labels and not any(share.has_labels for share in shares):
        raise DubitoError(f"Every target of the {name} is ignored or missing; check the labels and the ignore index.")
    if any(share.has_white for share in shares) and not any(share.has_foreground for share in shares):
        raise DubitoError(
            f"The {name} holds only 0 and 255, and 255 means unlabelled; give the object the id of its class."
        )


@dataclass(frozen=True)
class Validation:
    """The part of ``val`` to judge and calibrate on.

    Attributes:
        is_held_out: Without it, the model may have trained on these images.
        left_out: The number of others, which it trained on or which are frames beside those.
    """

    batches: PlainBatches
    is_held_out: bool
    left_out: int


def validation(val: DataScan, train: DataScan, trained_on: torch.Tensor, most: int) -> Validation:
    """``trained_on`` has the fingerprints of this run's training images and of any earlier run's."""
    trained = set(trained_on.tolist())
    origins = {origin_of(train.samples.items, index) for index in range(len(train.entries))}
    times = defaultdict[Hashable, list[float | None]](list)
    for clip, entry in zip(train.clips, train.entries, strict=True):
        if clip is not None:
            times[clip].append(entry.time)
    moments = {clip: None if None in each else sorted(each) for clip, each in times.items()}  # type: ignore[type-var]
    copies, kept = 0, []
    for index, (clip, entry) in enumerate(zip(val.clips, val.entries, strict=True)):
        if entry.image in trained or origin_of(val.samples.items, index) in origins:
            copies += 1
        elif clip not in moments or _is_apart(entry.time, moments[clip]):
            kept.append(index)
    # Other scenes of a training clip can be used to fit the risk, but together they count as one clip for coverage.
    clips = [_TRAINED_CLIPS if clip in moments else clip for clip in val.clips]
    is_held_out = bool(kept) and not is_training_set(copies, len(val.entries), len(train.entries))
    batches = replace(val.batches(), indices=kept or range(len(val.entries)), clips=clips)
    return Validation(batches.at_most(most), is_held_out, len(val.entries) - len(batches.indices))


def _is_apart(time: float | None, others: Sequence[float | None] | None) -> bool:
    if time is None or others is None:
        return False
    place = bisect(others, time)  # type: ignore[type-var]
    return all(abs(time - other) >= _SECONDS_APART for other in others[max(place - 1, 0) : place + 1])  # type: ignore[operator]
