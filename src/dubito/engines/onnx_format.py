"""The few messages of onnx.proto that a graph needs. Importing ``onnx`` takes longer than freezing a model."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

_OPSET, _IR_VERSION = 20, 9
_FLOAT32, _INT64 = 1, 7
# For each type of attribute, its code and the number of the field that holds it.
_ATTRIBUTES = {float: (1, 2), int: (2, 3), str: (3, 4), list: (7, 8)}


def model(nodes: list[bytes], constants: list[bytes], inputs: list[bytes], outputs: list[bytes]) -> bytes:
    graph = _message({1: nodes, 2: "frozen", 5: constants, 11: inputs, 12: outputs})
    return _message({1: _IR_VERSION, 7: graph, 8: _message({2: _OPSET})})


def node(kind: str, inputs: list[str], output: str, attributes: Mapping[str, Any]) -> bytes:
    return _message({1: inputs, 2: output, 4: kind, 5: [_attribute(*each) for each in attributes.items()]})


def constant(name: str, array: np.ndarray) -> bytes:
    """Integers become int64, and all else float32."""
    code, dtype = (_INT64, "<i8") if array.dtype.kind == "i" else (_FLOAT32, "<f4")
    return _message({1: list(array.shape), 2: code, 8: name, 9: array.astype(dtype, copy=False).tobytes()})


def declaration(name: str, shape: Sequence[int]) -> bytes:
    """A float32 input or output."""
    lengths = _message({1: [_message({1: length}) for length in shape]})
    return _message({1: name, 2: _message({1: _message({1: _FLOAT32, 2: lengths})})})


def _attribute(name: str, value: Any) -> bytes:
    code, field = _ATTRIBUTES[type(value)]
    return _message({1: name, field: value, 20: code})


def _message(fields: Mapping[int, Any]) -> bytes:
    """From values by field number; a list repeats its field."""
    repeated = {number: value if isinstance(value, list) else [value] for number, value in fields.items()}
    return b"".join(part for number, values in repeated.items() for each in values for part in _field(number, each))


def _field(number: int, value: int | float | str | bytes) -> Iterable[bytes]:
    if isinstance(value, int):
        return _varint(number << 3), _varint(value % 2**64)
    if isinstance(value, float):
        return _varint(number << 3 | 5), struct.pack("<f", value)
    payload = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2), _varint(len(payload)), payload


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
