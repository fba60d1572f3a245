"""What can be trained: every task, and two kinds of model that are no task of their own."""

from typing import Any, ClassVar

from dubito.core.errors import DubitoError
from dubito.data.joined import MULTITASK
from dubito.tasks import TASKS, Regression, Segmentation
from dubito.tasks.objectives.base import Objective, Options
from dubito.training.targets import SOURCES


class VAEObjective(Objective):
    """The model reconstructs its input, which is judged as a regression."""

    target = head = "images"
    name, label_kind = "vae", None
    recipe: ClassVar = {"batch_size": 64, "learning_rate": 2e-3, "weight_decay": 0.0, "augment": False}
    architectures = ("conv_vae", "dense_vae")
    uses_models_loss = True


class MultiTaskObjective(Objective):
    """The model returns a dict of maps, and each is trained with the objective of its own task."""

    target = "labels"
    name = label_kind = MULTITASK
    recipe: ClassVar = {"zoom": (0.9, 1.3)}
    architectures = ("multitask_fpn",)

    def heads(self, model: Any, options: Options) -> dict[str, Options]:
        if "heads" not in getattr(model, "config", {}):
            raise DubitoError("A multi-task model lists the keys of its output in config['heads']; see MultiTaskFPN.")
        of_values = {name: value for name, value in options.items() if name not in ("class_names", "palette")}
        of_values |= {"task": Regression.name, "noise": "laplace"}
        return {
            head: ({"task": Segmentation.name, **options} if head == "logits" else of_values) | {"output_key": head}
            for head in model.config["heads"]
        }

    def model_for(
        self, split: Any, classes: int, size: tuple[int, int], aleatoric: bool | None
    ) -> tuple[Options, Options]:
        if aleatoric:
            raise DubitoError("A model for multitask has no head for its noise; leave --aleatoric out.")
        heads = [head for head, source in SOURCES.items() if source in split.parts]
        return {"num_classes": classes, "heads": heads}, {}


_OTHERS = {each.name: each for each in (VAEObjective(Regression()), MultiTaskObjective(Segmentation()))}


def objective_named(task: str) -> Objective:
    if task not in (names := [*TASKS, *_OTHERS]):
        raise DubitoError(f"There is no task {task!r} to train for; use one of {', '.join(names)}.")
    return _OTHERS.get(task) or TASKS[task]().objective()
