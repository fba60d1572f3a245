"""The two ends of a graph: ``Preprocess`` before the model's part, and ``Prediction.resized`` after it.

The model's part has fixed sizes, so these nodes are added to it. Each export compares them with the Python code.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np
import onnx
import torch
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.prediction import Prediction
from dubito.data.preprocess import Preprocess
from dubito.exporting.intake import Intake

IMAGES, SCALED = "images", "scaled_images"
_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_LARGEST_FILE = 2**31 - 1


class _Nodes(list[NodeProto]):
    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def add(self, kind: str, *operands: Any, name: str = "", **attributes: Any) -> str:
        """The name of a new node's result. An operand is such a name, or else a constant."""
        inputs = [
            each if isinstance(each, str) else self.add("Constant", value=numpy_helper.from_array(np.asarray(each)))
            for each in operands
        ]
        name = name or f"{self._prefix}_{len(self)}"
        self.append(helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def size_of(self, intake: Intake) -> str:
        start = 1 if intake.pixel_type else 2
        return self.add("Shape", IMAGES, start=start, end=start + 2)

    def whole(self, values: str) -> str:
        return self.add("Cast", values, to=TensorProto.INT64)

    def real(self, values: str) -> str:
        return self.add("Cast", values, to=TensorProto.DOUBLE)

    def resized(self, maps: str, leading: Collection[int], size: str | list[int], **attributes: Any) -> str:
        return self.add("Resize", maps, "", "", self.add("Concat", list(leading), size, axis=0), **attributes)


def filled(data: bytes, constants: Mapping[str, Tensor], names: Sequence[str]) -> ModelProto:
    """The model's part, from ``to_onnx``: with its weights, and going from ``SCALED`` to the outputs ``names``."""
    if sum(each.nbytes for each in constants.values()) > _LARGEST_FILE:
        raise DubitoError("The weights and noise pass the 2 GB of one ONNX file; use fewer samples or where='head'.")
    model = onnx.load_from_string(data)
    for each in model.graph.initializer:
        if each.name in constants:
            each.CopyFrom(numpy_helper.from_array(constants[each.name].numpy(), each.name))
    # The exporter names values after operations, so that one may be called ``mean`` already.
    new = {name: f"{name}_inside" for name in names} | {model.graph.input[0].name: SCALED}
    new |= {output.name: name for output, name in zip(model.graph.output, names, strict=True)}
    _rename(new, model.graph.node, [*model.graph.input, *model.graph.output, *model.graph.value_info])
    return model


def _rename(new: Mapping[str, str], nodes: Iterable[NodeProto], values: Iterable[ValueInfoProto] = ()) -> None:
    for value in values:
        value.name = new.get(value.name, value.name)
    for node in nodes:
        for ends in (node.input, node.output):
            ends[:] = [new.get(name, name) for name in ends]


def _leading_to(wanted: Iterable[str], nodes: Sequence[NodeProto], given: Collection[str] = ()) -> list[NodeProto]:
    """The nodes that compute the ``wanted`` values from the ``given`` ones."""
    needed, kept = set(wanted), []
    for node in reversed(nodes):
        if any(name in needed and name not in given for name in node.output):
            needed.update(node.input)
            kept.append(node)
    return kept[::-1]


def opening(intake: Intake, like: ModelProto) -> ModelProto:
    """A graph from ``IMAGES`` to ``SCALED``, which is what the model's part ``like`` takes."""
    nodes, pixels = _Nodes("opening"), IMAGES
    if intake.pixel_type:
        pixels = nodes.add("Transpose", pixels, perm=[0, 3, 1, 2])
    if intake.pixel_type not in (None, "uint8"):
        low, high = np.array(intake.preprocess.pixel_range, np.float32)
        pixels = nodes.add("Sub", nodes.add("Cast", pixels, to=TensorProto.FLOAT), low)
        pixels = nodes.add("Clip", nodes.add("Div", pixels, high - low), np.float32(0), np.float32(1))
    if intake.resizes:
        target = _target(nodes, intake)
        # With these settings ONNX's filter is that of Pillow and torch, and bytes are rounded as they round them.
        filters = {"mode": _MODES[intake.preprocess.interpolation], "cubic_coeff_a": -0.5}
        pixels = nodes.resized(pixels, intake.shape[:2], target, antialias=1, exclude_outside=1, **filters)
    if intake.pixel_type == "uint8":
        pixels = nodes.add("Div", nodes.add("Cast", pixels, to=TensorProto.FLOAT), np.float32(255))
    if intake.resizes and intake.preprocess.crop:
        pixels = _framed(nodes, pixels, target, intake)
    nodes.add("Reshape", pixels, intake.shape, name=SCALED)  # so that a runtime knows every later shape
    element = helper.np_dtype_to_tensor_dtype(np.dtype(intake.pixel_type or "float32"))
    graph = helper.make_graph(
        nodes, "opening", [helper.make_tensor_value_info(IMAGES, element, intake.declared())], like.graph.input
    )
    return helper.make_model(graph, ir_version=like.ir_version, opset_imports=like.opset_import)


def _target(nodes: _Nodes, intake: Intake) -> str | list[int]:
    """The size before any crop. It is found in float64, as Python finds it."""
    preprocess, working = intake.preprocess, list(intake.shape[2:])
    if not (preprocess.crop or preprocess.keep_aspect):
        return working
    size = nodes.size_of(intake)
    source = nodes.real(size)
    target = _before_crop(nodes, source, preprocess) if preprocess.crop else working
    if preprocess.keep_aspect:
        # Another aspect ratio has another working size. A failing node is the only error that a graph can raise.
        is_other = nodes.add("Not", nodes.add("Equal", _kept_aspect(nodes, source, preprocess), working))
        error = "images_need_the_aspect_ratio_of_{}x{}".format(*intake.size)
        target = nodes.add("Add", target, nodes.add("Gather", [0], nodes.whole(is_other), name=error))
    if not intake.pixel_type:  # a tensor of the working size is the model's own input, and has been cropped
        gap = nodes.add("ReduceMax", nodes.add("Abs", nodes.add("Sub", size, working)))
        target = nodes.add("Where", nodes.add("Equal", gap, 0), working, target)
    return target


def _kept_aspect(nodes: _Nodes, source: str, preprocess: Preprocess) -> str:
    sides = nodes.add("Concat", nodes.add("ReduceMin", source), nodes.add("ReduceMax", source), axis=0)
    scale = nodes.add("ReduceMin", nodes.add("Div", np.array(preprocess.size, float), sides))
    step = preprocess.multiple or 1
    steps = nodes.add("Round", nodes.add("Div", nodes.add("Mul", source, scale), float(step)))
    return nodes.add("Mul", nodes.add("Max", nodes.whole(steps), 1), step)


def _before_crop(nodes: _Nodes, source: str, preprocess: Preprocess) -> str | list[int]:
    assert preprocess.size and preprocess.crop
    frame = [int(length / preprocess.crop) for length in preprocess.size]
    if preprocess.crop_mode == "squash":
        return frame
    scales = nodes.add("Div", np.array(frame, float), source)
    if preprocess.crop_mode in ("border", "pad"):
        lengths = nodes.add("Round", nodes.add("Mul", source, nodes.add("ReduceMin", scales)))
        return nodes.add("Max", nodes.whole(lengths), 1)
    return nodes.whole(nodes.add("Add", nodes.add("Mul", source, nodes.add("ReduceMax", scales)), 1e-6))


def _framed(nodes: _Nodes, pixels: str, size: str | list[int], intake: Intake) -> str:
    """Padded or cropped about the centre, to the working size."""
    preprocess, working = intake.preprocess, list(intake.shape[2:])
    colour = torch.tensor(preprocess.mean).view(1, -1, 1, 1) * (preprocess.crop_mode == "border")
    colour = (255 * colour).round() / 255 if intake.pixel_type == "uint8" else colour
    colour = colour if intake.pixel_type else preprocess.normalise(colour)
    lacking = nodes.add("Max", nodes.add("Sub", working, size), 0)
    before = nodes.add("Div", lacking, 2)
    pads = nodes.add("Concat", [0, 0], before, [0, 0], nodes.add("Sub", lacking, before), axis=0)
    pixels = nodes.add("Add", nodes.add("Pad", nodes.add("Sub", pixels, colour.numpy()), pads), colour.numpy())
    half = nodes.add("Div", nodes.real(nodes.add("Max", nodes.add("Sub", size, working), 0)), 2.0)
    start = nodes.whole(half if preprocess.crop_mode == "floor" else nodes.add("Round", half))
    return nodes.add("Slice", pixels, start, nodes.add("Add", start, working), [2, 3])


def join(first: ModelProto, model: ModelProto, intake: Intake, like: Prediction) -> None:
    """Put ``first`` before ``model``, whose outputs are ``like`` that, and resize its maps as ``predict`` does."""
    graph, nodes = model.graph, _Nodes("closing")
    is_resized = intake.resizes and like.map_size
    maps = [each for each in graph.output if is_resized and len(each.type.tensor_type.shape.dim) > 2]
    measures = [each.name for each in maps if each.type.tensor_type.elem_type == TensorProto.FLOAT]
    inner, size = {each.name: f"{each.name}_at_working_size" for each in maps}, nodes.size_of(intake)
    if maps and like.is_enlarged:  # see result_size
        is_finer = nodes.add("GreaterOrEqual", np.array(like.map_size, float), nodes.add("Mul", nodes.real(size), 1.2))
        keeps_detail = nodes.add("Equal", nodes.add("ReduceMin", nodes.whole(is_finer)), 1)
        size = nodes.add("Where", keeps_detail, like.map_size, size)
    # Labels cannot be interpolated, so the steps that found them are repeated on the resized maps.
    labelling = deepcopy(_leading_to(inner.keys() - measures, graph.node, measures))
    _rename({name: f"{name}_resized" for node in labelling for name in node.output if name not in inner}, labelling)
    for node in labelling:
        node.name += "_resized"
    _rename(inner, graph.node, graph.value_info)
    for output in maps:
        axes = output.type.tensor_type.shape.dim
        if output.name in measures:
            _add_resized(nodes, output.name, [each.dim_value for each in axes], inner[output.name], size)
        axes[-2].dim_param, axes[-1].dim_param = "map_height", "map_width"
    del graph.input[:]
    graph.input.extend(first.graph.input)
    kept = _leading_to((each.name for each in graph.output), [*first.graph.node, *graph.node, *nodes, *labelling])
    del graph.node[:]
    graph.node.extend(kept)


def _add_resized(nodes: _Nodes, name: str, shape: Sequence[int], source: str, size: str) -> None:
    *lengths, height, width = shape
    planes = nodes.add("Reshape", source, [1, -1, height, width])
    planes = nodes.resized(planes, [1, int(np.prod(lengths))], size, mode="linear")
    nodes.add("Reshape", planes, nodes.add("Concat", lengths, size, axis=0), name=name)
