"""Models from other libraries: building them by name, reading their own config, and rebuilding them on load.

Each library is imported only when one of its models is met.
"""

import json
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError, first_line
from dubito.core.names import plain_name, under, unwrapped
from dubito.core.seeds import seeded
from dubito.core.torch_internals import forward_hooks
from dubito.nn.model_list import ModelList

# The package that defines a model's class, and our module for it. Saved files hold only these keys.
_ADAPTERS = {
    "dubito": "own",
    "segmentation_models_pytorch": "smp",
    "timm": "timm",
    "torchvision": "torchvision",
    "transformers": "transformers",
}
# The entry by which each library's config.json is known.
_CONFIG_KEYS = {"model_type": "transformers", "architecture": "timm", "_model_class": "segmentation_models_pytorch"}


def adapter(library: str) -> ModuleType:
    try:
        return import_module(f"dubito.adapters.{_ADAPTERS[library]}")
    except ModuleNotFoundError as error:
        raise DubitoError(f"This model needs a package that is missing; run: pip install {error.name}") from error


def hints_of(model: nn.Module) -> Hints:
    """What the model says about itself."""
    if isinstance(model, ModelList):
        return hints_of(model[0])
    library = _library_of(model)
    if library:
        return adapter(library).hints(model)
    return Hints(options={"multilabel": True}) if _is_multilabel(model) else Hints()  # the user's own subclass


def check_task(model: nn.Module, task: str | None) -> None:
    """Refuse a model whose library says that its outputs do not mean what ``task`` reads in them."""
    members = list(model) if isinstance(model, ModelList) else [model]
    for each in filter(_runs_transformers, members):
        adapter("transformers").check_task(each, task)
    if len(set(map(_is_multilabel, members))) > 1:
        raise DubitoError(
            "The configs of only some of these models say that they are multi-label; give models of one kind."
        )


def library_of_folder(folder: Path) -> str | None:
    """The library whose config is in a folder from ``save_pretrained``."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError):
        return None
    return next((library for key, library in _CONFIG_KEYS.items() if isinstance(config, dict) and key in config), None)


def take_config(model: nn.Module, folder: Path) -> None:
    """Give a newly made ``model`` the class names and the preprocessing that its library saved beside the weights."""
    if (library := library_of_folder(folder)) in ("timm", "transformers") and library == _library_of(model):
        adapter(library).take_config(model, folder)


def releases_of(model: nn.Module) -> dict[str, str]:
    """The version of each other library that defines a part of ``model``."""
    libraries = {_library_of(each) or "dubito" for each in model.modules()} - {"dubito"}
    return {name: sys.modules[name].__version__ for name in sorted(libraries)}


def published_names(model: nn.Module) -> dict[str, str]:
    """Where a tensor has another name in transformers' own files, that name: all its releases read those."""
    return {
        plain_name(prefix + name): plain_name(prefix + published)
        for prefix, part in _transformers_parts(model).items()
        for name, published in adapter("transformers").published_names(part).items()
    }


def converted(model: nn.Module, state: dict[str, Any], published: dict[str, str] | None = None) -> dict[str, Any]:
    """``state`` in the names and shapes that the installed transformers gives to the parts of ``model`` from it."""
    state = {(published or {}).get(plain_name(name), plain_name(name)): value for name, value in state.items()}
    for prefix, part in _transformers_parts(model).items():
        with seeded():
            own = adapter("transformers").converted(part, under(prefix, state))
        state = {name: value for name, value in state.items() if not name.startswith(prefix)}
        state |= {prefix + name: value for name, value in own.items()}
    return state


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
        with seeded():
            return builder.build(architecture["config"]).eval()
    except Exception as error:
        raise DubitoError(f"Cannot build the saved architecture ({first_line(error)}); pass it as model=.") from error


def _runs_transformers(model: nn.Module) -> bool:
    """A subclass with a forward pass of its own may return anything, so its config says nothing of that."""
    return _library_of(getattr(model, "forward", None)) == "transformers"


def _is_multilabel(model: nn.Module) -> bool:
    return _runs_transformers(model) and adapter("transformers").is_multilabel(model)


def _transformers_parts(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost whole models of that library in ``model``, by the prefix of their tensors' names."""
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    parts: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        prefix = plain_name(f"{name}.").lstrip(".")
        if isinstance(module, base) and not prefix.startswith(tuple(parts)):
            parts[prefix] = module
    return parts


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
            plain_name(name),
            type(module),
            [hook for hook in forward_hooks(module) if _library_of(hook) is None],
            settings(module),
        )
        for name, module in model.named_modules()
        if unwrapped(module) is module
    ]
    return [*modules, *((plain_name(name), getattr(each, "shape", None)) for name, each in model.state_dict().items())]
