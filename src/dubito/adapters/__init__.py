"""Models from other libraries: building them by name, reading their own config, and rebuilding them on load.

Each library is imported only when one of its models is met.
"""

from importlib import import_module
from typing import Any, cast

import torch
from torch import nn

from dubito.adapters.base import Adapter, Hints
from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import borrowed_generators
from dubito.nn.model_list import ModelList

# The package that defines a model's class, and our module for it. Saved files hold only these keys.
_ADAPTERS = {
    "dubito": "own",
    "segmentation_models_pytorch": "smp",
    "timm": "timm",
    "torchvision": "torchvision",
    "transformers": "transformers",
}


def adapter(library: str) -> Adapter:
    try:
        return cast(Adapter, import_module(f"dubito.adapters.{_ADAPTERS[library]}"))
    except ModuleNotFoundError as error:
        raise DubitoError(f"This model needs a package that is missing; run: pip install {error.name}") from error


def hints_of(model: nn.Module) -> Hints:
    """What the model says about itself."""
    if isinstance(model, ModelList):
        return hints_of(model[0])
    library = _library_of(model)
    return adapter(library).hints(model) if library else Hints()


def architecture_of(model: nn.Module) -> dict[str, Any] | None:
    """JSON from which ``build`` makes this very architecture, or None if there is no such thing."""
    if isinstance(model, ModelList):
        members = [architecture_of(member) for member in model]
        return None if None in members else {"members": members}
    library = _library_of(model)
    for config in adapter(library).configs(model) if library else []:
        architecture = {"library": library, "config": config}
        try:
            if _outline(build(architecture)) == _outline(model):
                return architecture
        except DubitoError:
            continue
    return None


def build(architecture: dict[str, Any]) -> nn.Module:
    """An untrained model. It downloads nothing, and runs no code that the JSON names."""
    if "members" in architecture:
        return ModelList(map(build, architecture["members"]))
    builder = adapter(architecture["library"])
    try:
        with borrowed_generators(torch.device("cpu")):
            return builder.build(architecture["config"]).eval()
    except Exception as error:
        raise DubitoError(f"Cannot build the saved architecture ({first_line(error)}); pass it as model=.") from error


def _library_of(thing: object) -> str | None:
    """Of a model, or of a hook: transformers installs some of its own."""
    package = str(getattr(thing, "__module__", "")).partition(".")[0]
    return package if package in _ADAPTERS else None


def _outline(model: nn.Module) -> list[object]:
    """Every module's class, plain settings and tensor shapes: users often edit a model after creating it."""

    def settings(module: nn.Module) -> dict[str, tuple[object, ...]]:
        # What was a tuple comes back from JSON as a list.
        values = {name: tuple(v) if isinstance(v, (tuple, list)) else (v,) for name, v in vars(module).items()}
        return {
            name: parts
            for name, parts in values.items()
            if parts and all(isinstance(part, (bool, int, float, str)) for part in parts)
            if not name.startswith("_") and name not in ("training", "name_or_path")
        }

    modules = [
        (
            name,
            type(module),
            [
                hook
                for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
                if _library_of(hook) is None
            ],
            settings(module),
        )
        for name, module in model.named_modules()
    ]
    return [*modules, *((name, tensor.shape) for name, tensor in model.state_dict().items())]
