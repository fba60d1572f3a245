"""A model with its loss, as the one module that training steps through."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.dispatch import Intercepted
from dubito.core.errors import DubitoError
from dubito.core.labels import IGNORE, known
from dubito.core.maps import Maps, resized
from dubito.core.processes import Processes
from dubito.core.protocols import Task
from dubito.engines.inspection import Inspection
from dubito.nn.losses import median_frequency_weights, overlap_loss
from dubito.nn.task_weights import LearnedTaskWeights
from dubito.predictor.predictor import Predictor
from dubito.tasks.classes import ClassTask
from dubito.training.framing import Framing
from dubito.training.recipe import Recipe


class Objective(nn.Module):
    """Every mean is over the labelled values of all processes, so splitting a batch changes nothing.

    Args:
        heads: A predictor for each, which has been called; see ``Samples``.
        image: A batch of one, on which to see how the model's outputs are read.
        labels: The training masks, which are read only to balance the classes.
    """

    class_weights: Tensor | None

    def __init__(
        self,
        heads: Mapping[str, Predictor],
        image: Tensor,
        recipe: Recipe,
        labels: Iterable[Tensor],
        processes: Processes,
    ) -> None:
        super().__init__()
        predictor, tasks = next(iter(heads.values())), {head: each.task for head, each in heads.items()}
        self.model, self.tasks, self.recipe, self.processes = predictor.model, tasks, recipe, processes
        self._framing = Framing(predictor) if (first := predictor.task).has_likelihood else None
        self.reads_probs = getattr(first, "outputs", None) == "probs"
        self._activates_in_eval: bool | None = None
        if isinstance(first, ClassTask) and first.outputs != "logits_log_var":
            self._activates_in_eval = _ends_in_activation(predictor, first, image)
        self.register_buffer("class_weights", _class_weights(first, labels) if recipe.balance else None)
        kinds = {head: "classes" if isinstance(task, ClassTask) else "laplace" for head, task in tasks.items()}
        if recipe.task_weights is not None and recipe.task_weights.keys() != tasks.keys():
            raise DubitoError(f"task_weights names {list(recipe.task_weights)}; give one for each of {list(tasks)}.")
        self.learned_weights = LearnedTaskWeights(kinds) if len(tasks) > 1 and recipe.task_weights is None else None

    def forward(self, images: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        if "images" in self.tasks:  # a VAE's loss runs its encoder and its decoder itself
            return self._mean(*self.model.loss(images))[0]  # type: ignore[operator]
        given, laid_over = self._framing(images) if self._framing else (images, nn.Identity())
        output = self.model(given) if self._activates_in_eval is None else self._inspected(given)
        losses, counts = {}, {}
        with torch.autocast(images.device.type, enabled=False):
            for head, task in self.tasks.items():
                if task.has_likelihood:
                    selected = laid_over(task.select(output, given).float())
                    losses[head], counts[head] = self._loss(task, selected, targets[head])
                else:
                    losses[head], counts[head] = self._mean(*self.model.loss(output, targets[head]))  # type: ignore[operator]
        labelled = {head: loss for head, loss in losses.items() if counts[head]}
        if self.learned_weights and labelled:
            return self.learned_weights(labelled)
        weights = self.recipe.task_weights or dict.fromkeys(losses, 1.0)
        return torch.stack([weights[head] * loss for head, loss in losses.items()]).sum()

    def _inspected(self, images: Tensor) -> Any:
        """The first step's output. Many models add their sigmoid or softmax only in evaluation mode."""
        (head, task), inspection = next(iter(self.tasks.items())), Inspection()
        inspection.saw_input(images)
        with inspection.watching(self.model), Intercepted(inspection.run):
            output = self.model(images)
            inspection.saw_output(task.select(output, images), False)
        if isinstance(task, ClassTask) and inspection.gives_probs != self._activates_in_eval:
            self.tasks[head] = replace(task, outputs="probs" if inspection.gives_probs else "logits")
        self._activates_in_eval = None
        return output

    def _mean(self, total: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        total, count = self.processes.summed(torch.stack([total, count.to(total)]))
        return total / count.detach().clamp(min=1), count

    def _loss(self, task: Task, selected: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        is_map = selected.ndim > 3
        selected = resized(selected, targets.shape[2 - selected.ndim :]) if is_map else selected
        decoded = task.decode(Maps(selected[None] if self.recipe.overlap else selected[None, :1].detach()))
        targets = task.targets(targets, (len(selected), decoded.channels, *selected.shape[2:]))
        if isinstance(task, ClassTask):
            each = task.nll(selected, targets)
            if self.class_weights is not None:
                each = each * self.class_weights[targets]
        elif len(self.tasks) > 1:
            each = (selected - targets.nan_to_num()).abs() * known(targets)  # the task weights stand for its noise
        else:
            each = task.nll(selected, targets)
        loss, count = self._mean(each.sum(), known(targets).sum())
        if self.recipe.overlap and is_map and isinstance(task, ClassTask):
            loss = loss + self.recipe.overlap * overlap_loss(decoded.values[0], targets, self.processes.summed)
        return loss, count


def _ends_in_activation(predictor: Predictor, task: ClassTask, image: Tensor) -> bool:
    if task == predictor.asked_task and task.outputs:  # a declaration hides what the model does
        predictor = predictor.plain().variant(task=replace(task, outputs=None))
        predictor(image)
    return getattr(predictor.task, "outputs", None) == "probs"


def _class_weights(task: Task, labels: Iterable[Tensor]) -> Tensor:
    if not isinstance(task, ClassTask):
        raise DubitoError(f"There are no classes to balance for {task.name}; leave balance out.")
    return median_frequency_weights(each.masked_fill(each == task.ignore_index, IGNORE) for each in labels)
