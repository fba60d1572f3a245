"""What ``evaluate`` and ``shift`` need to know to measure a task's predictions against labels."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from dubito.core.batches import Batch
from dubito.core.protocols import Task
from dubito.metrics.tally import Floats
from dubito.report.charts import Chart
from dubito.report.verdict import Baseline, Figures, Finding, Wording
from dubito.tasks.judges.pixels import PixelSample
from dubito.tasks.views.base import View
from dubito.video.motion import Motion

_SECONDS_A_UNIT = 10


class ImageScores(NamedTuple):
    """(B,) means over each image's targets. They are NaN where an image has none, or the task has no such figure."""

    error: Floats
    confident_error: Floats
    uncertainty: Floats
    coverage: Floats


@dataclass(frozen=True)
class Step:
    """A labelled batch with its ``prediction`` at the size of the ``targets``, and ``unresized`` at the working size.

    Attributes:
        number: That of its first image in the data set.
        motion: It leads back to the step before, if that shows the same scene.
    """

    judge: "Judge"
    batch: Batch
    prediction: Any
    unresized: Any
    targets: Any
    number: int = 0
    motion: Motion | None = None

    @property
    def units(self) -> list[int]:
        """A number for each image, which it shares with the frames near it in a clip. All processes agree on it."""
        units, blank = [], [None] * len(self.targets)
        for index, (clip, time) in enumerate(zip(self.batch.clips or blank, self.batch.times or blank, strict=True)):
            digest = hashlib.sha256(repr((clip, None if time is None else int(time // _SECONDS_A_UNIT))).encode())
            units.append(self.number + index if clip is None else -1 - int.from_bytes(digest.digest()[:7]))
        return units


@dataclass(frozen=True)
class Judge:
    """It holds no state: that is in its ``metrics``, which are ``Mergeable`` and give a ``result``."""

    task: Task

    wording: ClassVar[Wording]
    against_draws: ClassVar[Mapping[str, str]] = {}
    """The figures that are plotted against the number of draws, with their titles."""

    def check_installed(self) -> None:
        """Refuse now if a library is missing that only the result needs."""

    def metrics(self, prediction: Any) -> Any:
        """Empty ones for predictions like this."""
        raise NotImplementedError

    def update(self, metrics: Any, step: Step, is_plain: bool) -> ImageScores:
        raise NotImplementedError

    def sample(self, pixels: PixelSample, ours: Step, plain: Step, rerun: Callable[[Any], Any]) -> None:
        """Keep what ``baseline`` needs. ``rerun`` gives the plain model's prediction under another calibration."""

    def baseline(self, ours: Any, plain: Any, pixels: PixelSample) -> Baseline:
        """Fit the simplest calibration to the plain model, and test our gains over it. It is given both metrics."""
        raise NotImplementedError

    def findings(self, ours: Figures, plain: Figures, baseline: Baseline) -> list[Finding]:
        """The reasons for the verdict. The first is about finding errors."""
        raise NotImplementedError

    def charts(self, ours: Any, plain: Any, view: View) -> list[Chart]:
        raise NotImplementedError

    def answers(self, prediction: Any) -> Tensor:
        """Labels, as integers or truth values, or else real values. They have the shape of the targets."""
        return getattr(prediction, self.task.view().answer)

    def errors(self, prediction: Any, targets: Tensor) -> Tensor:
        """For each target: 1 where a label is wrong, or the absolute error of a value."""
        answers = self.answers(prediction)
        return (answers - targets).abs() if answers.is_floating_point() else (answers != targets).float()

    def uncertainties(self, prediction: Any) -> dict[str, Tensor]:
        """Every measure of uncertainty that ``shift`` plots, for each target."""
        return prediction.scores()

    def aligned(self, batch: Batch, prediction: Any) -> tuple[Any, Any]:
        """The prediction at the size of the batch's targets, and those targets."""
        targets = self.task.checked_targets(batch, prediction)
        return prediction.resized(targets.shape[-len(prediction.map_size) :]), targets

    def example(self, prediction: Any, index: int) -> Any:
        """The prediction for one image of a batch."""
        return prediction.map(lambda values: values[index : index + 1])

    def settings(self, options: Mapping[str, object], model: nn.Module) -> dict[str, object]:
        """What the figures depend on, given all the task's ``options``."""
        return dict(options)
