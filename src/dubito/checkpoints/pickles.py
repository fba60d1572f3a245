"""Reading the tensors out of a file from ``torch.save``, whatever else it holds, without running code from it."""

import pickle
import warnings
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Self

import torch

from dubito.core.torch_internals import unpickling_function

_TENSOR_MAKERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3", "_rebuild_qtensor")
# These make a parameter, or a tensor on another device, of their first argument.
_TENSOR_WRAPPERS = ("_rebuild_parameter", "_rebuild_parameter_with_state", "_rebuild_device_tensor_from_cpu_tensor")


def read_pickle(path: Path) -> object:
    """What ``path`` holds, with a ``Placeholder`` for each object that is neither a tensor nor a plain value."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        try:
            return torch.load(path, "cpu", weights_only=True)
        # TorchScript and tar archives, which torch opens by other means than an unpickler, raise another error.
        except pickle.UnpicklingError:
            # torch's own list of allowed classes is shared by the whole process, and would let their code run.
            module = SimpleNamespace(__name__=__name__, Unpickler=_Unpickler, load=_load)
            return torch.load(path, "cpu", pickle_module=module, weights_only=False)


class Placeholder(dict):
    """Stands for any class or function, and does nothing but keep the items and attributes that it is given."""

    attributes: object = None
    __hash__ = object.__hash__  # type: ignore[assignment]

    def __new__(cls, *_: object, **__: object) -> Self:
        return super().__new__(cls)

    def __init__(self, *_: object, **__: object) -> None: ...

    def __call__(self, *_: object, **__: object) -> Self:
        return type(self)()

    def __setstate__(self, state: object) -> None:
        self.attributes = state

    def extend(self, _: object) -> None: ...

    append = add = extend


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """Nothing is imported. Each class and function is made anew, since a pickle can set their attributes."""
        if module == "torch" and isinstance(vars(torch).get(name), (torch.dtype, torch.qscheme)):
            return vars(torch)[name]
        if (module, name) == ("torch.storage", "UntypedStorage"):
            return SimpleNamespace(dtype=torch.uint8)
        if function := _harmless(module, name):
            return lambda *arguments: function(*arguments)
        return type("Placeholder", (Placeholder,), {})


def _harmless(module: str, name: str) -> Callable[..., object] | None:
    if module == "torch._utils" and name in _TENSOR_MAKERS:
        return unpickling_function(name)
    if module == "torch._utils" and name in _TENSOR_WRAPPERS:
        return lambda tensor, *_: tensor
    if (module, name) == ("torch._tensor", "_rebuild_from_type_v2"):  # a subclass becomes a plain tensor
        return lambda make, kind, arguments, state: make(*arguments)
    if (module, name) == ("collections", "OrderedDict"):  # Python 2 gave it its items as an argument
        return _ordered
    return tuple if (module, name) == ("torch", "Size") else None


def _ordered(items: Any = ()) -> Placeholder:
    (made := Placeholder()).update(items)
    return made


def _load(file: Any, **options: Any) -> object:
    return _Unpickler(file, **options).load()
