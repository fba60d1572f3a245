"""What a run keeps in its folder: the best predictor, the curves, and the state to go on from."""

import json
import math
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from dubito.checkpoints.folder import MANIFEST, read_folder, write_folder
from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.report.charts import Chart, chart
from dubito.report.table import write_csv
from dubito.training.loop import Loop, Step, under

RESUME, CURVES, PLOTS = ".dubito-resume", "curves.csv", "curves"
_SECONDS_BETWEEN_SAVES = 120


def can_resume(out: Path) -> bool:
    return (out / RESUME / MANIFEST).is_file()


class Progress:
    """Without a folder, it keeps the best weights and the curves in memory alone.

    Args:
        settings: All that must be the same for a run to go on.
        save: Writes the predictor as it is now.
    """

    def __init__(self, loop: Loop, out: Path | None, settings: dict[str, Any], save: Callable[[Path], None]) -> None:
        self.loop, self.out, self.settings, self.save = loop, out, json.loads(json.dumps(settings)), save
        self.rows: list[dict[str, float]] = []
        self.best: dict[str, Tensor] = {}
        self.least_error, self._saved_at = math.inf, time.monotonic()

    def resume(self) -> None:
        if not (self.out and can_resume(self.out)):
            return
        saved, tensors = read_folder(self.out / RESUME)
        if changed := [name for name, value in self.settings.items() if saved["settings"].get(name) != value]:
            raise DubitoError(
                f"{self.out} holds an unfinished run with another {changed[0]}; repeat its settings to go on, choose "
                "another folder, or overwrite it."
            )
        self.loop.restore(saved["loop"], tensors)
        self.rows, self.least_error, self.best = saved["rows"], saved["least_error"], under("best.", tensors)

    def after(self, step: Step, error: float | None) -> None:
        """Without an ``error`` on held-out data, the latest epoch is the best."""
        if step.ends_epoch:
            self.rows.append({"epoch": step.epoch, "loss": step.loss, **(step.val or {})})
            is_best = error is None or error <= self.least_error or not self.best
            if is_best:
                self.least_error = math.inf if error is None else error
                self.best = {name: each.clone() for name, each in self.loop.objective.model.state_dict().items()}
            # The state comes first: a folder with a predictor and no state is a finished run.
            self._write_state()
            if is_best and self.out:
                self.save(self.out)
            self._write_curves(with_plots=step.done == step.total)
        elif time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SAVES:
            self._write_state()

    def finish(self) -> None:
        if self.out:
            self.save(self.out)
            (self.out / RESUME / MANIFEST).unlink()
            shutil.rmtree(self.out / RESUME)

    def _write_state(self) -> None:
        if self.out:
            values, tensors = self.loop.state()
            saved = {"settings": self.settings, "loop": values, "rows": self.rows, "least_error": self.least_error}
            write_folder(self.out / RESUME, saved, tensors | {f"best.{name}": each for name, each in self.best.items()})
            self._saved_at = time.monotonic()

    def _write_curves(self, with_plots: bool) -> None:
        if not self.out:
            return
        write_csv(self.out / CURVES, list(self.rows[0]), self.rows)
        charts: list[Chart] = []
        for name in list(self.rows[0])[1:] if with_plots else ():
            with chart(charts, name, "", "epoch", name) as axes:
                axes.plot([row["epoch"] for row in self.rows], [row[name] for row in self.rows])
            with replacing(self.out / PLOTS / f"{name}.png") as partial:
                partial.write_bytes(charts[-1].png)
