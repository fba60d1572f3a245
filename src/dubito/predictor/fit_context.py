"""The data and the measures that ``fit`` offers a posterior."""

import copy
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubito.calibration.seen import fingerprints
from dubito.core.batches import Batch, batches_of, opening_of
from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.maps import Maps
from dubito.core.prediction import Prediction
from dubito.core.protocols import Posterior, Score, Site, Task
from dubito.engines.sites import find_sites
from dubito.posteriors.point import PointEstimate
from dubito.predictor.cached_batches import MEMORY, GridBatch, GridBatchMaker, within_memory
from dubito.predictor.pipeline import Pipeline
from dubito.predictor.sampled_draws import pooled_draws, sampled_draws

Report = Callable[[str, float, float], None]

QUICK_VALUES, _HELD_OUT_VALUES = 16_000_000, 64_000_000  # of the images on which alternatives are compared
_HELD_BACK = 5  # one example in so many


class PredictorFitContext:
    """``opening`` is the start of ``train``, which is read again only by a posterior that learns."""

    def __init__(
        self,
        predictor: Pipeline,
        train: Iterable[Any],
        opening: list[Batch],
        val: Iterable[Any] | None,
        report: Report,
    ) -> None:
        self.model, self.report, self.notes = predictor.model, report, list[str]()
        self._predictor, self._train, self._opening, self._val = predictor.unfitted(), train, opening, val
        self._maker = GridBatchMaker(predictor.plain())
        self.example = opening[0].images[:8] if opening[0].images[0].numel() > 10_000 else opening[0].images[:256]
        self.is_dense = predictor.task.is_dense(self._maker.outline(self.example).shape, self.example.shape)
        self.example = self.example[:2] if self.is_dense else self.example
        self._left_out = np.empty(0, np.int64)
        self._last_batches: tuple[Posterior, list[GridBatch]] | None = None

    @property
    def has_labels(self) -> bool:
        return self._held_out[0].targets is not None

    @cached_property
    def task(self) -> Task:
        task = self._predictor.task
        if not self.has_labels or not task.lacks_noise:
            return task
        draws, targets = sampled_draws(self._predictor.plain(), opening_of(iter(self._held_out), QUICK_VALUES))
        return task.with_noise_of(draws.values[0], targets)

    def note(self, text: str) -> None:
        self.notes.append(text)

    def find_sites(self, posterior: Posterior) -> list[Site]:
        return find_sites(self._maker.forward(self.example[:2], posterior))

    def selected(self, posterior: Posterior) -> Tensor:
        return self._maker.forward(self.example, posterior)(0)

    def stream(self, posterior: Posterior) -> Iterator[GridBatch]:
        return self._made(self._training(), posterior, None, None, record=False)

    def cached_batches(
        self, posterior: Posterior, model: nn.Module | None = None, *, held_out: bool = False, teacher: Any = None
    ) -> list[GridBatch]:
        if held_out:
            return within_memory(self._made(self._held_out, posterior, model, None, record=True))[0]
        if model is None and self._last_batches and self._last_batches[0] == posterior:
            return self._last_batches[1]
        self._last_batches = None
        teacher = self._predictor.variant(posterior=teacher) if isinstance(teacher, Posterior) else teacher
        cached_batches, count = within_memory(self._made(self._training(), posterior, model, teacher, record=True))
        if len(cached_batches) < count:
            self.note(
                f"fit learned from {len(cached_batches)} of {count} batches, all that fit in {MEMORY / 2**30:g} GB."
            )
        if model is None and teacher is None:
            self._last_batches = posterior, cached_batches
        return cached_batches

    def nll(self, draws: Sequence[Maps], targets: Sequence[Tensor]) -> float:
        task = self._predictor.task
        return task.calibration().nll(*pooled_draws(zip(map(task.decode, draws), targets, strict=True)))

    def score(self, posterior: Posterior, *, quick: bool = False) -> Score:
        candidate, nats = self._predictor.variant(posterior=posterior), torch.zeros(2, dtype=torch.float64)

        def add_exactly(prediction: Prediction, targets: Tensor) -> None:
            if (each := candidate.task.predictive_nll(prediction, targets)) is not None:
                nats.add_(torch.tensor([each[known(targets)].cpu().sum(dtype=torch.float64), known(targets).sum()]))

        batches = opening_of(iter(self._held_out), QUICK_VALUES) if quick else self._held_out
        draws, targets = sampled_draws(candidate, self._reported(batches, f"Judging {posterior.name}"), add_exactly)
        blank = candidate.task.calibration()
        nll = float(nats[0] / nats[1]) if nats[1] else blank.nll(draws, targets)
        if quick:
            return Score(nll, nll, 0.0)
        return Score(nll, blank.fit_scale(draws, targets).nll(draws, targets), _seconds(candidate, self.example))

    def apart(self) -> "PredictorFitContext":
        other = copy.copy(self)
        other.notes, other._last_batches = [], None
        if self._val is None:
            other._left_out = np.concatenate([fingerprints(batch.images) for batch in self._held_out])
        return other

    def verdict(self, posterior: Posterior) -> str:
        ours, plain = (self.score(each, quick=True).nll for each in (posterior, PointEstimate()))
        data = "held-out data" if self._val is not None else "a slice of the training data"
        text = f"On {data}, {posterior.name} has an NLL of {ours:.4f} and the plain model {plain:.4f}."
        return text + (" That is worse; calibrate, or try method='auto'." if ours > plain + 1e-4 else "")

    @cached_property
    def _held_out(self) -> list[Batch]:
        if self._val is not None:
            return opening_of(batches_of(self._val), _HELD_OUT_VALUES)
        count = sum(len(batch.images) for batch in self._opening)
        marks = (torch.arange(count) % _HELD_BACK == min(_HELD_BACK, count) - 1).split(
            [len(batch.images) for batch in self._opening]
        )
        return [batch.subset(mark) for batch, mark in zip(self._opening, marks, strict=True) if mark.any()]

    def _training(self) -> Iterator[Batch]:
        for batch in batches_of(self._reported(self._train, "Reading the training data")):
            # Examples are told by their content, since a loader may shuffle.
            if not len(self._left_out):
                yield batch
            elif (kept := ~np.isin(fingerprints(batch.images), self._left_out)).any():
                yield batch.subset(torch.from_numpy(kept))

    def _made(
        self, batches: Iterable[Batch], posterior: Posterior, model: nn.Module | None, teacher: Any, record: bool
    ) -> Iterator[GridBatch]:
        any_known = False
        for batch in batches:
            cached_batch = self._maker.cached_batch(batch, posterior, model, teacher, record)
            if known(cached_batch.targets).any():
                any_known = True
                yield cached_batch
        self._maker.label_check.finish()
        if not any_known:
            raise DubitoError("There is no labelled example to learn from; check ignore_index, or give more data.")

    def _reported(self, batches: Iterable[Any], title: str) -> Iterator[Any]:
        for number, batch in enumerate(batches, 1):
            yield batch
            if isinstance(batches, list):
                self.report(title, number, len(batches))


def _seconds(predictor: Pipeline, images: Tensor) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        predictor(images)
        times.append(time.perf_counter() - start)
    return min(times) / len(images)
