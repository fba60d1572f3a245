"""What adapters share. Each adapter is a module with these functions, of which the last two are optional.

- ``hints(model)``
- ``configs(model)``: guesses at the JSON that would rebuild the model. Each is checked before it is saved.
- ``build(config)``: the untrained model of such JSON.
- ``create(name, pretrained, num_classes)``: a model and its hints, for a library with a prefix on the command line.
- ``create_like(folder)``: the untrained model of a folder from ``save_pretrained``.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dubito.data.preprocess import Preprocess

# Where a library sets only an image's shorter side, the longer is limited to this many times that.
WIDEST = 4


@dataclass(frozen=True)
class Hints:
    """What a model's own config says. Options that the user gives come first.

    Attributes:
        options: Any others of the task.
        sites: Where dropout suits this model: its ``where`` for each task's name, or its ``within``.
    """

    task: str | None = None
    preprocess: Preprocess | None = None
    class_names: Sequence[str] | None = None
    outputs: str | None = None
    ignore_index: int | None = None
    method: str = "dropout"
    options: Mapping[str, Any] = field(default_factory=dict)
    sites: Mapping[str, Any] = field(default_factory=dict)
    label_numbering: str | None = None


def short_names(labels: Mapping[int, str], count: int) -> list[str]:
    """The name of each of ``count`` classes: the first of a label's synonyms, unless another label starts with it."""
    firsts = {index: label.partition(",")[0] for index, label in labels.items()}
    uses = Counter(firsts.values())
    names = {index: first if uses[first] == 1 else labels[index] for index, first in firsts.items()}
    return [names.get(index, "N/A") for index in range(count)]
