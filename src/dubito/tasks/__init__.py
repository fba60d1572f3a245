"""What one output means: one kind of output a file."""

from dubito.core.protocols import Task
from dubito.tasks.classes import Classification, Segmentation
from dubito.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    Classification.name: Classification,
    Segmentation.name: Segmentation,
    Regression.name: Regression,
}
