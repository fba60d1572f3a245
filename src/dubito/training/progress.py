"""What a run keeps in its folder: the best predictor, the curves, and the state to go on from."""

import json
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from dubito.checkpoints.folder import MANIFEST
from dubito.checkpoints.journal import Journal
from dubito.core.errors import DubitoError
from dubito.core.files import check_writable, replacing
from dubito.report.charts import Chart, chart
from dubito.report.latents import PICTURES
from dubito.report.table import write_csv
from dubito.training.loop import Loop, Step, under

RESUME, CURVES, PLOTS = ".dubito-resume", "curves.csv", "curves"
_SECONDS_BETWEEN_SAVES = 120
_ANEW = "choose another folder, or start anew with --overwrite (overwrite=True)"


def check_folder(out: Path, overwrite: bool) -> None:
    check_writable(out, "folder")
    for name in (MANIFEST, CURVES):
        check_writable(out / name, "file")
    for name in (PLOTS, RESUME):
        check_writable(out / name, "folder")
    can_resume = Journal(out / RESUME).saved_ranks()
    if not (overwrite or can_resume) and any((out / each).exists() for each in (MANIFEST, CURVES, PLOTS)):
        raise DubitoError(f"{out} already holds a predictor or curves; {_ANEW}.")


class Progress:
    """Without a folder, it keeps the best weights and the curves in memory alone.

    Args:
        settings: All that must be the same for a run to go on.
        inputs: Fingerprints of what the run started from. They may also differ where nothing that matters has changed.
        save: Writes the predictor as it is now.
    """

    def __init__(
        self,
        loop: Loop,
        out: Path | None,
        settings: dict[str, Any],
        inputs: dict[str, Any],
        save: Callable[[Path], None],
    ) -> None:
        self.loop, self.out, self.save = loop, out, save
        self._journal = Journal(out / RESUME) if out else None
        self._run = json.loads(json.dumps({"settings": settings, "inputs": inputs}, default=lambda each: each.tolist()))
        self.rows: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}
        self.least_error, self._saved_at = math.inf, time.monotonic()

    def goes_on(self, overwrite: bool, resume: bool) -> bool:
        """Whether the folder holds this very run, unfinished. Another is refused, unless it is to be overwritten."""
        if not (self._journal and self._journal.saved_ranks()):
            return False
        try:
            saved, tensors = self._journal.load()
            changed = {
                part: [name for name, value in values.items() if saved.get(part, {}).get(name) != value]
                for part, values in self._run.items()
            }
            values, needed = self.loop.state()
            if not (changed["settings"] or (saved["loop"].keys() == values.keys() and tensors.keys() >= needed.keys())):
                raise ValueError
        except (ValueError, KeyError, TypeError, AttributeError):
            refusal = f"The progress of the run in {self.out} is damaged; {_ANEW}."
        else:
            unfinished = f"{self.out} holds an unfinished run with"
            if changed["settings"]:
                refusal = f"{unfinished} another {changed['settings'][0]}; repeat its settings to go on, {_ANEW}."
            elif changed["inputs"] and not resume:
                refusal = (
                    f"{unfinished} other {changed['inputs'][0]}; go on from its saved state all the same with --resume "
                    f"(resume=True), {_ANEW}."
                )
            else:
                return True
        if overwrite:
            return False
        raise DubitoError(refusal)

    def restore(self) -> None:
        assert self._journal
        saved, tensors = self._journal.load()
        self.loop.restore(saved["loop"], tensors)
        self.rows, self.least_error, self.best = saved["rows"], saved["least_error"], under("best.", tensors)

    def after(self, step: Step, error: float | None) -> None:
        """Without an ``error`` on held-out data, the latest epoch is the best."""
        if step.ends_epoch:
            self.rows.append({"epoch": step.epoch, "loss": step.loss, **(step.val or {})})
            is_best = error is None or error <= self.least_error or not self.best
            if is_best:
                self.least_error = math.inf if error is None or math.isnan(error) else error
                weights = self.loop.model.state_dict()
                self.best = {name: each.to("cpu", copy=True) for name, each in weights.items()}
            # The state comes first: a folder with a predictor and no state is a finished run.
            self._write_state()
            if is_best and self.out:
                self.save(self.out)
            self._write_curves()
        elif time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_state()

    def finish(self, write_pictures: Callable[[Path], None]) -> None:
        """The state goes last, so that a run that is killed in here comes back to write everything."""
        if self.out and self._journal:
            self.save(self.out)
            self._write_curves()
            self._write_plots(self.out / PLOTS)
            write_pictures(self.out / PLOTS)
            for left_by_a_kill in self.out.glob(".tensors-*.partial"):
                left_by_a_kill.unlink()
            self._journal.drop_snapshot()
            shutil.rmtree(self.out / RESUME)

    def _write_state(self) -> None:
        if self._journal:
            values, tensors = self.loop.state()
            saved = self._run | {"loop": values, "rows": self.rows, "least_error": self.least_error}
            self._journal.save(saved, tensors | {f"best.{name}": each for name, each in self.best.items()})
            self._saved_at = time.monotonic()

    def _write_curves(self) -> None:
        """Any plots are of the curves that were there before, so they go."""
        if not self.out:
            return
        if (self.out / CURVES).exists():
            earlier = (self.out / CURVES).read_text(errors="replace").partition("\n")[0].split(",")
            for plot in (self.out / PLOTS).glob("*.png"):
                if plot.stem in earlier or plot.name in PICTURES:
                    plot.unlink()
        write_csv(self.out / CURVES, list(self.rows[0]), self.rows)

    def _write_plots(self, folder: Path) -> None:
        charts: list[Chart] = []
        for name in list(self.rows[0])[1:]:
            with chart(charts, name, "", "epoch", name) as axes:
                axes.plot([row["epoch"] for row in self.rows], [row[name] for row in self.rows])
            with replacing(folder / f"{name}.png") as partial:
                partial.write_bytes(charts[-1].png)
