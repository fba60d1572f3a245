"""The table and the report of an output folder, streamed from its journal so that resumed runs get them whole."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

import av
import numpy as np

from dubito.checkpoints.journal import Entry, Journal, Row
from dubito.core.errors import DubitoError
from dubito.data.files import natural_key
from dubito.data.images import read_image
from dubito.data.video_parts import frames_at
from dubito.jobs.detections import Numbering, write_detections
from dubito.jobs.results import REPORT, SUMMARY, ResultsFolder, picture_name
from dubito.report.page import embedded, write_page
from dubito.report.table import write_csv

_CARDS = 40
_SECONDS_APART = 0.5
_TIMELINE_SIZE, _TIMELINE_POINTS = (1000, 100), 500  # as in the template's SVG
_MEASURES = ("total", "aleatoric", "epistemic")


@dataclass(frozen=True)
class _Card:
    entry: Entry
    row: Row


def write_summary(
    results: ResultsFolder, unit: str, description: str, failures: Sequence[str], numbering: Numbering | None = None
) -> None:
    names, count, cards = sorted(_one_for_each_file(results.journal), key=natural_key), 0, list[_Card]()

    def entries() -> Iterator[Entry]:
        return (entry for name in names for entry in results.journal.unbroken(name) if entry.rows)

    def rows() -> Iterator[Row]:
        nonlocal count, cards
        for entry in entries():
            count += len(entry.rows)
            cards += _apart(_Card(replace(entry, rows=[]), row) for row in entry.rows)
            if len(cards) > 10 * _CARDS:  # neighbours across the ends of parts may yet rule some out
                cards = heapq.nlargest(3 * _CARDS, cards, key=lambda card: card.row["total"])
            yield from ({"source": entry.source, **row} for row in entry.rows)

    if (first := next(entries(), None)) is None:
        results.remove_tables()
        return
    columns = (name for name, value in first.rows[0].items() if not isinstance(value, list))
    extras = [name for name in columns if name not in ("frame", "time", *_MEASURES)]
    write_csv(results.path / SUMMARY, ["source", "frame", *_MEASURES, "time", *extras], rows())
    if numbering:
        write_detections(results.path, entries, numbering)
    shown = _apart(card for card in cards if (results.path / picture_name(card.entry)).exists())
    pictures = dict(_pictures(results, shown))
    write_page(
        results.path / REPORT,
        "predictions.html",
        description=description,
        count=count,
        unit=unit,
        measures=[*_MEASURES, *(name for name in extras if name in ("risk", "novelty"))],
        failures=failures,
        timelines=list(_timelines(results, shown)),
        small_pictures=all(picture.shape[1] <= 640 for picture in pictures.values()),
        cards=[
            {
                "row": {"source": card.entry.source, **card.row},
                "link": "./" + picture_name(card.entry).encode(errors="replace").decode(),
                "picture": embedded(pictures[card.entry.name, card.row["frame"]]),
            }
            for card in shown
        ],
    )


def _one_for_each_file(journal: Journal) -> Iterable[str]:
    """A file that was given again by way of another folder has results under two names. The latest count."""
    stems = {name: name.rpartition("/")[2].partition(".")[0] for name in journal.names()}
    uses, best = Counter(stems.values()), dict[str, tuple[object, ...]]()
    for entry in filter(None, (journal.first(name) for name, stem in stems.items() if uses[stem] > 1)):
        file, _, time = entry.stamp
        best[file] = max(best.get(file, ()), (entry.finished, time, entry.name))
    return [name for name, stem in stems.items() if uses[stem] == 1] + [str(each[-1]) for each in best.values()]


def _apart(cards: Iterable[_Card]) -> list[_Card]:
    """The most uncertain, without those that follow closely on one of them in a video."""
    times: dict[str, list[float]] = defaultdict(list)

    def is_apart(card: _Card) -> bool:
        time, taken = card.row.get("time", 0.0), times[card.entry.name]
        if found := all(abs(time - other) >= _SECONDS_APART for other in taken):
            taken.append(time)
        return found

    return list(islice(filter(is_apart, sorted(cards, key=lambda card: -card.row["total"])), _CARDS))


def _timelines(results: ResultsFolder, shown: Sequence[_Card]) -> Iterator[dict[str, object]]:
    """Total uncertainty over time, for each video that has a card. A long one keeps the peak of each stretch."""
    for name, source in {card.entry.name: card.entry.source for card in shown if card.entry.is_video}.items():
        rows = ((row["time"], row["total"]) for part in results.journal.unbroken(name) for row in part.rows)
        frames: np.ndarray = np.fromiter(rows, np.dtype((float, 2)))
        seconds, highest = frames.max(0).tolist()
        places = np.abs(frames / (seconds or 1, highest or 1) - (0, 1)) * _TIMELINE_SIZE
        peaks = (each[each[:, 1].argmin()] for each in np.array_split(places, min(len(places), _TIMELINE_POINTS)))
        cards = sorted((card.row["frame"], number) for number, card in enumerate(shown, 1) if card.entry.name == name)
        marks = [(*places[frame].round(1), number) for frame, number in cards]
        points = " ".join(f"{x:.1f},{y:.1f}" for x, y in peaks)
        yield {"source": source, "seconds": seconds, "highest": highest, "points": points, "marks": marks}


def _pictures(results: ResultsFolder, shown: Sequence[_Card]) -> Iterator[tuple[tuple[str, int], np.ndarray]]:
    in_order = sorted(shown, key=lambda card: (card.entry.name, card.row["frame"]))
    for name, group in groupby(in_order, lambda card: card.entry.name):
        cards = list(group)
        path, is_video = results.path / picture_name(cards[0].entry), cards[0].entry.is_video
        try:
            pictures = list(frames_at(path, [card.row["time"] for card in cards])) if is_video else [read_image(path)]
        except (av.FFmpegError, RuntimeError, IndexError, DubitoError) as error:
            raise DubitoError(
                f"The result {path} is damaged; delete it, and run predict on its input again."
            ) from error
        yield from zip(((name, card.row["frame"]) for card in cards), pictures, strict=True)
