"""What one output means: one kind of output a file."""

from dubito.core.protocols import Task
from dubito.tasks.classes import Classification, Segmentation
from dubito.tasks.objects import Detection, Instances
from dubito.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    each.name: each for each in (Classification, Segmentation, Regression, Detection, Instances)
}
