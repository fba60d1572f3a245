"""A stand-in for the user's model, which shares its weights and nothing that a pass could change.

Hooks, mode flags and caches all land on the shadow, so other threads may call the model meanwhile.
"""

import copy
import weakref
from collections import OrderedDict, defaultdict, deque
from enum import Enum
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, NoneType, SimpleNamespace, new_class
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor, nn

from dubito.core import torch_internals as internals

Model = TypeVar("Model", bound=nn.Module)
Weights = Literal["shared", "detached", "copied"]

_PLAIN = {NoneType, bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device}
_CALLABLES = {FunctionType, MethodType, partial, weakref.ref}
_CONTAINERS = (list, dict, OrderedDict, defaultdict, deque, set)
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
# A helper object may hold a cache, and so may its own helpers. Beyond those lie such things as a trainer's data set.
_OBJECT_DEPTH = 2


def shadow_of(model: Model, weights: Weights = "shared") -> Model:
    """In evaluation mode, with no compiled or parallel parts. It is made for every pass, so it must be cheap.

    Args:
        weights: ``"detached"`` lets no gradient reach the model, and ``"copied"`` is for one that writes to them.
    """
    copier = _Copier(weights)
    shadow = copier.module(model)
    copier.rebind()
    return shadow


class _Copier:
    """First it copies what the modules hold. Then it points their hooks and functions at those copies."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._copies: dict[int, Any] = {}
        self._alive: list[object] = []  # so that no id is used twice
        self._to_rebind: list[tuple[Any, Any]] = []
        # They go by the hooks' ids, which are unique, so one set serves the whole tree.
        self._hook_options: dict[str, Any] = {name: OrderedDict() for name in internals.HOOK_OPTIONS}

    def module(self, module: Any) -> Any:
        if id(module) in self._copies:
            return self._copies[id(module)]
        kind: type = type(module)
        shadow_kind, only_reads_buffers, inner = _handling(kind)
        if shadow_kind is None:
            return self._noted(module, internals.script_copy(module))
        shadow = self._noted(module, internals.shallow_copy(module, shadow_kind))
        state, children = vars(shadow), internals.child_table(shadow)
        self._own_hooks(state)
        if self._weights != "shared":
            self._fill(parameters := internals.parameter_table(shadow), parameters, 0)
        if not only_reads_buffers and (buffers := internals.buffer_table(shadow)):
            self._fill(buffers, buffers, 0)
        for name, child in children.items():
            children[name] = child if child is None else self.module(child)
        self._fill(state, state.keys() - _EVERY_MODULE_HAS, 0)
        state["training"] = False
        if inner:
            state["forward"] = children[inner].__call__
        return shadow

    def rebind(self) -> None:
        for holder, key in self._to_rebind:
            holder[key] = self._rebound(holder[key])

    def _noted(self, original: object, copied: Any) -> Any:
        self._copies[id(original)] = copied
        self._alive.append(original)
        return copied

    def _own_hooks(self, state: dict[str, Any]) -> None:
        for name in internals.FORWARD_HOOKS:
            if not (hooks := state[name]):
                state[name] = OrderedDict()
                continue
            state[name] = own = self._noted(hooks, hooks.copy())
            self._to_rebind += [(own, key) for key in own]
            for option, by_hook in self._hook_options.items():
                by_hook.update(state.get(option, ()))
        state.update(self._hook_options)

    def _weight(self, weight: nn.Parameter) -> nn.Parameter:
        if self._weights == "shared":
            return weight
        if type(weight) is not nn.Parameter:
            return self._noted(weight, copy.deepcopy(weight) if self._weights == "copied" else weight)
        own = internals.parameter_like(weight.detach().clone() if self._weights == "copied" else weight)
        vars(own).update(vars(weight))
        return self._noted(weight, own)

    def _fill(self, holder: Any, keys: Any, depth: int) -> None:
        """Puts copies in place of what ``holder`` has under these keys."""
        for key in keys:
            if (kind := type(value := holder[key])) in _PLAIN or (
                kind is tuple and _PLAIN.issuperset(map(type, value))
            ):
                continue
            holder[key] = self._value(value, depth)
            if kind in _CALLABLES or (kind is tuple and any(map(callable, value))):
                self._to_rebind.append((holder, key))

    def _value(self, value: Any, depth: int = 0) -> Any:
        kind: type = type(value)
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
        if (eager := _uncompiled(function)) is not None:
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
def _handling(kind: type) -> tuple[type | None, bool, str | None]:
    """The class of the shadow, whether it only reads its buffers, and the child that it is a mere wrapper of."""
    if issubclass(kind, torch.jit.ScriptModule):
        return None, False, None
    methods = {name: each for parent in reversed(kind.__mro__) for name, each in vars(parent).items()}
    replaced = {name: eager for name, each in methods.items() if (eager := _uncompiled(each))}
    if "__del__" in methods:  # it would free what the two share
        replaced["__del__"] = lambda self: None
    own = new_class(kind.__name__, (kind,), exec_body=lambda body: body.update(replaced)) if replaced else kind
    is_compiled = kind.__name__ == "OptimizedModule"
    inner = "module" if issubclass(kind, _PARALLEL) else internals.COMPILED_CHILD if is_compiled else None
    # Batch norm holds most of the buffers of most models. A subclass from elsewhere may adapt them as it runs.
    return own, issubclass(kind, internals.BatchNorm) and kind.__module__.startswith(("torch.", "timm.")), inner


def _uncompiled(function: object) -> Any:
    return internals.uncompiled(function) if type(function) is FunctionType else None
