"""Fitting the observer. It keeps a bounded sample of the training images, and encodes each of them once."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, groupby, islice

import numpy as np
import torch
from torch import Tensor

from dubito.calibration.provoking import provoked, random_regions
from dubito.core.errors import DubitoError
from dubito.core.levels import Levels
from dubito.core.maps import resized
from dubito.core.opencv import cv2
from dubito.core.protocols import Task
from dubito.core.reservoir import Reservoir
from dubito.core.seeds import generator
from dubito.engines.hooks import FeatureHook
from dubito.signals.density import Density, narrowed
from dubito.signals.feature_sample import Sampled, folds_of
from dubito.signals.learning import TileFeatures
from dubito.signals.novelty import alarm_threshold
from dubito.signals.observer import student
from dubito.signals.observer.bank import Bank
from dubito.signals.observer.encoder import Encoder, Features
from dubito.signals.observer.probe import cells_for, fit_probe
from dubito.signals.observer.signal import Observer
from dubito.signals.observer.slices import Slicing
from dubito.signals.observer.teacher import PICTURE_WIDTH, Banks, Scale, Teacher, as_patch
from dubito.signals.origins import Origin

# An image counts as its patches. An answer for the whole image is learned from far less of each, so it takes more.
_PATCHES_KEPT, _PATCHES_FOR_WHOLE_IMAGES, _BYTES_KEPT = 400_000, 1_200_000, 2**30
_JPEG_QUALITIES = 70, 98
_POSITIVE_SHIFT = 10  # ``alarm_threshold`` compares ratios, so it needs scores above 0
_VALUES_AT_ONCE, _MOST_HELD_OUT, _PASTED_SHARE = 600_000, 2000, 0.4


@dataclass(frozen=True)
class _Example:
    """One tile of a training image, as a batch of one on the CPU. ``targets`` are (N, K, h, w), for its N pictures."""

    origin: Origin
    number: int
    images: Tensor
    targets: Tensor | None
    features: Features | None = None

    @property
    def slicing(self) -> Slicing:
        return Slicing(self.images.shape[2:])


class ObserverLearner:
    """Like a ``Learner``, but it reads the images themselves.

    Args:
        features_of: Runs the model on a batch. It gives the images as the model got them, and the features there.
        report: Told what is being done, and how far it has come.
    """

    def __init__(
        self,
        encoder: Encoder,
        levels: Levels,
        task: Task,
        gives_maps: bool,
        features_of: Callable[[Tensor], tuple[Tensor, Mapping[FeatureHook, Tensor]]],
        report: Callable[[str, float, float], None],
    ) -> None:
        self.encoder, self._levels, self._task, self._gives_maps = encoder, levels, task, gives_maps
        self._features_of, self._report, self._device = features_of, report, torch.device("cpu")
        self._capacity = _PATCHES_KEPT if gives_maps else _PATCHES_FOR_WHOLE_IMAGES
        self._kept = Reservoir(self._capacity, slack=0.2)

    def add(self, seen: TileFeatures) -> None:
        picked = [index for index, origin in enumerate(seen.origins) if float(origin.key) < self._kept.cut]
        if not picked:
            return
        slicing, self._device = Slicing(seen.images.shape[2:]), seen.images.device
        grid = self.encoder.grid_for(slicing.picture_size, self._device)
        targets = self._targets(seen, slicing, grid)
        for index in picked:
            own = None if targets is None else targets.chunk(len(seen.images))[index].to("cpu", copy=True)
            images, origin = seen.images[index : index + 1].to("cpu", copy=True), seen.origins[index]
            held = (images.nbytes + (0 if own is None else own.nbytes)) * self._capacity // _BYTES_KEPT
            size = max(slicing.count * math.prod(grid), held)
            self._kept.add([_Example(origin, seen.number, images, own)], keys=[float(origin.key)], sizes=size)

    def fitted(
        self, held_out: Iterable[Tensor], unlabelled: Sequence[Tensor], rate: float, own_threshold: float | None
    ) -> Observer:
        """``held_out`` images set the threshold, if there are any. ``unlabelled`` ones teach only the student."""
        examples = sorted(self._kept.columns()[0], key=lambda each: (each.origin.key, each.number))
        if len(examples) < 2:
            raise DubitoError("The observer cannot learn from one image; give at least two, and better hundreds.")
        examples = self._encoded(examples)
        teacher = self._teacher(examples)
        statistics = self._held_out_statistics(teacher, held_out)
        statistics = _cross_statistics(examples) if statistics is None else statistics
        teacher = replace(teacher, image_scale=Scale.of(statistics))
        # Where the model has a novelty of its own, each of the two may raise half of the false alarms.
        scores = teacher.image_scale(statistics).amax(1) + _POSITIVE_SHIFT
        threshold = float(alarm_threshold(scores, rate / 2 if own_threshold else rate)) - _POSITIVE_SHIFT
        taught = self._student(teacher, examples, unlabelled)
        return Observer(teacher, taught, threshold, own_threshold or 1.0, rate)

    def _targets(self, seen: TileFeatures, slicing: Slicing, grid: Sequence[int]) -> Tensor | None:
        if self._task.probe_link is None:
            return None
        if not self._gives_maps:
            return self._task.probe_targets(seen.batch, seen.prediction, (), ())[..., None, None]
        size = slicing.volume_size([side * cells_for(seen.prediction.shape[1]) for side in grid])
        return slicing.cut(self._task.probe_targets(seen.batch, seen.prediction, seen.padded_size, size))

    def _encoded(self, examples: Sequence[_Example]) -> list[_Example]:
        """With their features. Past the budget, an image keeps only those of the whole."""
        done: list[_Example] = []
        room = _PATCHES_KEPT
        for images in _stacked(each.images for each in examples):
            slicing = Slicing(images.shape[2:])
            found = self._familiar_features(images, len(done))
            patches = (found.patches if self._gives_maps else found.deepest).half().cpu()
            for own, whole in zip(patches.split(slicing.count), found.whole.cpu().split(slicing.count), strict=True):
                own = own.clone() if room > 0 else own[:, :0].clone()
                room -= own.shape[:3].numel()
                features = Features(own, own[..., -found.deepest.shape[-1] :], whole)
                done.append(replace(examples[len(done)], features=features))
            self._report("Encoding the training images", len(done), len(examples))
        return done

    def _familiar_features(self, images: Tensor, number: int) -> Features:
        """Every other picture is compressed first. The encoder notices that, and it must not count as unfamiliar."""
        pictures = self._levels.rgb(Slicing(images.shape[2:]).cut(images.cpu()))
        for index in range(1 - number % 2, len(pictures), 2):
            pictures[index] = _compressed(pictures[index], int(generator(number + index).integers(*_JPEG_QUALITIES)))
        return self.encoder(pictures.to(self._device), bfloat16=True)

    def _teacher(self, examples: Sequence[_Example]) -> Teacher:
        link, probe = self._task.probe_link, None
        if link:
            targets = [picture for each in examples for picture in each.targets]  # type: ignore[union-attr]
            inputs = [picture for each in examples for picture in self._probe_inputs(each)]
            probe = fit_probe(inputs, targets, (link := link.fitted(targets)).loss)
        blank = Scale(torch.zeros(()), torch.ones(()))
        teacher = Teacher(self.encoder, self._levels, link, probe, self._gives_maps, _banks(examples), blank, blank)
        some = _with_patches(examples)[:100]
        doubts = (teacher.answers_and_doubts(each.features, each.slicing)[1] for each in some)  # type: ignore[arg-type]
        return replace(teacher, patch_scale=Scale.of(torch.cat([each.flatten(0, 2) for each in doubts])))

    def _probe_inputs(self, example: _Example) -> Tensor:
        assert example.features
        return example.features.patches if self._gives_maps else as_patch(example.features.whole, example.slicing.count)

    def _held_out_statistics(self, teacher: Teacher, held_out: Iterable[Tensor]) -> Tensor | None:
        parts: list[Tensor] = []
        for images in _stacked(islice((image for batch in held_out for image in batch.split(1)), _MOST_HELD_OUT)):
            slicing = Slicing(images.shape[2:])
            features = self._familiar_features(images, sum(map(len, parts)))
            parts.append(_statistics(teacher.banks, features, slicing.count).cpu())
        return torch.cat(parts) if sum(map(len, parts)) >= 10 else None

    def _student(
        self, teacher: Teacher, examples: Sequence[_Example], unlabelled: Sequence[Tensor]
    ) -> student.Student | None:
        """It learns what the teacher says of the training images, of a changed copy of each, and of ``unlabelled``."""
        given, features = self._features_of(examples[0].images)
        if not (hooks := student.readable_hooks(features, given.shape[2:], self._gives_maps)):
            return None
        rng, pool = generator(0), unlabelled or [each.images for each in examples]
        changed = (self._changed(each.images, pool, bool(unlabelled), rng) for each in examples)
        known = _with_patches(examples)
        total, answers = len(known) + len(examples) + len(unlabelled), iter(known)
        all_inputs, targets, done = list[Tensor](), list[Tensor](), 0
        for source in ((each.images for each in known), changed, unlabelled):
            for images in _stacked(source):
                given, features = self._features_of(images)
                slicing, cached = Slicing(given.shape[2:]), [each.features for each in islice(answers, len(images))]
                if features.keys() >= set(hooks):
                    whole = Features(*map(torch.cat, zip(*cached, strict=True))) if cached else None
                    seen = teacher.of_features(whole, slicing) if whole else teacher(given, bfloat16=True)
                    inputs = student.inputs_of(features, hooks, slicing, self._gives_maps)
                    cells = cells_for(0 if seen.answers is None else seen.answers.shape[1])
                    size = [side * cells for side in inputs.shape[1:3]] if self._gives_maps else ()
                    all_inputs += inputs.half().cpu().unbind()
                    targets += student.targets_of(seen, slicing, size).cpu().unbind()
                self._report("Teaching the one-pass head", done := done + len(images), total)
        probe = fit_probe(all_inputs, targets, partial(student.imitation_loss, teacher.link), effort=3)
        return student.Student(hooks, probe, teacher.link, self._gives_maps)

    def _changed(self, images: Tensor, pool: Sequence[Tensor], is_foreign: bool, rng: np.random.Generator) -> Tensor:
        """Provoked, or with part of another image pasted in. A training image is first made strange for that."""
        if rng.random() > _PASTED_SHARE or not self._gives_maps:
            return provoked(images, self._levels, rng)
        other = resized(pool[int(rng.integers(len(pool)))].float(), images.shape[2:])
        other = other if is_foreign else provoked(other.flip(2), self._levels, rng)
        return images.float().lerp(other, random_regions(images, rng.uniform(0.02, 0.3), rng)).to(images)


def _compressed(picture: Tensor, quality: int) -> Tensor:
    pixels = (picture.flip(0).permute(1, 2, 0) * 255).round().byte().contiguous().numpy()
    encoded = cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1]
    return torch.as_tensor(cv2.imdecode(encoded, cv2.IMREAD_COLOR)).permute(2, 0, 1).flip(0) / 255


def _stacked(images: Iterable[Tensor]) -> Iterator[Tensor]:
    """Batches of one, joined where their shapes allow it. The order stays."""
    for shape, alike in groupby(images, lambda each: each.shape):
        while part := list(islice(alike, min(64, max(1, _VALUES_AT_ONCE // shape.numel())))):
            yield torch.cat(part)


def _with_patches(examples: Sequence[_Example]) -> list[_Example]:
    return [each for each in examples if each.features and each.features.deepest.numel()]


def _banks(examples: Sequence[_Example], share: float = 1.0) -> Banks:
    features = [each.features for each in examples if each.features]
    step = 1 + sum(each.deepest.shape[:3].numel() for each in features) // 60_000
    rng = generator(0)
    rows = (each.deepest.flatten(0, 2) for each in features)
    patches = torch.cat([each[rng.permutation(len(each))[::step]] for each in rows])
    pictures = narrowed(torch.cat([each.whole for each in features]), PICTURE_WIDTH)
    return Banks(Bank.fitted(patches), Density.fitted(pictures, rng, share))


def _statistics(banks: Banks, features: Features, count: int) -> Tensor:
    return banks.statistics(banks.of_patches.distances(features.deepest), features.whole, count)


def _cross_statistics(examples: Sequence[_Example]) -> Tensor:
    """Of each training image, from banks that were fitted without its fold."""
    folds, parts = folds_of([Sampled(each.origin, each.number, ()) for each in examples]), []
    for fold in set(folds.tolist()):
        own, others = (list(compress(examples, picked)) for picked in (folds == fold, folds != fold))
        if _with_patches(others):
            banks = _banks(others, len(others) / len(examples))
            parts += [_statistics(banks, each.features, each.slicing.count) for each in _with_patches(own)]  # type: ignore[arg-type]
    return torch.cat(parts)
