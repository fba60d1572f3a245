"""The hidden folder in which ``rank`` and ``evaluate`` keep their work until the result is written."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dubito.core.files import resume_folder
from dubito.core.processes import Processes


@dataclass(frozen=True)
class Progress:
    folder: Path

    def folder_for(self, work: object) -> Path:
        """Each ``work``, as JSON values, has its own: a run with other settings neither uses nor harms it."""
        return self.folder / hashlib.sha256(json.dumps(work).encode()).hexdigest()[:24]

    def forget(self) -> None:
        """Once the result is written, there is nothing to resume."""
        for each in filter(Path.is_dir, self.folder.iterdir()):
            shutil.rmtree(each, ignore_errors=True)


@contextmanager
def progress_towards(result: Path, processes: Processes) -> Iterator[Progress]:
    """Another run towards the same file is refused meanwhile."""
    folder = resume_folder(result)
    with processes.locking(folder, result):
        yield Progress(folder)
    if processes.is_first:
        with suppress(OSError):
            folder.rmdir()
