"""Building a model with a function in one of the user's files."""

import runpy
import sys
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from torch import nn

from dubito.core.errors import DubitoError


class _Neighbours(MetaPathFinder):
    """The last resort of an import, so that a model can import the files beside its own as late as in ``forward``."""

    def __init__(self) -> None:
        self.folders: list[str] = []

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return None if path else PathFinder.find_spec(name, self.folders)


_NEIGHBOURS = _Neighbours()
_IMPORTED: dict[str, str] = {}  # the folder of each module that a model's file imported from beside itself


def model_from(file: Path, function: str) -> nn.Module:
    if not file.is_file():
        raise DubitoError(f"There is no file {file}; check the path before the colon.")
    folder = str(file.resolve().parent)
    _forget_namesakes(folder)
    _NEIGHBOURS.folders = [folder, *(each for each in _NEIGHBOURS.folders if each != folder)]
    if _NEIGHBOURS not in sys.meta_path:
        sys.meta_path.append(_NEIGHBOURS)
    before = set(sys.modules)
    sys.path.insert(0, folder)  # as when it is run as a script
    try:
        namespace = runpy.run_path(str(file), run_name=f"dubito_user_{file.stem}")
        if not callable(namespace.get(function)):
            raise DubitoError(f"{file} defines no function {function!r}; name one that returns the model.")
        model = namespace[function]()
    finally:
        if folder in sys.path:
            sys.path.remove(folder)
        _IMPORTED.update({name: folder for name in sys.modules.keys() - before if _is_in(folder, name)})
    if not isinstance(model, nn.Module):
        raise DubitoError(f"{file}:{function} returned a {type(model).__name__}; it must return a torch.nn.Module.")
    return model


def _forget_namesakes(folder: str) -> None:
    """Two models' folders may each have a layers.py, and Python would give both the first."""
    for name in [name for name, origin in _IMPORTED.items() if origin != folder and _is_in(folder, name)]:
        del _IMPORTED[name]
        sys.modules.pop(name, None)


def _is_in(folder: str, module: str) -> bool:
    package = module.partition(".")[0]
    loaded = getattr(sys.modules.get(package), "__spec__", None)
    places = [loaded.origin or "", *(loaded.submodule_search_locations or ())] if loaded else []
    is_neighbour = any(str(Path(place).parent) in _NEIGHBOURS.folders for place in places if place)
    return is_neighbour and PathFinder.find_spec(package, [folder]) is not None
