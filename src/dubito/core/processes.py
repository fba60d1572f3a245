"""One process among those that ``torchrun`` or ``accelerate launch`` started, or the only one."""

import os
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as distributed
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.files import locked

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

    @contextmanager
    def locking(self, folder: Path, name: Path | None = None) -> Iterator[None]:
        """``locked``, for all the processes as one run. The first holds the lock, so it must be the last to write."""
        with ExitStack() as stack:
            self.from_first(lambda: stack.enter_context(locked(folder, name)))
            yield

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


def own_device(asked: str | torch.device | None, placed: torch.device | None = None) -> str | torch.device | None:
    """Under a launcher, ``cuda`` is this process's own GPU, which becomes the current one. Too few are shared in turn.

    With nothing ``asked``, so is a model that is ``placed`` on GPU 0, where ``model.cuda()`` leaves every process's.
    """
    wanted = str(asked or placed)
    if not ("LOCAL_RANK" in os.environ and wanted.startswith("cuda") and (count := torch.cuda.device_count())):
        return asked
    if wanted == "cuda" or (asked is None and wanted == "cuda:0"):
        wanted = f"cuda:{int(os.environ['LOCAL_RANK']) % count}"
    if wanted in (f"cuda:{index}" for index in range(count)):  # any other is refused where the model is moved
        torch.cuda.set_device(torch.device(wanted))
    return wanted


@contextmanager
def joined_processes(device: torch.device | str = "cpu") -> Iterator[Processes]:
    """``device`` is where they sum tensors. A group that the caller has made already is used, and left open."""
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
        if is_ours and torch.device(device).type == "cuda":
            _check_own_gpus(processes, str(device))
        yield processes
    finally:
        distributed.destroy_process_group(None if is_ours else processes.messages)
        processes.messages = None


def _check_own_gpus(processes: Processes, device: str) -> None:
    """NCCL cannot sum between two processes on one GPU."""
    places = processes.gathered((platform.node(), os.environ.get("CUDA_VISIBLE_DEVICES"), device))

    def check() -> None:
        if len(set(places)) < len(places):
            raise DubitoError(
                f"{len(places)} processes would train on {len(set(places))} GPU(s); start one for each GPU "
                '(--nproc-per-node gpu), and give no GPU\'s number: --device cuda, or device="cuda".'
            )

    processes.from_first(check)
