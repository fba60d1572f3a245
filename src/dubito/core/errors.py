"""The exceptions that users are meant to read."""


class DubitoError(ValueError):
    """Bad input. The message is one line: what was found, what was expected and what to try."""


class ModelError(DubitoError, RuntimeError):
    """The user's model raised an exception, which is kept as ``__cause__``."""


class DivergedError(DubitoError):
    """Training or sampling blew up. What it was working on is as it was before the step that failed."""


def first_line(error: BaseException) -> str:
    """Another library's error, cut down to fit inside one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".:") if lines else type(error).__name__
