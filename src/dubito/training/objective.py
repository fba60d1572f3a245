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
from dubito.nn.losses import median_frequency_weights, overlap_loss
from dubito.nn.task_weights import LearnedTaskWeights
from dubito.predictor.predictor import Predictor
from dubito.runners.inspection import Inspection
from dubito.tasks.classes import ClassTask
from dubito.training.recipe import Recipe


class Objective(nn.Module):
    """Every mean is over the labelled values of all processes, so splitting a batch changes nothing.

    Args:
        heads: A predictor for each; see ``Samples``.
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
        self._plain = next(iter(heads.values())).plain()
        tasks = {head: each.plain().forward_for(image).task for head, each in heads.items()}
        self.model, self.tasks, self.recipe, self.processes = self._plain.model, tasks, recipe, processes
        self._has_margins = self._plain.forward_for(image).margins is not None
        self.reads_probs = any(getattr(task, "outputs", None) == "probs" for task in tasks.values())
        first = next(iter(tasks.values()))
        self._activates_in_eval: bool | None = None
        if isinstance(first, ClassTask) and first.outputs != "logits_log_var":
            undeclared = self._plain.variant(task=replace(first, outputs=None)).forward_for(image).task
            self._activates_in_eval = getattr(undeclared, "outputs", None) == "probs"
        self.register_buffer("class_weights", _class_weights(first, labels) if recipe.balance else None)
        kinds = {head: "classes" if isinstance(task, ClassTask) else "laplace" for head, task in tasks.items()}
        if recipe.task_weights is not None and recipe.task_weights.keys() != tasks.keys():
            raise DubitoError(f"task_weights names {list(recipe.task_weights)}; give one for each of {list(tasks)}.")
        self.learned_weights = LearnedTaskWeights(kinds) if len(tasks) > 1 and recipe.task_weights is None else None

    def forward(self, images: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        if "images" in self.tasks:  # a VAE's loss runs its encoder and its decoder itself
            return self._mean(*self.model.loss(images))[0]  # type: ignore[operator]
        # A map without padding lies over the middle of its input, so the input is mirrored as it is in prediction.
        margins = self._plain.forward_for(images).margins if self._has_margins else None
        given = margins.mirrored(images) if margins else images
        output = self.model(given) if self._activates_in_eval is None else self._inspected(given)
        losses, counts = {}, {}
        with torch.autocast(images.device.type, enabled=False):
            for head, task in self.tasks.items():
                if task.has_likelihood:
                    selected = task.select(output, given).float()
                    selected = margins.over(selected, images.shape[2:]) if margins else selected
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


def _class_weights(task: Task, labels: Iterable[Tensor]) -> Tensor:
    if not isinstance(task, ClassTask):
        raise DubitoError(f"There are no classes to balance for {task.name}; leave balance out.")
    return median_frequency_weights(each.masked_fill(each == task.ignore_index, IGNORE) for each in labels)
