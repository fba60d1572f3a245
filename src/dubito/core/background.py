"""Overlapping a loop with the work before and after it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

Item = TypeVar("Item")

_DEPTH = 4


@contextmanager
def read_ahead(items: Iterable[Item]) -> Iterator[Iterator[Item]]:
    """``items``, which are never None, made a few ahead in another thread. An exception comes in its turn."""
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        waiting = deque(thread.submit(next, source, None) for _ in range(_DEPTH))

        def take() -> Iterator[Item]:
            while (item := waiting.popleft().result()) is not None:
                waiting.append(thread.submit(next, source, None))
                yield item

        yield take()


@contextmanager
def done_behind() -> Iterator[Callable[..., None]]:
    """Yields a function that queues calls for another thread. All are finished, in order, when the block ends."""
    waiting: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1) as thread:

        def queue(work: Callable[..., None], *arguments: Any) -> None:
            waiting.append(thread.submit(work, *arguments))
            if len(waiting) > _DEPTH:
                waiting.popleft().result()

        yield queue
        for each in waiting:
            each.result()
