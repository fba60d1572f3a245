"""torch's ONNX exporter, as a program that ``onnx_process`` starts and sends its requests to.

While the exporter works it patches ``nn.Module``, switches kernels off, warns and logs, all for the whole process.
So it has a process to itself.
"""

import math
import os
import pickle
import sys
import threading
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import onnx
import torch
import torch.nn.functional as F
from onnxscript import opset18 as op
from torch import Tensor, nn

from dubito.core.errors import first_line
from dubito.engines.layout import aten, call_plainly
from dubito.engines.onnx_graphs import Program, Value
from dubito.engines.tape import leaves, map_leaves

# Starting takes seconds, so it waits this long for another request before it ends.
_IDLE_SECONDS = 10


class _Player(nn.Module):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program

    def forward(self, *given: Tensor) -> list[Tensor]:
        values = dict(enumerate(given))
        fetched = partial(map_leaves, lambda leaf: values[leaf.number] if isinstance(leaf, Value) else leaf)
        for name, args, kwargs, results in self._program.steps:
            operation = attrgetter(name)(torch.ops)
            operation = _adaptive_pool if operation is aten.adaptive_avg_pool2d.default else operation
            named = {key: fetched(value) for key, value in kwargs.items()}
            made = leaves(call_plainly(operation, fetched(args), named))
            values |= {result.number: each for result, each in zip(results, made, strict=True) if result}
        return fetched(self._program.outputs)


def exported(program: Program) -> bytes:
    inputs = tuple(torch.empty(shape, dtype=dtype) for shape, dtype in (*program.inputs, *program.constants))
    with torch.no_grad():
        result = torch.onnx.export(
            torch.export.export(_Player(program).eval(), inputs, strict=False),
            input_names=[*(f"input.{index}" for index in range(len(program.inputs))), *program.constant_names],
            opset_version=op.version,
            custom_translation_table={torch.ops.prims.as_strided_scatter.default: _write_view},
            verbose=False,
        )
    assert result is not None
    model = result.model_proto
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, which hold local paths
    read = {name for node in model.graph.node for name in node.input}
    constants = [each for each in model.graph.input[len(program.inputs) :] if each.name in read]
    model.graph.initializer.extend(map(_without_data, constants))
    del model.graph.input[len(program.inputs) :]
    return model.SerializeToString()


def _without_data(value: onnx.ValueInfoProto) -> onnx.TensorProto:
    """A constant whose data the caller supplies."""
    kind = value.type.tensor_type
    return onnx.TensorProto(
        name=value.name,
        data_type=kind.elem_type,
        dims=[each.dim_value for each in kind.shape.dim],
        data_location=onnx.TensorProto.EXTERNAL,
        external_data=[onnx.StringStringEntryProto(key="location", value=value.name)],
    )


def _adaptive_pool(maps: Tensor, size: Sequence[int]) -> Tensor:
    """ONNX's pooling has no uneven windows, but along each axis they are a matrix."""
    if all(old % new == 0 for old, new in zip(maps.shape[-2:], size, strict=True)):
        return F.adaptive_avg_pool2d(maps, (size[0], size[1]))
    down, across = map(_pooling_matrix, maps.shape[-2:], size)
    return down @ (maps @ across.T)


def _pooling_matrix(old: int, new: int) -> Tensor:
    windows = [range(index * old // new, math.ceil((index + 1) * old / new)) for index in range(new)]
    return torch.tensor([[(place in window) / len(window) for place in range(old)] for window in windows])


def _write_view(whole: Any, part: Any, size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """``whole`` with ``part`` written into a view of it, as by ``out[:, :2] = part``."""
    places = torch.arange(math.prod(whole.shape)).as_strided(size, stride, offset).flatten().tolist()
    flat = op.ScatterElements(op.Reshape(whole, [-1]), op.Constant(value_ints=places), op.Reshape(part, [-1]))
    return op.Reshape(flat, op.Shape(whole))


def _answer(program: Program) -> bytes | str:
    """The graph, or why there is none."""
    try:
        return exported(program)
    except Exception as error:  # the exporter's errors share no base
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        return first_line(cause)[:200]


def main() -> None:
    import torchvision  # noqa: F401  # it defines operations, such as deformable convolution

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that nothing that a library prints gets among the answers
    while True:
        (timer := threading.Timer(_IDLE_SECONDS, os._exit, [0])).start()
        try:
            program = pickle.load(sys.stdin.buffer)
        except EOFError:
            os._exit(0)
        timer.cancel()
        pickle.dump(_answer(program), answers)
        answers.flush()


if __name__ == "__main__":
    main()
