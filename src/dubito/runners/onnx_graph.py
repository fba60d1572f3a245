"""An ONNX graph written straight from a tape. PyTorch's exporters know more operations, but take seconds."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

from dubito.runners.tape import Slot

_OPSET, _IR_VERSION = 20, 9


class Graph:
    """All values are float32. An operand is a slot, a node's name, a number, a list of integers, or None."""

    def __init__(self, inputs: Sequence[Slot]) -> None:
        self.inputs = {f"input{index}": slot for index, slot in enumerate(inputs)}
        self._names = {slot: name for name, slot in self.inputs.items()}
        self._nodes: list[NodeProto] = []
        self._constants: list[TensorProto] = []

    def add(self, kind: str, *operands: Any, **attributes: Any) -> str:
        """The name of a new node's result."""
        while operands[-1] is None:  # ONNX Runtime can crash on an omitted last input
            operands = operands[:-1]
        name = f"node{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, [self.name(each) for each in operands], [name], **attributes))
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
        self._constants.append(numpy_helper.from_array(array, f"constant{len(self._constants)}"))
        return self._constants[-1].name

    def bind(self, slot: Slot, name: str) -> None:
        self._names[slot] = name

    def model(self, outputs: Sequence[Slot]) -> ModelProto:
        named = {self.add("Identity", slot): slot for slot in outputs}
        given, made = (
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, slot.shape) for name, slot in each.items()]
            for each in (self.inputs, named)
        )
        graph = helper.make_graph(self._nodes, "frozen", given, made, self._constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
