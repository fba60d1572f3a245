"""Fitted parts as JSON values and named tensors. A dataclass marked ``@record`` needs no other code to be saved."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any, TypeVar

from torch import Tensor

Record = TypeVar("Record", bound=type)
_KINDS: dict[str, type] = {}


def record(kind: str) -> Callable[[Record], Record]:
    """``kind`` and the names of the dataclass's fields are part of the saved format."""

    def register(each: Record) -> Record:
        if _KINDS.get(kind, each).__module__ != each.__module__:
            raise ValueError(f"{_KINDS[kind]} is saved as {kind!r} already; choose another name.")
        _KINDS[kind] = each
        return each

    return register


def flattened(parts: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Each tensor's place in the JSON values holds its name."""
    tensors: dict[str, Tensor] = {}
    kinds = {each: kind for kind, each in _KINDS.items()}

    def flatten(value: Any, name: str) -> Any:
        if isinstance(value, Tensor):
            tensors[name] = value
            return {"tensor": name}
        if is_dataclass(value):
            own = {each.name: flatten(getattr(value, each.name), f"{name}.{each.name}") for each in fields(value)}
            return {"kind": kinds[type(value)]} | own
        if isinstance(value, (list, tuple)):
            return [flatten(part, f"{name}.{index}") for index, part in enumerate(value)]
        return value

    return {part: flatten(value, part) for part, value in parts.items()}, tensors


def rebuilt(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(value, list):
        return [rebuilt(part, tensors) for part in value]
    if not isinstance(value, dict):
        return value
    if "tensor" in value:
        return tensors[value["tensor"]]
    return _KINDS[value["kind"]](**{name: rebuilt(part, tensors) for name, part in value.items() if name != "kind"})


def with_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A record, or a list of them, with ``change`` applied to each of its tensors."""
    values, tensors = flattened({"value": value})
    return rebuilt(values["value"], {name: change(each) for name, each in tensors.items()})
