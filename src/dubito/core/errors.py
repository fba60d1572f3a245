"""The exceptions that users are meant to read."""

from collections.abc import Iterator
from contextlib import contextmanager


class DubitoError(ValueError):
    """Bad input. The message is one line: what was found, what was expected and what to try."""


class ModelError(DubitoError, RuntimeError):
    """The user's model raised an exception, which is kept as ``__cause__``."""


class DivergedError(DubitoError):
    """Training or sampling blew up. What it was working on is as it was before the step that failed."""


@contextmanager
def needs(package: str, purpose: str) -> Iterator[None]:
    """Around the import of a package that only some users install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise DubitoError(f"{purpose} needs a package that is missing; run: pip install {package}") from error


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA's error has a class of its own; the other allocators' are told by their words."""
    words = ("out of memory", "can't allocate memory", "not enough memory", "invalid buffer size", "alloc_failed")
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError)
        and (type(error).__name__ == "OutOfMemoryError" or any(each in str(error).lower() for each in words))
    )


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__
