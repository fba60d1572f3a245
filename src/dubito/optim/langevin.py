"""Optimizers that sample the posterior when their loss is the mean NLL of a batch."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DivergedError, DubitoError

State = dict[str, Tensor]


class SGLD(torch.optim.Optimizer):
    """Stochastic gradient Langevin dynamics (Welling and Teh, 2011).

    A step that would give NaN or infinity raises ``DivergedError`` and changes nothing.

    Args:
        lr: The learning rate on the mean loss, as for SGD. The step on the log posterior is ``lr / observations``.
        observations: The size of the training set.
        prior_std: The std of a Gaussian prior around zero. Give infinity if your loss includes the prior.
        temperature: 1 samples the posterior, and 0 only descends.
        seed: Seeds the noise. torch's global generator is not used.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        observations: float,
        *,
        prior_std: float = 1.0,
        temperature: float = 1.0,
        seed: int = 0,
        **own: float,
    ) -> None:
        if not (lr > 0 and observations > 0 and prior_std > 0 and temperature >= 0):
            raise DubitoError(
                f"lr is {lr}, observations {observations}, prior_std {prior_std} and temperature {temperature}; "
                "the first three must be above 0, and the last at least 0."
            )
        settings = {"observations": observations, "prior_std": prior_std, "temperature": temperature, "seed": seed}
        super().__init__(params, {"lr": lr, "steps": 0, **settings, **own})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        planned = [each for number, group in enumerate(self.param_groups) for each in self._planned(group, number)]
        if planned and not torch.stack([moved.isfinite().all().cpu() for _, moved, _ in planned]).all():
            group = self.param_groups[0]
            raise DivergedError(
                f"{type(self).__name__} diverged in step {group['steps'] + 1}: a gradient or weight became NaN or "
                f"infinite at lr {group['lr']:.3g}; lower it, and check the data. The weights are as they were."
            )
        for parameter, moved, state in planned:
            parameter.copy_(moved)
            self.state[parameter] = state
        for group in self.param_groups:
            group["steps"] += 1
        return loss

    def _planned(self, group: dict[str, Any], number: int) -> Iterable[tuple[Tensor, Tensor, State]]:
        # Seeding by the step lets a run go on from a state dict as if it had never stopped.
        seed = hash((group["seed"], number, group["steps"]))
        sources: dict[torch.device, torch.Generator] = {}
        noise_std = math.sqrt(2 * group["lr"] * group["temperature"] / group["observations"])
        for parameter in group["params"]:
            if parameter.grad is not None:
                gradient = parameter.grad.add(parameter, alpha=group["prior_std"] ** -2 / group["observations"])
                if (device := parameter.device) not in sources:  # one group may span several
                    sources[device] = torch.Generator(device).manual_seed(seed + len(sources))
                noise = torch.empty_like(parameter).normal_(0, noise_std, generator=sources[device])
                move, state = self._move(gradient, noise, self.state[parameter], group)
                yield parameter, parameter + move, state

    def _move(self, gradient: Tensor, noise: Tensor, state: State, group: dict[str, Any]) -> tuple[Tensor, State]:
        return noise.sub_(gradient, alpha=group["lr"]), {}


class PSGLD(SGLD):
    """SGLD with RMSProp's preconditioner (Li et al., 2016), without the term for its derivative."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        observations: float,
        *,
        decay: float = 0.99,
        damping: float = 1e-5,
        **options: Any,
    ) -> None:
        super().__init__(params, lr, observations, decay=decay, damping=damping, **options)

    def _move(self, gradient: Tensor, noise: Tensor, state: State, group: dict[str, Any]) -> tuple[Tensor, State]:
        # Start with a plain mean, since a moving average that began at zero would make the first steps huge.
        share = max(1 - group["decay"], 1 / (group["steps"] + 1))
        squares = state["squares"].lerp(gradient.square(), share) if state else gradient.square()
        gain = squares.sqrt().add_(group["damping"]).reciprocal_()
        return noise.mul_(gain.sqrt()).addcmul_(gradient, gain, value=-group["lr"]), {"squares": squares}


class SGHMC(SGLD):
    """SGLD with momentum (Chen et al., 2014). ``friction`` is one minus SGD's momentum."""

    def __init__(self, params: Iterable[Any], lr: float, observations: float, *, friction: float = 0.1, **options: Any):
        if not 0 < friction <= 1:
            raise DubitoError(f"friction is {friction}; give a share above 0 and at most 1.")
        super().__init__(params, lr, observations, friction=friction, **options)

    def _move(self, gradient: Tensor, noise: Tensor, state: State, group: dict[str, Any]) -> tuple[Tensor, State]:
        velocity = noise.mul_(math.sqrt(group["friction"])).sub_(gradient, alpha=group["lr"])
        if state:
            velocity.add_(state["velocity"], alpha=1 - group["friction"])
        return velocity, {"velocity": velocity}
