"""The table and the report of an output folder, made from what it holds so that resumed runs get them whole."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from dubito.batch.detections import write_detections
from dubito.batch.results import REPORT, SUMMARY, Entry, ResultsFolder, Row
from dubito.data.files import natural_key
from dubito.data.images import read_image
from dubito.data.video import VideoReader
from dubito.report.page import embedded, write_page
from dubito.report.table import write_csv
from dubito.report.timeline import Timeline, timeline

_CARDS = 40
_SECONDS_APART = 0.5
_MEASURES = ("total", "aleatoric", "epistemic")


def write_summary(results: ResultsFolder, description: str, failures: Sequence[str]) -> None:
    entries = sorted(results.entries.values(), key=lambda entry: natural_key(entry.name))
    pairs = [(entry, {"source": entry.source, **row}) for entry in entries for row in entry.rows]
    if not pairs:
        return
    extras = [
        name for name in pairs[0][1] if name not in ("source", "frame", "time", "detections", "mistakes", *_MEASURES)
    ]
    write_csv(results.path / SUMMARY, ["source", "frame", *_MEASURES, "time", *extras], (row for _, row in pairs))
    if "detections" in pairs[0][1]:
        write_detections(results.path, entries)
    shown = list(islice(_most_uncertain(results, pairs), _CARDS))
    pictures = dict(_pictures(results, shown))
    write_page(
        results.path / REPORT,
        "predictions.html",
        description=description,
        count=len(pairs),
        unit="variance" if results.state["settings"]["task"]["name"] == "regression" else "entropy in nats",
        measures=[*_MEASURES, *(name for name in extras if name in ("risk", "novelty"))],
        failures=failures,
        timelines=_timelines(shown),
        small_pictures=all(picture.shape[1] <= 640 for picture in pictures.values()),
        cards=[
            {
                "row": row,
                "link": "./" + entry.picture.encode(errors="replace").decode(),
                "picture": embedded(pictures[entry.name, row["frame"]]),
            }
            for entry, row in shown
        ],
    )


def _timelines(shown: Sequence[tuple[Entry, Row]]) -> list[Timeline]:
    """For each video that has a frame on the page."""
    videos = {entry.name: entry for entry, _ in shown if entry.is_video}
    return [
        timeline(
            video.source, video.rows, {row["frame"]: n for n, (entry, row) in enumerate(shown, 1) if entry is video}
        )
        for video in videos.values()
    ]


def _most_uncertain(results: ResultsFolder, pairs: Sequence[tuple[Entry, Row]]) -> Iterator[tuple[Entry, Row]]:
    times: dict[str, list[float]] = defaultdict(list)
    for entry, row in sorted(pairs, key=lambda pair: -pair[1]["total"]):
        time = row.get("time", 0.0)
        if (
            all(abs(time - other) >= _SECONDS_APART for other in times[entry.name])
            and (results.path / entry.picture).exists()
        ):
            times[entry.name].append(time)
            yield entry, row


def _pictures(
    results: ResultsFolder, shown: Sequence[tuple[Entry, Row]]
) -> Iterator[tuple[tuple[str, int], np.ndarray]]:
    for entry in {entry.name: entry for entry, _ in shown}.values():
        if not entry.is_video:
            yield (entry.name, 0), read_image(results.path / entry.picture)
            continue
        wanted = {row["frame"] for other, row in shown if other is entry}
        with VideoReader(results.path / entry.picture) as video:
            for frame in islice(video, max(wanted) + 1):
                if frame.index in wanted:
                    yield (entry.name, frame.index), frame.image
