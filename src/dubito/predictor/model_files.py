"""Building a model with a function in one of the user's files."""

import builtins
import runpy
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from dubito.core.errors import DubitoError

_IMPORTED: dict[str, Path] = {}  # the folder of each module that a model's file imported from beside itself


def model_from(file: Path, function: str) -> nn.Module:
    if not file.is_file():
        raise DubitoError(f"There is no file {file}; check the path before the colon.")
    neighbours = _Neighbours(file.resolve().parent)
    with neighbours.importable():
        namespace = runpy.run_path(str(file), {"__builtins__": neighbours.builtins}, f"dubito_user_{file.stem}")
        if not callable(namespace.get(function)):
            raise DubitoError(f"{file} defines no function {function!r}; name one that returns the model.")
        model = namespace[function]()
    if not isinstance(model, nn.Module):
        raise DubitoError(f"{file}:{function} returned a {type(model).__name__}; it must return a torch.nn.Module.")
    return model


class _Neighbours(MetaPathFinder):
    """Lets a model's files import each other, as they could in a script, while the rest of the process cannot.

    Those files get an ``__import__`` of their own, so an import as late as in ``forward`` works too.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.builtins = vars(builtins) | {"__import__": self._import}

    @contextmanager
    def importable(self) -> Iterator[None]:
        # Two models' folders may each have a layers.py, and Python would give both the first.
        for name, folder in list(_IMPORTED.items()):
            if folder != self._folder and PathFinder.find_spec(name.partition(".")[0], [str(self._folder)]):
                del _IMPORTED[name]
                sys.modules.pop(name, None)
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if path and _IMPORTED.get(name.partition(".")[0]) != self._folder:
            return None
        spec = PathFinder.find_spec(name, path or [str(self._folder), *sys.path])
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        if spec is None or not (path or any(Path(place).parent == self._folder for place in places)):
            return None
        _IMPORTED[name] = self._folder
        if isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(spec.loader, self.builtins)
        return spec

    def _import(self, *args: Any, **kwargs: Any) -> ModuleType:
        try:
            return builtins.__import__(*args, **kwargs)
        except ModuleNotFoundError:
            with self.importable():
                return builtins.__import__(*args, **kwargs)


class _Loader(SourceFileLoader):
    def __init__(self, usual: SourceFileLoader, own_builtins: dict[str, Any]) -> None:
        super().__init__(usual.name, usual.path)
        self._builtins = own_builtins

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)
