"""What one output means: one kind of output a file."""

from dubito.core.protocols import Task
from dubito.tasks.classes import Classification, Segmentation
from dubito.tasks.multilabel import MultiLabelClassification, MultiLabelSegmentation
from dubito.tasks.objects import Detection, Instances
from dubito.tasks.regression import Regression

TASKS: dict[str, type[Task]] = {
    each.name: each
    for each in (
        Classification,
        Segmentation,
        Regression,
        Detection,
        Instances,
        MultiLabelClassification,
        MultiLabelSegmentation,
    )
}
_MULTILABEL = "multilabel_"


def task_name(name: str, multilabel: bool) -> str:
    """The name of a task's form with, or without, a sigmoid for each class."""
    return _MULTILABEL * multilabel + name.removeprefix(_MULTILABEL)
