"""One process among those that ``torchrun`` or ``accelerate launch`` started, or the only one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from dubito.core.errors import DubitoError

Value = TypeVar("Value")

_PATIENCE = timedelta(days=7)  # one process may finish its share long before another


@dataclass
class Processes:
    """``messages`` is the group through which they pass Python values."""

    rank: int = 0
    count: int = 1
    messages: Any = None

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def takes(self, number: int) -> bool:
        """Whether the piece of work with that number is this process's, when they are dealt out in turn."""
        return number % self.count == self.rank

    def block_of(self, pieces: Sequence[Value]) -> Sequence[Value]:
        """This process's unbroken share."""
        return pieces[len(pieces) * self.rank // self.count : len(pieces) * (self.rank + 1) // self.count]

    def gathered(self, value: Value) -> list[Value]:
        """Every process's value, once all have come this far."""
        values = [value] * self.count
        if self.count > 1:
            distributed.all_gather_object(values, value, self.messages)
        return values

    def from_first(self, work: Callable[[], Value]) -> Value:
        """The result of ``work``, which only the first process does. If that is refused, the others leave quietly."""
        outcome: list[Any] = []
        try:
            outcome = [work()] if self.is_first else []
        finally:
            outcome = self.gathered(outcome)[0]
        if not outcome:
            raise SystemExit(0)
        return outcome[0]

    def check_shared(self, folder: Path) -> None:
        """Processes hand their results over as files."""
        if self.count > 1:
            mark = folder / self.from_first(lambda: f".dubito-{os.urandom(8).hex()}")
            self.from_first(mark.touch)
            seen = self.gathered(mark.exists())
            self.from_first(mark.unlink)
            if not all(seen):
                raise DubitoError(f"Not every machine sees {folder}; write to a file system that they share.")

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
def joined_processes(device: torch.device | str = "cpu") -> Iterator[Processes]:
    """A group that the caller has made already is used, and left open."""
    is_ours = int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized()
    if is_ours:
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
    if not (distributed.is_available() and distributed.is_initialized()):
        yield Processes()
        return
    # Parts of torch keep the default group alive, and gloo aborts a process that exits just after using such a one.
    processes = Processes(distributed.get_rank(), distributed.get_world_size())
    processes.messages = distributed.new_group(backend="gloo", timeout=_PATIENCE)
    try:
        yield processes
    finally:
        distributed.destroy_process_group(None if is_ours else processes.messages)
        processes.messages = None
