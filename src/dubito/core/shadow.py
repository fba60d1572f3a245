"""A stand-in for the user's model, which shares its weights and nothing that a pass could change.

Hooks, mode flags and caches all land on the shadow, so other threads may call the model meanwhile.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

Model = TypeVar("Model", bound=nn.Module)

_PLAIN = {NoneType, bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device}
_CALLABLES = (FunctionType, MethodType, partial, weakref.ref)
_CONTAINERS = (list, dict, OrderedDict, defaultdict, deque, set)
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
_HOOKS = [name for name in _EVERY_MODULE_HAS if name.startswith("_forward_")]
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# A helper object may hold a cache, and so may its own helpers. Beyond those lie such things as a trainer's data set.
_OBJECT_DEPTH = 2


def shadow_of(model: Model, copy_weights: bool = False) -> Model:
    """In evaluation mode, with no compiled or parallel parts. No gradient reaches ``model`` through it.

    Args:
        copy_weights: For a model that writes to its own weights as it runs.
    """
    copier = _Copier(copy_weights)
    shadow = copier.module(model)
    copier.rebind()
    return shadow


class _Copier:
    """First it copies what the modules hold. Then it points their hooks and functions at those copies."""

    def __init__(self, copy_weights: bool) -> None:
        self._copy_weights = copy_weights
        self._copies: dict[int, Any] = {}
        self._alive: list[object] = []  # so that no id is used twice
        self._to_rebind: list[tuple[Any, Any]] = []

    def module(self, module: Any) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        if isinstance(module, torch.jit.ScriptModule):
            return self._noted(module, torch.jit._recursive.wrap_cpp_module(_script_copy(module._c)))
        kind: type = type(module)
        shadow = self._noted(module, object.__new__(_without_finaliser(kind)))
        (state := vars(shadow)).update(vars(module))
        state.pop("_compiled_call_impl", None)
        for name in _HOOKS:
            state[name] = self._hooks(state[name]) if state.get(name) else OrderedDict()
        state["_parameters"] = {name: self._weight(each) for name, each in state["_parameters"].items()}
        # Batch norm holds most of the buffers, and only reads them in evaluation mode.
        buffer = self._shared if type(module).forward is _BatchNorm.forward else self._value
        state["_buffers"] = {name: buffer(each) for name, each in state["_buffers"].copy().items()}
        state["_modules"] = {name: self._value(each) for name, each in state["_modules"].items()}
        state["_non_persistent_buffers_set"] = set(state["_non_persistent_buffers_set"])
        self._fill(state, state.keys() - _EVERY_MODULE_HAS, 0)
        state["training"] = False
        if (inner := state["_modules"].get("module" if isinstance(module, _PARALLEL) else "_orig_mod")) is not None:
            state["forward"] = inner.__call__
        return shadow

    def rebind(self) -> None:
        for holder, key in self._to_rebind:
            holder[key] = self._rebound(holder[key])

    def _noted(self, original: object, copied: Any) -> Any:
        self._copies[id(original)] = copied
        self._alive.append(original)
        return copied

    def _hooks(self, hooks: "OrderedDict[int, Any]") -> "OrderedDict[int, Any]":
        own = self._noted(hooks, hooks.copy())
        self._to_rebind += [(own, key) for key in own]
        return own

    def _shared(self, value: object) -> Any:
        return self._copies.setdefault(id(value), value)

    def _weight(self, weight: Any) -> Any:
        if weight is None or id(weight) in self._copies:
            return self._copies.get(id(weight))
        if type(weight) is not nn.Parameter:
            return self._noted(weight, copy.deepcopy(weight) if self._copy_weights else weight)
        alias = Tensor._make_subclass(nn.Parameter, weight.detach().clone() if self._copy_weights else weight, False)
        vars(alias).update(vars(weight))
        return self._noted(weight, alias)

    def _fill(self, holder: Any, keys: Any, depth: int) -> None:
        """Puts copies in place of what ``holder`` has under these keys."""
        for key in keys:
            if type(value := holder[key]) in _PLAIN:
                continue
            holder[key] = self._value(value, depth)
            if isinstance(value, _CALLABLES) or (type(value) is tuple and any(map(callable, value))):
                self._to_rebind.append((holder, key))

    def _value(self, value: Any, depth: int = 0) -> Any:
        kind: type = type(value)
        if kind in _PLAIN or (kind is tuple and _PLAIN.issuperset(map(type, value))):
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, nn.Module):
            return self.module(value)
        if isinstance(value, Tensor):
            return (
                self._weight(value) if isinstance(value, nn.Parameter) else self._noted(value, value.detach().clone())
            )
        if kind is tuple:
            return tuple(self._value(each, depth) for each in value)
        if kind in _CONTAINERS:
            return self._container(value, depth)
        if depth < _OBJECT_DEPTH and _is_plain_class(kind) and hasattr(value, "__dict__"):
            helper = self._noted(value, SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind))
            vars(helper).update(vars(value))
            self._fill(vars(helper), list(vars(helper)), depth + 1)
            return helper
        return value

    def _container(self, container: Any, depth: int) -> Any:
        own = self._noted(container, container.copy())
        is_mapping = isinstance(own, dict)
        if (is_mapping or isinstance(own, set)) and not _PLAIN.issuperset(map(type, own)):
            # Keys go by identity, so only modules, which all get a copy, may be replaced.
            keys = [self.module(key) if isinstance(key, nn.Module) else key for key in own]
            entries = list(zip(keys, own.values(), strict=True)) if is_mapping else keys
            own.clear()
            own.update(entries)
        if not isinstance(own, set) and not _PLAIN.issuperset(map(type, own.values() if is_mapping else own)):
            self._fill(own, list(own) if is_mapping else range(len(own)), depth)
        return own

    def _rebound(self, value: Any) -> Any:
        """``value``, or its like where it refers to something with a copy. What lies outside the model is shared."""
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            parts: tuple[Any, ...] = value.__func__, value.__self__
            return value if (own := self._rebound(parts)) is parts else MethodType(*own)
        if type(value) is partial:
            parts = value.func, value.args, tuple(value.keywords.items())
            return value if (own := self._rebound(parts)) is parts else partial(own[0], *own[1], **dict(own[2]))
        if type(value) is tuple:
            parts = tuple(map(self._rebound, value))
            return value if all(new is old for new, old in zip(parts, value, strict=True)) else parts
        if type(value) is weakref.ref and id(value()) in self._copies:
            return weakref.ref(self._copies[id(value())])
        kind: type = type(value)
        if callable(value) and _is_plain_class(kind) and not isinstance(value, nn.Module):
            return self._hook_object(value)
        return value

    def _hook_object(self, hook: Any) -> Any:
        state = getattr(hook, "__dict__", {})
        if not any(id(each) in self._copies for each in state.values()):
            return hook
        own = self._noted(hook, object.__new__(type(hook)))
        vars(own).update({name: self._copies.get(id(each), each) for name, each in state.items()})
        return own

    def _function(self, function: FunctionType) -> Any:
        if (eager := vars(function).get("_torchdynamo_orig_callable")) is not None:
            return self._rebound(eager)
        self._noted(function, function)  # it may refer to itself
        cells = tuple(map(self._cell, function.__closure__ or ()))
        names = {
            name: self._copies[id(value)]
            for name in function.__code__.co_names
            if (value := function.__globals__.get(name)) is not None and self._copies.get(id(value), value) is not value
        }
        defaults = self._rebound(function.__defaults__)
        is_same = all(new is old for new, old in zip(cells, function.__closure__ or (), strict=True))
        if is_same and not names and defaults is function.__defaults__:
            return function
        scope = function.__globals__ | names if names else function.__globals__
        own = FunctionType(function.__code__, scope, function.__name__, defaults, cells)
        own.__kwdefaults__ = function.__kwdefaults__
        vars(own).update(vars(function))
        return self._noted(function, own)

    def _cell(self, cell: CellType) -> CellType:
        try:
            content = self._rebound(cell.cell_contents)
        except ValueError:  # it is empty
            return cell
        return cell if content is cell.cell_contents else CellType(content)


@cache
def _is_plain_class(kind: type) -> bool:
    """Whether an instance is its attributes and nothing more."""
    if kind is SimpleNamespace:
        return True
    has_more = hasattr(kind, "__del__") or any(vars(each).get("__slots__") for each in kind.__mro__)
    return kind.__new__ is object.__new__ and not has_more and not issubclass(kind, (Enum, ModuleType))


@cache
def _without_finaliser(kind: type) -> type:
    """The model's own would free what the two share."""
    return type(kind.__name__, (kind,), {"__del__": lambda self: None}) if hasattr(kind, "__del__") else kind


def _script_copy(module: Any) -> Any:
    own = copy.copy(module)
    for name, child in torch._C.ModuleDict(module).items():
        own.setattr(name, _script_copy(child))
    for name, buffer in torch._C.BufferDict(module).items():  # type: ignore[attr-defined]
        own.setattr(name, buffer.clone())
    if own.hasattr("training"):
        own.setattr("training", False)
    return own
