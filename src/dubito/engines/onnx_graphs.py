"""The one way from a tape to ONNX: torch's exporter, behind a cache on disk.

A graph is made without its weights, so it is small and serves every model of the same design.
"""

import hashlib
import os
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line, needs
from dubito.core.fallbacks import log_fallback
from dubito.core.files import replacing
from dubito.engines.onnx_process import cache_folder, exported
from dubito.engines.parts import Part
from dubito.engines.tape import Slot, map_leaves

_CACHE_BYTES = 64 * 2**20
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Value:
    """A tensor of a program. The inputs are numbered first, then the constants, then the results."""

    number: int


@dataclass(frozen=True)
class Program:
    """All that a graph depends on, as plain data. Each step is an operation's name, its arguments and its results."""

    inputs: list[tuple[tuple[int, ...], torch.dtype]]
    constants: list[tuple[tuple[int, ...], torch.dtype]]
    steps: list[tuple[str, list[Any], dict[str, Any], list[Value | None]]]
    outputs: list[Value]

    @property
    def constant_names(self) -> list[str]:
        return [f"constant.{index}" for index in range(len(self.constants))]


def to_onnx(part: Part) -> tuple[bytes, dict[str, Tensor]]:
    """A serialised model with the part's inputs and outputs in order, and the data for its external initializers."""
    slots = [slot for step in part.steps for slot in step.reads()]
    constants = {_identity(slot): slot.constant for slot in slots if slot.constant is not None}
    numbers = {key: number for number, key in enumerate([*part.inputs, *constants])}

    def numbered(leaf: Any) -> Any:
        return Value(numbers.setdefault(_identity(leaf), len(numbers))) if isinstance(leaf, Slot) else leaf

    program = Program(
        [(tuple(slot.shape), slot.dtype or torch.float32) for slot in part.inputs],
        [(tuple(each.shape), each.dtype) for each in constants.values()],
        [
            (str(step.op), step.args, step.kwargs, step.results)  # type: ignore[misc]
            for step in (each.with_leaves(numbered) for each in part.steps)
        ],
        map_leaves(numbered, part.outputs),
    )
    data = (each.detach().contiguous() for each in constants.values())
    return _cached(program), dict(zip(program.constant_names, data, strict=True))


def _identity(slot: Slot) -> object:
    """A tensor that many steps read, each through a slot of its own, is one constant."""
    tensor = slot.constant
    return slot if tensor is None else (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)


def _cached(program: Program) -> bytes:
    """A file holds its graph's checksum and then the graph, so that a damaged one is made again."""
    path = cache_folder() / f"{_digest(_tools() + repr(program).encode()).hex()}.graph"
    with _LOCK:
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:32] == _digest(stored[32:]):
                with suppress(OSError):  # a cache may be read-only
                    path.touch()
                return stored[32:]
        graph = exported(program)
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(path) as partial:
                partial.write_bytes(_digest(graph) + graph)
            _drop_least_used(path.parent)
        except (OSError, DubitoError) as error:
            log_fallback("ONNX graphs are converted each time", f"the cache cannot be written ({first_line(error)})")
        return graph


def _digest(data: bytes) -> bytes:
    return hashlib.sha256(data).digest()


@cache
def _tools() -> bytes:
    """The releases and the code that turn a program into a graph."""
    with needs("onnxscript", "ONNX"):
        releases = " ".join(map(version, ("torch", "onnx", "onnx-ir", "onnxscript"))).encode()
    return releases + b"".join(
        Path(__file__).with_name(name).read_bytes() for name in ("onnx_exporter.py", "layout.py")
    )


def _drop_least_used(folder: Path) -> None:
    with suppress(FileNotFoundError):  # another process is doing the same
        room = _CACHE_BYTES
        for path in sorted(folder.glob("*.graph"), key=os.path.getmtime, reverse=True):
            if (room := room - path.stat().st_size) < 0:
                path.unlink()
