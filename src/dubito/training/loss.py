"""A model with its loss, as the one module that training steps through."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.labels import known
from dubito.core.maps import Maps, resized
from dubito.core.processes import Processes
from dubito.core.protocols import Task
from dubito.core.torch_internals import Intercepted
from dubito.engines.inspection import Inspection
from dubito.nn.task_weights import LearnedTaskWeights
from dubito.predictor.predictor import Predictor
from dubito.tasks.objectives.base import Objective
from dubito.training.framing import Framing
from dubito.training.recipe import Recipe


class TrainingLoss(nn.Module):
    """Every mean is over the labelled values of all processes, so splitting a batch changes nothing.

    Args:
        heads: A predictor for each trained output. Each has been called once, so it knows how to read that output.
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
        predictor, self.objectives = next(iter(heads.values())), {h: each.task.objective() for h, each in heads.items()}
        self.model, self.recipe, self.processes, first = predictor.model, recipe, processes, predictor.task.objective()
        self._framing = None if first.uses_models_loss else Framing(predictor)
        self.reads_probs = _reads_probs(predictor.task)
        self._activates_in_eval = _ends_in_activation(predictor, image) if first.may_be_activated else None
        self.register_buffer("class_weights", first.class_weights(labels) if recipe.balance else None)
        kinds = {head: each.loss_kind for head, each in self.objectives.items()}
        if recipe.task_weights is not None and recipe.task_weights.keys() != heads.keys():
            raise DubitoError(f"task_weights names {list(recipe.task_weights)}; give one for each of {list(heads)}.")
        self.learned_weights = LearnedTaskWeights(kinds) if len(heads) > 1 and recipe.task_weights is None else None

    def forward(self, images: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        if "images" in self.objectives:  # a VAE's loss runs its encoder and its decoder itself
            return self._mean(*self.model.loss(images))[0]  # type: ignore[operator]
        given, laid_over = self._framing(images) if self._framing else (images, nn.Identity())
        output = self.model(given) if self._activates_in_eval is None else self._inspected(given)
        losses, counts = {}, {}
        with torch.autocast(images.device.type, enabled=False):
            for head, objective in self.objectives.items():
                if objective.uses_models_loss:
                    losses[head], counts[head] = self._mean(*self.model.loss(output, targets[head]))  # type: ignore[operator]
                else:
                    selected = laid_over(objective.task.select(output, given).float())
                    losses[head], counts[head] = self._loss(objective, selected, targets[head])
        labelled = {head: loss for head, loss in losses.items() if counts[head]}
        if self.learned_weights and labelled:
            return self.learned_weights(labelled)
        weights = self.recipe.task_weights or dict.fromkeys(losses, 1.0)
        return torch.stack([weights[head] * loss for head, loss in losses.items()]).sum()

    def _inspected(self, images: Tensor) -> Any:
        """Run the first step, and see whether it ends in a sigmoid or softmax. Many models add it only in eval mode."""
        (head, objective), inspection = next(iter(self.objectives.items())), Inspection()
        inspection.saw_input(images)
        with inspection.watching(self.model), Intercepted(inspection.run):
            output = self.model(images)
            inspection.saw_output(objective.task.select(output, images), False)
        if inspection.gives_probs != self._activates_in_eval:
            self.objectives[head] = _reading(
                objective.task, "probs" if inspection.gives_probs else "logits"
            ).objective()
        self._activates_in_eval = None
        return output

    def _mean(self, total: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        total, count = self.processes.summed(torch.stack([total, count.to(total)]))
        return total / count.detach().clamp(min=1), count

    def _loss(self, objective: Objective, selected: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        task, is_map = objective.task, selected.ndim > 3
        selected = resized(selected, targets.shape[2 - selected.ndim :]) if is_map else selected
        decoded = task.decode(Maps(selected[None] if self.recipe.overlap else selected[None, :1].detach()))
        targets = task.targets(targets, (len(selected), decoded.channels, *selected.shape[2:]))
        each = objective.loss(selected, targets, self.class_weights, len(self.objectives) > 1)
        loss, count = self._mean(each.sum(), known(targets).sum())
        if self.recipe.overlap:
            loss = loss + self.recipe.overlap * objective.overlap_loss(
                decoded.values[0], targets, self.processes.summed
            )
        return loss, count


def _ends_in_activation(predictor: Predictor, image: Tensor) -> bool:
    undeclared = _reading(predictor.task, None)
    if predictor.task == predictor.asked_task != undeclared:  # the option ``outputs`` hides what the model does
        predictor = predictor.plain().variant(task=undeclared)
        predictor(image)
    return _reads_probs(predictor.task)


def _reading(task: Any, outputs: str | None) -> Task:
    return replace(task, outputs=outputs)


def _reads_probs(task: Task) -> bool:
    return getattr(task, "outputs", None) == "probs"
