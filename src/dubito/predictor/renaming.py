"""Following tensors and modules whose names have changed, as they do between releases of transformers."""

from collections import defaultdict
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from dubito.checkpoints.weights import State
from dubito.core.names import plain_name, under

# The fields of what is learned that hold the names of modules and of tensors, and the options that hold patterns.
_MODULE_FIELDS, _TENSOR_FIELD, _SITE_OPTIONS = ("module", "layer", "layers"), "names", ("where", "within")
_SITE_WORDS = ("auto", "own", "head", "all")
_FIRST_NUMBER = 1000  # above the values that a tensor starts with, where the state has none for it


class LostName(LookupError):
    """Nothing in the model is known to be what had this name."""


class Renaming:
    """From the names in a saved folder to those in ``model``, which has been filled from its ``state``.

    A tensor is followed by filling it with its number and converting it. A module is known by the tensors in it.
    """

    def __init__(self, model: nn.Module, state: State, prefix: str, convert: Callable[[State], State]) -> None:
        self.prefix, state = prefix, under(prefix, state)
        self.modules = {plain_name(name): name for name, _ in model.named_modules(remove_duplicate=False)}
        self.own = {plain_name(name): name for name in model.state_dict()}
        saved = {plain_name(name): each for name, each in state.items() if _is_weight(each)}
        self.tensors = defaultdict[str, set[str]](set)
        if saved.keys() <= self.own.keys():
            self.tensors.update({name: {name} for name in saved})
        else:
            names = dict(enumerate(saved, _FIRST_NUMBER))
            numbered = {name: torch.full(saved[name].shape, float(number)) for number, name in names.items()}
            for name, numbers in convert(numbered).items():
                for number in names.keys() & set(numbers.unique().tolist()) if name in self.own else ():
                    self.tensors[names[number]].add(name)
        self.saved, self.current = saved, model.state_dict()
        self.earlier_contents, self.contents = defaultdict[str, set[str]](set), defaultdict[str, set[str]](set)
        for name, now in self.tensors.items():
            for module in _parents(name):
                self.earlier_contents[module] |= now
            for each in now:
                for module in _parents(each):
                    self.contents[module].add(each)

    def learned(self, value: Any, field: str = "") -> Any:
        """The JSON of something that was learned, with the new names."""
        if isinstance(value, dict):
            return {name: self.learned(part, name) for name, part in value.items()}
        if isinstance(value, list):
            return [self.learned(part, field) for part in value]
        if isinstance(value, str) and field in _MODULE_FIELDS:
            return self._module(self._plain(value))
        return self._tensor(self._plain(value)) if isinstance(value, str) and field == _TENSOR_FIELD else value

    def options(self, method: str, options: dict[str, Any]) -> dict[str, Any]:
        """Those options of a method that hold names which have changed."""
        changed: dict[str, Any] = {}
        for option in _SITE_OPTIONS:
            if (value := options.get(option)) and value not in _SITE_WORDS:
                # Dropout goes before a block, and other methods take the layers in it.
                most_layers = 0 if option == "within" else 1 if method == "dropout" else len(self.tensors)
                patterns = [value] if isinstance(value, str) else value
                sites = [site for each in patterns for site in self._sites(self._plain(each), most_layers)]
                changed |= {option: sites} if sites != patterns else {}
        return changed

    def _plain(self, name: str) -> str:
        return plain_name(name.removeprefix(self.prefix))

    def _tensor(self, name: str) -> str:
        now = [self.own[each] for each in self.tensors.get(name, ())]
        if len(now) == 1 and self.current[now[0]].cpu().equal(self.saved[name].to(self.current[now[0]].dtype)):
            return now[0]
        raise LostName(name)

    def _module(self, name: str) -> str:
        parent, _, last = name.rpartition(".")
        if name not in self.earlier_contents:  # it has no tensors, so it is looked for in its parent
            now = name if name in self.modules else f"{plain_name(self._module(parent))}.{last}" if parent else name
            if now in self.modules:
                return self.modules[now]
            raise LostName(name)
        is_layer = any(each.rpartition(".")[0] == name for each in self.tensors)
        same = [
            module
            for module, tensors in self.contents.items()
            if tensors == self.earlier_contents[name]
            if is_layer == any(each.rpartition(".")[0] == module for each in tensors)
        ]
        for choices in ([each for each in same if each == name], [each for each in same if each.endswith(last)], same):
            if len(choices) == 1:
                return self.modules[choices[0]]
        raise LostName(name)

    def _sites(self, pattern: str, most_layers: int) -> list[str]:
        earlier = [name for name in self.earlier_contents if fnmatchcase(name, pattern)]
        matches_now = any(fnmatchcase(name, pattern) for name in self.modules)
        if matches_now and all(self.contents.get(name) == self.earlier_contents[name] for name in earlier):
            return [self.modules.get(pattern, pattern)]
        if earlier:
            return [site for name in earlier for site in self._block(name, most_layers)]
        parents, _, last = pattern.rpartition(".")
        if found := [self._module(f"{name}.{last}") for name in self.earlier_contents if fnmatchcase(name, parents)]:
            return found
        raise LostName(pattern)

    def _block(self, name: str, most_layers: int) -> list[str]:
        """The module, or where it has been dissolved, the layers that it held."""
        try:
            return [self._module(name)]
        except LostName:
            layers = sorted({each.rpartition(".")[0] for each in self.earlier_contents[name]})
            if len(layers) > most_layers:
                raise
            return [self.modules[layer] for layer in layers]


def _is_weight(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _parents(name: str) -> list[str]:
    parts = name.split(".")
    return [".".join(parts[:length]) for length in range(len(parts))]
