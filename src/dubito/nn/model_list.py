"""The models of an ensemble, as one module."""

from typing import Any

from torch import Tensor, nn

from dubito.core.modules import tensors_in
from dubito.core.torch_internals import TABLES, forward_hooks

_CONTENTS = (*TABLES, "training")


class ModelList(nn.ModuleList):
    """Calling it calls the ``chosen`` model, which outside a draw is the first."""

    chosen = 0

    def forward(self, images: Tensor) -> Any:
        return self[self.chosen](images)

    def differing_tensors(self) -> dict[str, list[Tensor]] | None:
        """Each member's value of every tensor in which they differ, or None if their code or shapes differ too."""
        if not all(_same_code(self[0], other) for other in list(self)[1:]):
            return None
        members = [tensors_in(member) for member in self]
        if len({tuple((name, t.shape, t.dtype, t.device) for name, t in each.items()) for each in members}) > 1:
            return None
        values = {name: [each[name] for each in members] for name in members[0] if "num_batches_tracked" not in name}
        return {f"0.{name}": each for name, each in values.items() if not _all_equal(*each)}


def _all_equal(first: Tensor, *others: Tensor) -> bool:
    return all(each.is_set_to(first) or each.equal(first) for each in others)


def _same_code(first: nn.Module, second: nn.Module) -> bool:
    """When in doubt the answer is no, which is safe: each model then runs its own code."""
    ours, theirs = (dict(model.named_modules(remove_duplicate=False)) for model in (first, second))
    return list(ours) == list(theirs) and all(_same_settings(module, theirs[name]) for name, module in ours.items())


def _same_settings(first: nn.Module, second: nn.Module) -> bool:
    if first is second:
        return True
    # dubito itself puts hooks on the first model. Those of another would be skipped if only the first one ran.
    if forward_hooks(second):
        return False
    ours, theirs = (
        {name: value for name, value in vars(module).items() if name not in _CONTENTS and "_hook" not in name}
        for module in (first, second)
    )
    try:
        return type(first) is type(second) and ours == theirs
    except (RuntimeError, ValueError):  # a tensor or array among them has no single truth value
        return False
