"""An ONNX graph written straight from a tape. PyTorch's exporters know more operations, but take seconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubito.engines import onnx_format
from dubito.engines.tape import Slot


class Graph:
    """All values are float32. An operand is a slot, a node's name, a number, a list of integers, or None."""

    def __init__(self, inputs: Sequence[Slot]) -> None:
        self.inputs = {f"input{index}": slot for index, slot in enumerate(inputs)}
        self._names = {slot: name for name, slot in self.inputs.items()}
        self._nodes: list[bytes] = []
        self._constants: list[bytes] = []

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """The name of a new node's result."""
        while operands[-1] is None:  # ONNX Runtime can crash on an omitted last input
            operands = operands[:-1]
        name = f"node{len(self._nodes)}"
        self._nodes.append(onnx_format.node(kind, [self.name(each) for each in operands], name, attributes))
        return name

    def name(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, Slot) and operand.constant is None:
            return self._names[operand]
        value = operand.constant if isinstance(operand, Slot) else operand
        if isinstance(value, Tensor):
            array = value.detach().to(torch.float32).numpy()
        else:
            array = np.asarray(value, np.int64 if isinstance(value, Sequence) else np.float32)
        name = f"constant{len(self._constants)}"
        self._constants.append(onnx_format.constant(name, array))
        return name

    def bind(self, slot: Slot, name: str) -> None:
        self._names[slot] = name

    def model(self, outputs: Sequence[Slot]) -> bytes:
        named = {self.add("Identity", slot): slot for slot in outputs}
        given, made = (
            [onnx_format.declaration(name, slot.shape) for name, slot in each.items()] for each in (self.inputs, named)
        )
        return onnx_format.model(self._nodes, self._constants, given, made)
