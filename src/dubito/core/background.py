"""Overlapping a loop with the work before and after it."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch

_DEPTH = 4
_STARTING = threading.Lock()

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def workers(count: int, cores_each: int) -> Iterator[ThreadPoolExecutor]:
    """Threads in which torch uses only ``cores_each``: its own threads spin, and stall when others have the cores."""
    started = threading.Barrier(count)

    def take_share() -> None:
        torch.get_num_threads()  # torch sets a thread up on first use, which would undo the next line
        torch.set_num_threads(max(1, cores_each))
        started.wait()

    with ThreadPoolExecutor(count) as pool:
        # Setting a thread's number also sets that of all new threads. A spare thread reads that, and puts it back.
        with _STARTING, ThreadPoolExecutor(1) as spare:
            default = spare.submit(torch.get_num_threads).result()
            wait([pool.submit(take_share) for _ in range(count)])
            spare.submit(torch.set_num_threads, default)
        yield pool


def overlapped(
    work: Callable[[Item], Result], items: Iterable[Item], at_once: int
) -> Iterator[tuple[Item, Callable[[], Result]]]:
    """Each item in order, with a function that gives the result of its work or raises its error."""
    if at_once == 1:
        yield from ((item, partial(work, item)) for item in items)
        return
    waiting: deque[tuple[Item, Callable[[], Result]]] = deque()
    with workers(at_once, torch.get_num_threads() // at_once) as pool:
        try:
            for item in items:
                waiting.append((item, pool.submit(work, item).result))
                if len(waiting) > at_once:
                    yield waiting.popleft()
        except Exception:
            yield from waiting  # a damaged file keeps the frames before the damage
            raise
        yield from waiting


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
