"""Overlapping a loop with the work before and after it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

import torch

_DEPTH = 4


@contextmanager
def workers(count: int, cores_each: int) -> Iterator[ThreadPoolExecutor]:
    """Threads in which torch uses only ``cores_each``: its own threads spin, and stall when others have the cores."""
    cores, started = torch.get_num_threads(), threading.Barrier(count)

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(max(1, cores_each))
        started.wait()

    with ThreadPoolExecutor(count) as pool:
        wait([pool.submit(take_share) for _ in range(count)])
        torch.set_num_threads(cores)  # running threads keep their own number; this is the default for new ones
        yield pool


@contextmanager
def done_behind() -> Iterator[Callable[..., None]]:
    """Yields a function that queues calls for another thread. All are finished, in order, when the block ends."""
    waiting: deque[Future[None]] = deque()
    with workers(1, 1) as thread:

        def queue(work: Callable[..., None], *arguments: Any) -> None:
            waiting.append(thread.submit(work, *arguments))
            if len(waiting) > _DEPTH:
                waiting.popleft().result()

        yield queue
        for each in waiting:
            each.result()
