"""PyTorch's ONNX exporter, kept quiet."""

import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from onnx import ModelProto
from onnxscript import opset18 as op
from torch import Tensor, nn

from dubito.core.errors import DubitoError, first_line

_LARGEST_FILE = 2**31 - 1


def converted(module: nn.Module, example: Tensor, input_name: str, names: Sequence[str]) -> ModelProto:
    try:
        with _quiet(), torch.no_grad():
            program = torch.onnx.export(
                torch.export.export(module.eval(), (example,), strict=False),
                input_names=[input_name],
                opset_version=op.version,
                custom_translation_table={
                    torch.ops.aten.exp2.default: _exp2,
                    torch.ops.prims.as_strided_scatter.default: _write_view,
                },
                verbose=False,
            )
    except Exception as error:  # the exporter's errors share no base
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise DubitoError(
            f"The model cannot be written as ONNX ({first_line(cause)[:200]}); replace that operation, or use PyTorch."
        ) from error
    assert program is not None
    graph = program.model.graph
    if sum(each.const_value.nbytes for each in graph.initializers.values() if each.const_value) > _LARGEST_FILE:
        raise DubitoError("The weights and noise pass the 2 GB of one ONNX file; use fewer samples or where='head'.")
    return _with_names(program.model_proto, names)


def _with_names(model: ModelProto, names: Sequence[str]) -> ModelProto:
    """The exporter names values after operations, so that one may be called ``mean`` already."""
    graph = model.graph
    new = {name: f"{name}_inside" for name in names}
    new |= {output.name: name for output, name in zip(graph.output, names, strict=True)}
    for value in (*graph.output, *graph.value_info):
        value.name = new.get(value.name, value.name)
    for node in graph.node:
        for ends in (node.input, node.output):
            ends[:] = [new.get(name, name) for name in ends]
        del node.metadata_props[:]  # stack traces, which hold local paths
    return model


def _exp2(values: Any) -> Any:
    """The usual translation is a power, which is many times as slow."""
    return op.Exp(op.Mul(values, op.CastLike(math.log(2), values)))


def _write_view(whole: Any, part: Any, size: Sequence[int], stride: Sequence[int], offset: int) -> Any:
    """``whole`` with ``part`` written into a view of it, as by ``out[:, :2] = part``."""
    places = torch.arange(math.prod(whole.shape)).as_strided(size, stride, offset).flatten().tolist()
    flat = op.ScatterElements(op.Reshape(whole, [-1]), op.Constant(value_ints=places), op.Reshape(part, [-1]))
    return op.Reshape(flat, op.Shape(whole))


@contextmanager
def _quiet() -> Iterator[None]:
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)
