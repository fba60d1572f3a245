"""The steps of the usual vision networks, as ONNX nodes."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F

from dubito.engines.onnx_graph import Graph
from dubito.engines.tape import Slot, Step
from dubito.engines.trace import Untraceable

Writer = Callable[..., str | list[str]]
"""From the graph, the first result's shape and the operation's arguments in order, to the results' names."""


def write(graph: Graph, step: Step) -> None:
    writer = _WRITERS.get(step.op.overloadpacket.__name__)  # type: ignore[attr-defined]
    made = step.makes()
    try:
        _require(writer and made and all(slot.dtype in (None, torch.float32) for slot in made))
        names = writer(graph, list(made[0].shape), *step.named().values())  # type: ignore[misc]
    except (NotImplementedError, TypeError):  # the latter from an overload with other arguments
        raise Untraceable(f"{step.op} is not among the operations that can be frozen") from None
    for slot, name in zip(made, [names] if isinstance(names, str) else names, strict=True):
        graph.bind(slot, name)


def _require(condition: object) -> None:
    if not condition:
        raise NotImplementedError


def _pair(values: Sequence[int]) -> list[int]:
    return [values[0], values[-1]]


def _direct(kind: str, **attributes: Any) -> Writer:
    return lambda graph, shape, *operands: graph.add(kind, *operands, **attributes)


def _sum(kind: str) -> Writer:
    def writer(graph: Graph, shape: list[int], first: Slot, second: Any, alpha: float) -> str:
        return graph.add(kind, first, second if alpha == 1 else graph.add("Mul", second, alpha))

    return writer


def _divide(graph: Graph, shape: list[int], first: Slot, second: Any) -> str:
    return graph.add("Div", first, second)


def _reshape(graph: Graph, shape: list[int], maps: Slot, *_: Any) -> str:
    return graph.name(maps) if list(maps.shape) == shape else graph.add("Reshape", maps, shape)


def _reordering(reorder: Callable[..., torch.Tensor]) -> Writer:
    def writer(graph: Graph, shape: list[int], maps: Slot, *axes: Any) -> str:
        numbered = torch.empty(tuple(range(len(shape))))  # the length of each axis is its number
        return graph.add("Transpose", maps, perm=list(reorder(numbered, *axes).shape))

    return writer


def _convolve(
    graph: Graph, shape: list[int], maps: Slot, weight: Slot, bias: Any, stride: Any, pad: Any, gaps: Any, groups: int
) -> str:
    if isinstance(pad, str):
        reach = [gap * (side - 1) * (pad == "same") for gap, side in zip(_pair(gaps), weight.shape[2:], strict=True)]
        pads = [each // 2 for each in reach] + [each - each // 2 for each in reach]
    else:
        pads = _pair(pad) * 2
    return graph.add("Conv", maps, weight, bias, strides=_pair(stride), pads=pads, dilations=_pair(gaps), group=groups)


def _convolve_transposed(graph: Graph, shape: list[int], maps: Slot, weight: Slot, bias: Any, *options: Any) -> str:
    stride, pad, extra, groups, gaps = options
    geometry = {"strides": _pair(stride), "pads": _pair(pad) * 2, "output_padding": _pair(extra)}
    return graph.add("ConvTranspose", maps, weight, bias, dilations=_pair(gaps), group=groups, **geometry)


def _linear(graph: Graph, shape: list[int], rows: Slot, weight: Slot, bias: Any) -> str:
    product = graph.add("MatMul", rows, graph.add("Transpose", weight))
    return graph.add("Add", product, bias) if bias else product


def _attend(graph: Graph, shape: list[int], query: Slot, key: Slot, value: Slot, *options: Any) -> str:
    mask, rate, is_causal, scale, is_grouped = options
    _require(not (mask or rate or is_causal or is_grouped))
    scaled = graph.add("Mul", query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = graph.add("MatMul", scaled, _WRITERS["transpose"](graph, shape, key, -1, -2))
    return graph.add("MatMul", graph.add("Softmax", scores, axis=-1), value)


def _batch_norm(graph: Graph, shape: list[int], maps: Slot, *options: Any) -> str:
    weight, bias, mean, variance, training, _, eps, _ = options
    _require(weight and bias and not training)
    return graph.add("BatchNormalization", maps, weight, bias, mean, variance, epsilon=eps)


def _layer_norm(
    graph: Graph, shape: list[int], rows: Slot, over: Any, weight: Any, bias: Any, eps: float, _: Any
) -> str:
    return graph.add("LayerNormalization", rows, weight or torch.ones(over), bias, axis=-len(over), epsilon=eps)


def _group_norm(graph: Graph, shape: list[int], maps: Slot, groups: int, *options: Any) -> str:
    weight, bias, eps, _ = options
    grouped = graph.add("Reshape", maps, [shape[0], groups, -1])
    normed = graph.add("InstanceNormalization", grouped, torch.ones(groups), torch.zeros(groups), epsilon=eps)
    result = graph.add("Reshape", normed, shape)
    for kind, values in (("Mul", weight), ("Add", bias)):
        if values:
            result = graph.add(kind, result, graph.add("Reshape", values, [-1, *[1] * (len(shape) - 2)]))
    return result


def _max_pool(graph: Graph, shape: list[int], maps: Slot, size: Any, stride: Any, pad: Any, gaps: Any, up: bool) -> str:
    return graph.add("MaxPool", maps, dilations=_pair(gaps), **_window(size, stride, pad, up))


def _average_pool(graph: Graph, shape: list[int], maps: Slot, *options: Any) -> str:
    *window, counts_padding, divisor = options
    _require(divisor is None)
    return graph.add("AveragePool", maps, count_include_pad=int(counts_padding), **_window(*window))


def _window(size: Any, stride: Any, pad: Any, rounds_up: bool) -> dict[str, Any]:
    strides = _pair(stride or size)
    return {"kernel_shape": _pair(size), "strides": strides, "pads": _pair(pad) * 2, "ceil_mode": int(rounds_up)}


def _adaptive_pool(graph: Graph, shape: list[int], maps: Slot, size: Any) -> str:
    if shape[2:] == [1, 1]:
        return graph.add("GlobalAveragePool", maps)
    # Its windows may be uneven, which ONNX's pooling cannot be, but along each axis it is a matrix.
    down, across = (
        F.adaptive_avg_pool1d(torch.eye(old), new) for old, new in zip(maps.shape[2:], shape[2:], strict=True)
    )
    return graph.add("MatMul", down.T.contiguous(), graph.add("MatMul", maps, across))


def _dropout(graph: Graph, shape: list[int], maps: Slot, rate: float, training: bool) -> str:
    _require(not training)
    return graph.name(maps)


def _elu(graph: Graph, shape: list[int], maps: Slot, alpha: float, *scales: float) -> str:
    _require(scales == (1, 1))
    return graph.add("Elu", maps, alpha=float(alpha))


def _softplus(graph: Graph, shape: list[int], maps: Slot, beta: float, _: float) -> str:
    _require(beta == 1)
    return graph.add("Softplus", maps)


def _select(graph: Graph, shape: list[int], maps: Slot, axis: int, index: int) -> str:
    start = index % maps.shape[axis]
    return graph.add("Reshape", _slice(graph, shape, maps, axis, start, start + 1), shape)


def _unbind(graph: Graph, shape: list[int], maps: Slot, axis: int) -> list[str]:
    return [_select(graph, shape, maps, axis, index) for index in range(maps.shape[axis])]


def _instance_norm(graph: Graph, shape: list[int], maps: Slot, weight: Any, bias: Any, *options: Any) -> str:
    _, _, by_input, _, eps, _ = options
    _require(by_input)
    return _group_norm(graph, shape, maps, shape[1], weight, bias, eps, None)


def _reduction(kind: str) -> Writer:
    def writer(graph: Graph, shape: list[int], maps: Slot, axes: Any, keep: bool, dtype: Any) -> str:
        if kind == "ReduceMean" and len(maps.shape) == 4 and shape == [*maps.shape[:2], 1, 1]:
            return graph.add("GlobalAveragePool", maps)  # which stays in the layout of the convolutions
        return graph.add(kind, maps, axes, keepdims=int(keep))

    return writer


def _resize(graph: Graph, shape: list[int], maps: Slot, factors: Any, **attributes: Any) -> str:
    if not factors and all(new % old == 0 for new, old in zip(shape, maps.shape, strict=True)):
        factors = [new // old for new, old in zip(shape[2:], maps.shape[2:], strict=True)]  # a faster kernel
    target = [torch.tensor([1, 1, *factors])] if factors else [None, shape]
    return graph.add("Resize", maps, None, *target, **attributes)


def _interpolation(mode: str) -> Writer:
    def writer(graph: Graph, shape: list[int], maps: Slot, size: Any, corners: bool, factors: Any) -> str:
        if corners:
            return graph.add(
                "Resize", maps, None, None, shape, mode=mode, coordinate_transformation_mode="align_corners"
            )
        return _resize(graph, shape, maps, factors, mode=mode)

    return writer


def _nearest(graph: Graph, shape: list[int], maps: Slot, size: Any, factors: Any) -> str:
    return _resize(graph, shape, maps, factors, nearest_mode="floor", coordinate_transformation_mode="asymmetric")


def _pad(graph: Graph, shape: list[int], maps: Slot, amounts: Any, mode: str, value: float | None) -> str:
    axes = [-1 - axis for axis in range(len(amounts) // 2)]
    mode = {"replicate": "edge", "circular": "wrap"}.get(mode, mode)
    return graph.add("Pad", maps, [*amounts[::2], *amounts[1::2]], value, axes, mode=mode)


def _slice(graph: Graph, shape: list[int], maps: Slot, axis: int, start: Any, end: Any, step: int = 1) -> str:
    return graph.add("Slice", maps, [start or 0], [maps.shape[axis] if end is None else end], [axis], [step])


def _split(graph: Graph, shape: list[int], maps: Slot, sizes: Any, axis: int) -> list[str]:
    length = maps.shape[axis]
    starts = [0, *accumulate(sizes[:-1])] if isinstance(sizes, Sequence) else range(0, length, shape[axis])
    return [_slice(graph, shape, maps, axis, *ends) for ends in zip(starts, [*starts[1:], length], strict=True)]


def _stack(graph: Graph, shape: list[int], parts: Sequence[Slot], axis: int) -> str:
    return graph.add("Concat", *(graph.add("Unsqueeze", part, [axis]) for part in parts), axis=axis)


_SAME_VALUES = ("clone", "contiguous", "detach", "alias", "to", "view", "reshape", "flatten", "unflatten")
_WRITERS: dict[str, Writer] = {
    **dict.fromkeys((*_SAME_VALUES, "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("dropout", "feature_dropout"), _dropout),
    "abs": _direct("Abs"),
    "adaptive_avg_pool2d": _adaptive_pool,
    "add": _sum("Add"),
    "avg_pool2d": _average_pool,
    "batch_norm": _batch_norm,
    "cat": lambda graph, shape, parts, axis: graph.add("Concat", *parts, axis=axis),
    "chunk": _split,
    "clamp": _direct("Clip"),
    "conv2d": _convolve,
    "conv_transpose2d": _convolve_transposed,
    "div": _divide,
    "elu": _elu,
    "exp": _direct("Exp"),
    "expand": lambda graph, shape, maps, *_: graph.add("Expand", maps, shape),
    "gelu": lambda graph, shape, maps, kind: graph.add("Gelu", maps, approximate=kind),
    "group_norm": _group_norm,
    "hardsigmoid": _direct("HardSigmoid", alpha=1 / 6),
    "hardswish": _direct("HardSwish"),
    "hardtanh": _direct("Clip"),
    "instance_norm": _instance_norm,
    "layer_norm": _layer_norm,
    "leaky_relu": lambda graph, shape, maps, slope: graph.add("LeakyRelu", maps, alpha=float(slope)),
    "linear": _linear,
    "log": _direct("Log"),
    "log_softmax": lambda graph, shape, maps, axis, dtype: graph.add("LogSoftmax", maps, axis=axis),
    "matmul": _direct("MatMul"),
    "max_pool2d": _max_pool,
    "mean": _reduction("ReduceMean"),
    "movedim": _reordering(torch.movedim),
    "mul": _direct("Mul"),
    "neg": _direct("Neg"),
    "pad": _pad,
    "permute": _reordering(torch.permute),
    "pow": _direct("Pow"),
    "relu": _direct("Relu"),
    "relu6": lambda graph, shape, maps: graph.add("Clip", maps, 0, 6),
    "scaled_dot_product_attention": _attend,
    "select": _select,
    "sigmoid": _direct("Sigmoid"),
    "silu": lambda graph, shape, maps: graph.add("Mul", maps, graph.add("Sigmoid", maps)),
    "slice": _slice,
    "softmax": lambda graph, shape, maps, axis, dtype: graph.add("Softmax", maps, axis=axis),
    "softplus": _softplus,
    "split": _split,
    "split_with_sizes": _split,
    "sqrt": _direct("Sqrt"),
    "square": lambda graph, shape, maps: graph.add("Mul", maps, maps),
    "stack": _stack,
    "sub": _sum("Sub"),
    "sum": _reduction("ReduceSum"),
    "tanh": _direct("Tanh"),
    "transpose": _reordering(torch.transpose),
    "unbind": _unbind,
    "upsample_bicubic2d": _interpolation("cubic"),
    "upsample_bilinear2d": _interpolation("linear"),
    "upsample_nearest2d": _nearest,
}
