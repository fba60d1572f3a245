"""What commands print. Results go to standard output; progress and errors to standard error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def complain(message: str) -> None:
    print("Error:", " ".join(message.split("\n")), file=sys.stderr)


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[..., None]]:
    """Yields a function to tell how much is done, of what total, and under what title. Only a terminal shows it."""
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    from dubito.core.processes import is_first_process

    console = Console(stderr=True, soft_wrap=True)
    columns = (*Progress.get_default_columns(), TimeElapsedColumn())
    with Progress(
        *columns,
        console=console,
        transient=True,
        disable=not (console.is_terminal and is_first_process()),
        redirect_stdout=sys.stdout.isatty(),
    ) as progress:
        task = progress.add_task(title, total=None)
        yield lambda done, total, step=title: progress.update(task, completed=done, total=total, description=step)
