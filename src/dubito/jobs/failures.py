"""One bad file must not end a long run, and a wrong setting must not fail once for every file."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from dubito.core.errors import DubitoError
from dubito.data.files import natural_key

HOPELESS_START = 3


class Failures:
    def __init__(self, on_failure: Callable[[str], None] = lambda message: None) -> None:
        self.by_source: dict[str, str] = {}
        self._on_failure = on_failure
        self._model_errors: list[str] = []
        self._model_works = False

    @property
    def messages(self) -> list[str]:
        return [self.by_source[source] for source in sorted(self.by_source, key=natural_key)]

    def join(self, of_all_processes: Iterable[Mapping[str, str]]) -> None:
        self.by_source = {source: message for each in of_all_processes for source, message in each.items()}

    @contextmanager
    def caught(self, source: str) -> Iterator[None]:
        """Name the failure of one input, and go on."""
        try:
            yield
        except DubitoError as error:
            self.by_source[source] = str(error) if Path(source).name in str(error) else f"{source}: {error}"
            if str(error) not in self._model_errors[:-1] or self._model_works:
                self._on_failure(self.by_source[source])
            if not self._model_works and len(self._model_errors) >= HOPELESS_START:
                raise DubitoError(f"Stopped: the model failed on the first {HOPELESS_START} inputs.") from error

    @contextmanager
    def in_model(self) -> Iterator[None]:
        try:
            yield
        except DubitoError as error:
            self._model_errors += [] if self._model_works else [str(error)]
            raise
        self._model_works = True
