"""What an adapter offers. Each is a module with these functions."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import nn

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


class Adapter(Protocol):
    def hints(self, model: nn.Module) -> Hints: ...

    def configs(self, model: nn.Module) -> Iterable[dict[str, Any]]:
        """Guesses at the JSON that would rebuild ``model``. Each is checked before it is saved."""

    def build(self, config: dict[str, Any]) -> nn.Module: ...

    def create(self, name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints]:
        """The model called ``name``. Only libraries that have a prefix on the command line offer this."""

    def create_like(self, folder: Path) -> nn.Module:
        """The untrained model of a folder from ``save_pretrained``. Only libraries that write one offer this."""
