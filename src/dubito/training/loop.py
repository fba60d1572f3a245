"""The optimisation loop, and the state from which it goes on exactly."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.errors import DivergedError, DubitoError
from dubito.core.memory import naming_lack_of_memory
from dubito.core.modules import matching
from dubito.core.seeds import seeded
from dubito.core.torch_internals import cpu_has_bfloat16
from dubito.training.loss import TrainingLoss
from dubito.training.recipe import Recipe
from dubito.training.samples import Samples

_ENCODER_SHARE, _TASK_WEIGHT_FACTOR = 0.25, 10
_SMALLER = "lower --batch-size, --crop or --size (batch_size=, crop=, size=), and add --overwrite (overwrite=True)"


@dataclass(frozen=True)
class Step:
    """Where training stands.

    Attributes:
        loss: The mean so far in this epoch.
        waited: The share of the time so far that was spent waiting for data.
        val: At the end of an epoch, the plain model's metrics on the held-out data.
    """

    epoch: int
    loss: float
    ends_epoch: bool
    done: int
    total: int
    waited: float
    val: dict[str, float] | None = None


class Loop:
    """It trains the model of ``loss`` in place."""

    def __init__(self, loss: TrainingLoss, samples: Samples) -> None:
        self.loss, self.model, self.samples, self.recipe = loss, loss.model, samples, samples.recipe
        self.device = next(loss.model.parameters()).device
        loss.to(self.device)
        self.frozen = list(matching(loss.model, self.recipe.frozen).values())
        self.per_epoch = samples.steps_an_epoch(loss.processes.count)
        self.total = self.recipe.steps or self.recipe.epochs * self.per_epoch
        self.done, self.summed_loss = 0, 0.0
        self.optimizer = _optimizer(loss, self.frozen, self.recipe)
        self.rates = [group["lr"] for group in self.optimizer.param_groups]
        # In 16 bits a probability soon rounds to 1, and a mistake then has no gradient.
        is_mixed = not (loss.reads_probs and self.recipe.precision == "auto")
        self.low_type = mixed_type(self.recipe.precision, self.device) if is_mixed else None
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.low_type == torch.float16)

    def steps(self) -> Iterator[Step]:
        """Yields after each step. After an error, the weights are those of the step before."""
        processes, fixed = self.loss.processes, [p for m in self.frozen for p in m.parameters() if p.requires_grad]
        try:
            for parameter in fixed:
                parameter.requires_grad_(False)
            module: nn.Module = self.loss
            if processes.count > 1:
                module = nn.parallel.DistributedDataParallel(module, find_unused_parameters=True)
            start, waited = (asked := time.perf_counter()), 0.0
            for images, targets in self.samples.batches(range(self.done, self.total), processes.rank, processes.count):
                waited += time.perf_counter() - asked
                epoch, within = divmod(self.done, self.per_epoch)
                with naming_lack_of_memory(images.shape, _SMALLER):
                    loss = self._step(module, images, targets)
                self.done, self.summed_loss = self.done + 1, loss + (self.summed_loss if within else 0.0)
                ends_epoch = within + 1 == self.per_epoch or self.done == self.total
                share = waited / (time.perf_counter() - start)
                yield Step(epoch + 1, self.summed_loss / (within + 1), ends_epoch, self.done, self.total, share)
                asked = time.perf_counter()
        finally:
            for parameter in fixed:
                parameter.requires_grad_()
            self.loss.eval().zero_grad()

    def _step(self, module: nn.Module, images: Tensor, targets: dict[str, Tensor]) -> float:
        module.train()
        for each in self.frozen:
            each.eval()
        for group, rate in zip(self.optimizer.param_groups, self.rates, strict=True):
            group["lr"] = rate * self.recipe.rate_at(self.done, self.total)
        with (
            seeded(self.recipe.seed, self.done, self.loss.processes.rank),
            torch.enable_grad(),
        ):
            with torch.autocast(self.device.type, self.low_type, enabled=self.low_type is not None):
                loss = module(images.to(self.device), {head: each.to(self.device) for head, each in targets.items()})
            if not loss.isfinite():
                raise DivergedError(
                    f"The loss became {loss.item()} in step {self.done + 1}; try a lower learning rate, and check the "
                    "data. What was saved before is kept."
                )
            self.optimizer.zero_grad()
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return loss.item()

    def state(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """As JSON values and tensors. The noise and the batches follow from the step."""
        moments = self.optimizer.state_dict()["state"]
        tensors = {
            f"optimizer.{index}.{name}": value for index, each in moments.items() for name, value in each.items()
        }
        tensors |= {f"objective.{name}": value for name, value in self.loss.state_dict().items()}
        return {"done": self.done, "summed_loss": self.summed_loss, "scaler": self.scaler.state_dict()}, tensors

    def restore(self, values: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        self.done, self.summed_loss = values["done"], values["summed_loss"]
        if values["scaler"]:
            self.scaler.load_state_dict(values["scaler"])
        self.loss.load_state_dict(under("objective.", tensors))
        parameters = [each for group in self.optimizer.param_groups for each in group["params"]]
        moments = {index: under(f"optimizer.{index}.", tensors) for index in range(len(parameters))}
        for parameter, each in zip(parameters, moments.values(), strict=True):
            # The fused step reads memory in order, so a moment must lie as its parameter does.
            each |= {name: torch.empty_like(parameter).copy_(value) for name, value in each.items() if value.ndim}
        state = {index: each for index, each in moments.items() if each}
        self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state})


def under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}


def mixed_type(precision: str, device: torch.device) -> torch.dtype | None:
    """What autocast computes in, if anything. Emulated bfloat16 would be slower than float32."""
    if precision != "auto":
        return torch.bfloat16 if precision == "bfloat16" else None
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if device.type == "cpu" and cpu_has_bfloat16() else None


def _optimizer(loss: TrainingLoss, frozen: list[nn.Module], recipe: Recipe) -> torch.optim.Optimizer:
    fixed = {parameter for module in frozen for parameter in module.parameters()}
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in loss.named_parameters():
        if parameter.requires_grad and parameter not in fixed:
            is_slow = name.startswith("model.encoder.") and recipe.optimizer == "adamw"
            factor = _ENCODER_SHARE if is_slow else 1 if name.startswith("model.") else _TASK_WEIGHT_FACTOR
            decay = recipe.weight_decay if parameter.ndim > 1 else 0.0
            groups.setdefault((recipe.learning_rate * factor, decay), []).append(parameter)
    if not groups:
        raise DubitoError("Every weight is frozen or needs no gradient; freeze less, or call model.requires_grad_().")
    listed = [{"params": members, "lr": rate, "weight_decay": decay} for (rate, decay), members in groups.items()]
    return torch.optim.SGD(listed, momentum=0.9) if recipe.optimizer == "sgd" else torch.optim.AdamW(listed, fused=True)
