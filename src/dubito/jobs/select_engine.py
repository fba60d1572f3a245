"""Many inputs of one size: the model is frozen once, and several of them are worked on at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from dubito.checkpoints.journal import Entry
from dubito.core.background import workers
from dubito.core.errors import DubitoError
from dubito.data.images import read_header
from dubito.data.video import VideoReader
from dubito.data.volumes import Pixels, size_of
from dubito.engines.fast import FastEngine
from dubito.engines.frozen import OnnxEngine
from dubito.predictor.inputs import read_for
from dubito.predictor.predictor import Predictor
from dubito.predictor.request import Request

_WORTH_FREEZING, _SIZES_COMPARED = 16, 32  # images
_MOST_AT_ONCE, _MOST_VALUES = 4, 7_000_000


def first_pixels(predictor: Predictor, entry: Entry) -> Pixels:
    if not entry.is_video:
        return read_for(predictor, entry.source)
    with VideoReader(entry.source, predictor.preprocess.pixel_range) as video:
        return next(iter(video)).image


def readable(predictor: Predictor, entries: Sequence[Entry]) -> Iterator[Pixels]:
    """The others are named when their turn comes."""
    for entry in entries:
        with suppress(DubitoError):
            yield first_pixels(predictor, entry)


def are_many(entries: Sequence[Entry]) -> bool:
    return len(entries) >= _WORTH_FREEZING or any(entry.is_video for entry in entries)


def select_engine(
    predictor: Predictor, entries: Sequence[Entry], request: Callable[[Pixels], Request]
) -> tuple[Predictor, int]:
    """The predictor for these inputs, and how many of them it can take at once.

    It goes by all of a job's inputs, not by those that are left, so that a resumed run rounds as the first did.
    """
    if predictor.device and predictor.device.type != "cpu":
        return predictor, _MOST_AT_ONCE  # reading and writing then hide behind the accelerator
    if not (are_many(entries) and isinstance(predictor.engine, FastEngine) and predictor.task.has_likelihood):
        return predictor, 1
    some = entries[:: max(1, len(entries) // _SIZES_COMPARED)]
    example = next(readable(predictor, some), None)
    if not (isinstance(example, np.ndarray) and _share_a_size(predictor, some)):
        return predictor, 1
    images, at_once = predictor.prepare(example), min(torch.get_num_threads(), _MOST_AT_ONCE)
    if images.numel() > _MOST_VALUES or predictor.tiles_for(images):
        return predictor, 1
    frozen = predictor.variant(engine=(engine := OnnxEngine()))
    with suppress(DubitoError), workers(1, torch.get_num_threads() // at_once) as thread:
        thread.submit(lambda: frozen.run(images, request(example))).result()  # the engine keeps this thread's cores
        engine.takes_new_kinds = False
        if engine.is_frozen_for(frozen.padded(images).shape[2:]):
            return frozen, at_once
    return predictor, 1


def _share_a_size(predictor: Predictor, entries: Sequence[Entry]) -> bool:
    if predictor.preprocess.size and not predictor.preprocess.keep_aspect:
        return True
    sizes = set()
    for entry in entries:
        with suppress(DubitoError):
            sizes.add(size_of(first_pixels(predictor, entry)) if entry.is_video else read_header(Path(entry.source))[0])
    return len(sizes) == 1
