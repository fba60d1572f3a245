"""Digests of a model's weights and of its code, which are the same in every process. Neither runs the model."""

import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from enum import Enum
from functools import cache, partial
from site import USER_SITE, getsitepackages
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dubito.core.torch_internals import CHILDREN, COMPILED_CALL, FORWARD_HOOKS, buffer_table, unsaved_buffers

_INSTALLED = (*getsitepackages(), sysconfig.get_path("stdlib"), *filter(None, [USER_SITE]))
# The weights have their own digest, and the rest does not change what a model computes.
_SKIPPED = {*vars(nn.Module()), COMPILED_CALL, "name_or_path", "_name_or_path"} - {CHILDREN, *FORWARD_HOOKS}


def weights_digest(state: Mapping[str, object]) -> str:
    return _digest(list(state.values()))


def code_digest(model: nn.Module) -> str:
    """Hash each module's settings and class. Comments and line numbers do not count.

    An installed class counts by its release and its forward pass. The user's own counts by all its bytecode, and the
    functions and constants that this names.
    """
    return _digest(model)


def _digest(root: object) -> str:
    digest, pending = hashlib.sha256(), [root]
    seen: dict[int, tuple[int, object]] = {}
    while pending:
        value = pending.pop()
        if value is None or isinstance(value, (int, float, str, bytes, np.generic, torch.dtype, Enum, slice, range)):
            digest.update(f"{value!r},".encode())
        elif isinstance(value, Tensor):
            plain = value.dequantize() if value.is_quantized or hasattr(value, "__tensor_flatten__") else value
            if not (plain.is_meta or nn.parameter.is_lazy(plain)) and plain.numel():
                digest.update(plain.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        elif isinstance(value, np.ndarray):
            digest.update(b"" if value.dtype.hasobject else value.tobytes())
        elif id(value) in seen:
            pending.append(f"as number {seen[id(value)][0]}")
        else:
            if not isinstance(value, (tuple, frozenset, CodeType)):  # whether equal ones are shared is up to Python
                seen[id(value)] = len(seen), value  # the value is kept alive, so that no other object gets its id
            pending += reversed(list(_parts(value)))
    return digest.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, (list, tuple)):
        yield from value
    elif isinstance(value, (set, frozenset)):
        yield from sorted(repr(each) for each in value if isinstance(each, (int, float, str)))
    elif isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, (MethodType, staticmethod, classmethod)):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, type):
        yield from _class_parts(value)
    elif isinstance(value, nn.Module):
        yield from _module_parts(value)
    elif not isinstance(value, ModuleType):
        yield type(value)
        if _holds_settings(value):
            yield {name: each for name, each in getattr(value, "__dict__", {}).items() if name not in _SKIPPED}
        elif callable(value):  # a built-in function, or one behind a cache
            yield from (getattr(value, "__name__", None), getattr(value, "__wrapped__", None))


def _holds_settings(value: object) -> bool:
    """Only the user's objects and configs count. A library's others, such as locks, differ from run to run."""
    kind = type(value)
    return not _release(kind.__module__) or kind.__name__.endswith(("Config", "Namespace", "Coder"))


def _module_parts(module: nn.Module) -> Iterator[object]:
    if isinstance(module, torch.jit.ScriptModule):
        yield from (getattr(each, "code", None) for each in module.modules() if hasattr(each, "forward"))
        return
    yield type(module)
    for name, value in vars(module).items():
        if name not in _SKIPPED:
            yield name, list(value.values()) if name in FORWARD_HOOKS else value
    yield from (buffer_table(module).get(name) for name in sorted(unsaved_buffers(module)))


def _class_parts(kind: type) -> Iterator[object]:
    yield from (kind.__qualname__, _release(kind.__module__), getattr(vars(kind).get("forward"), "__code__", None))
    if not _release(kind.__module__):
        yield from kind.__bases__
        yield {name: each for name, each in vars(kind).items() if callable(each) or not name.startswith("__")}


def _function_parts(function: FunctionType) -> Iterator[object]:
    yield from (function.__qualname__, getattr(function, "__wrapped__", None))
    if _release(function.__module__):
        return
    yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
    yield from (cell.cell_contents for cell in function.__closure__ or () if cell != type(cell)())
    names = list(_names_in(function.__code__))
    for value in [function.__globals__[name] for name in names if name in function.__globals__]:
        yield value
        if isinstance(value, ModuleType) and not _release(value.__name__):
            yield from (vars(value)[name] for name in names if name in vars(value))


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names_in(inner) if isinstance(inner, CodeType) else ()


@cache
def _release(module_name: str | None) -> str | None:
    """The name and version of the installed package that this module is in, or None for the user's own code."""
    name = str(module_name).partition(".")[0]
    package = sys.modules.get(name)
    file = str(getattr(package, "__file__", None) or next(iter(getattr(package, "__path__", ())), ""))
    is_installed = name == "dubito" or name in sys.stdlib_module_names or file.startswith(_INSTALLED)
    return f"{name} {getattr(package, '__version__', '')}" if is_installed and name != "__main__" else None
