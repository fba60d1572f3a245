"""One process among those that ``torchrun`` or ``accelerate launch`` started, or the only one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as distributed
from torch import Tensor


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def summed(self, values: Tensor) -> Tensor:
        """Over all processes. The gradient is scaled so that its mean over them is that of the sum."""
        if self.count == 1:
            return values
        total = values.detach().clone()
        distributed.all_reduce(total)
        return total + self.count * (values - values.detach())


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def own_device(asked: str | torch.device | None) -> str | torch.device | None:
    return f"cuda:{os.environ['LOCAL_RANK']}" if asked == "cuda" and "LOCAL_RANK" in os.environ else asked


@contextmanager
def joined_processes(device: torch.device) -> Iterator[Processes]:
    """A group that the caller has made already is used, and left open."""
    is_ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    try:
        in_group = distributed.is_available() and distributed.is_initialized()
        yield Processes(distributed.get_rank(), distributed.get_world_size()) if in_group else Processes()
    finally:
        if is_ours:
            distributed.destroy_process_group()
