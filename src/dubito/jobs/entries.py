"""What a ``predict`` run is to do, and under which names."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from pathlib import Path

from dubito.checkpoints.journal import Entry, Journal
from dubito.core.files import folded, is_within, refuse_replacing, same_file
from dubito.jobs.results import ResultsFolder, picture_name, users_inputs


def find_entries(inputs: Sequence[Path], results: ResultsFolder, maps: bool) -> list[Entry]:
    results.read()
    inside = any(is_within(path, results.path) for path in inputs)
    entries = [Entry.of(item, maps) for item in users_inputs(inputs, exclude=None if inside else results.path)]
    entries = _apart_from(results.journal, entries)
    if any(is_within(results.path, path) for path in inputs) and not results.is_damaged():
        # The output folder was not searched, but what the user keeps there lies among the inputs all the same.
        pictures = [results.path / picture_name(each) for each in entries if not results.journal.first(each.name)]
        refuse_replacing(pictures, pictures)
    return entries


def _apart_from(journal: Journal, entries: list[Entry]) -> list[Entry]:
    """A name that differs from another file's earlier result only in case or in its accents' form gets a number."""
    known = {folded(name): name for name in journal.names()}
    taken = {folded(entry.name) for entry in entries}

    def named(entry: Entry) -> Entry:
        if known.get(folded(entry.name), entry.name) == entry.name or journal.first(entry.name):
            return entry
        numbered = (name for number in count(2) if folded(name := f"{entry.name}~{number}") not in taken)
        name = entry.name
        while (other := journal.first(known.get(folded(name), name))) and not same_file(other.stamp[0], entry.source):
            name = next(numbered)
        taken.add(folded(name))
        return replace(entry, name=other.name if other else name)

    return list(map(named, entries))
