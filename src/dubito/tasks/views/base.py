from dataclasses import dataclass

from dubito.core.protocols import Task


@dataclass(frozen=True)
class View:
    task: Task
