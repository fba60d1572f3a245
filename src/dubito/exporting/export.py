"""``dubito.export``."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from dubito.core.errors import DubitoError, needs
from dubito.core.files import check_writable, replacing
from dubito.engines.onnx_graphs import to_onnx
from dubito.engines.onnx_process import Unconvertible
from dubito.engines.plain import PlainEngine
from dubito.engines.trace import Untraceable
from dubito.exporting.intake import Intake, intake_of
from dubito.exporting.recording import named_outputs, recorded
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import on_device

_MODEL_FILES = (".py", ".json", ".safetensors", ".pt", ".pth", ".th", ".ckpt", ".bin", ".tar")


@dataclass(frozen=True)
class CheckedGraph:
    data: bytes
    outputs: list[str]
    intake: Intake

    def write(self, path: Path) -> None:
        with replacing(path) as partial:
            partial.write_bytes(self.data)


def export(
    predictor: Predictor,
    path: str | PathLike[str],
    *,
    size: Sequence[int] | None = None,
    batch_size: int = 1,
    seed: int = 0,
    preprocess: bool = False,
    pixel_type: str | None = None,
    example: Tensor | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write one ONNX graph of the predictor with the noise of ``seed``, and return its outputs' names.

    It takes the normalised tensor that ``predictor(images)`` takes, and resizes one that is not of the working size.

    Args:
        size: Fixes the (H, W) of that tensor. With ``preprocess``, it is needed only where the predictor has no one
            working size.
        preprocess: Take (B, H, W, 3) RGB bytes of any size, and give what ``predictor.predict`` gives.
        pixel_type: Take such pixels as ``"uint16"``, ``"int16"`` or ``"float32"``, in the predictor's ``pixel_range``.
        example: An input to take the shape from and to check on, in place of ``size`` and ``batch_size``.
        overwrite: Replace a file that is at ``path`` already.
    """
    path = Path(path)
    _check_place(path, overwrite)
    graph = checked_graph(predictor, size, batch_size, seed, pixel_type or ("uint8" if preprocess else None), example)
    _check_place(path, overwrite)  # that took a while
    graph.write(path)
    return graph.outputs


def _check_place(path: Path, overwrite: bool) -> None:
    check_writable(path, "file")
    if path.exists() and path.suffix.lower() in _MODEL_FILES:  # a predictor does not know where it came from
        raise DubitoError(f"{path} may be a model's weights or code; give a name such as model.onnx.")
    if path.exists() and not overwrite:
        raise DubitoError(f"{path} already exists; give another file name, or overwrite=True to replace it.")


def checked_graph(
    predictor: Predictor,
    size: Sequence[int] | None,
    batch_size: int,
    seed: int,
    pixel_type: str | None,
    example: Tensor | None = None,
) -> CheckedGraph:
    if predictor.task.finds_objects:
        raise DubitoError("Matching objects between draws is no fixed graph, so it cannot be exported; use PyTorch.")
    if predictor.dtype != torch.float32:
        raise DubitoError(f"The model's weights are {predictor.dtype}; export needs float32, so call model.float().")
    with needs("onnxruntime", "Export"):
        from dubito.exporting.check import check_opening, check_outputs, session_of
    with needs("onnx", "Export"):
        from dubito.exporting.resizing import filled, join, opening

    intake = intake_of(predictor, size, batch_size, pixel_type, example)
    # The graph comes from the fast path's tape, so only the plain loop is an independent check.
    predictor = predictor.variant(model=on_device(predictor.model, "cpu"), precision="float32", engine=PlainEngine())
    if predictor.posterior.learned is not None:
        predictor.take_learned(predictor.posterior.learned)
    if predictor.tiles_for(torch.empty(intake.shape, device="meta")):
        raise DubitoError("An input of that size is cut into tiles, which is no single graph; give a tile's size.")
    # It is checked on another input than it was traced on, which shows any value that was baked in.
    images, traced_on = intake.random_input(intake.size, 0)
    if example is not None:
        images = example.detach().to("cpu", images.dtype)
    else:
        images = intake.random_input([*intake.other_sizes(), intake.size][0], 1)[0]
    # This call also settles the padding and the sites.
    names = list(named_outputs(predictor(intake.for_model(traced_on), seed=seed, samples=1)))
    try:
        model = filled(*to_onnx(recorded(predictor, intake.for_model, seed, traced_on)), names)
    except Untraceable as obstacle:
        raise DubitoError(
            f"One graph cannot stand for this model, because {obstacle}; rewrite that part with tensor operations "
            "such as torch.where, or use PyTorch."
        ) from obstacle
    except Unconvertible as obstacle:
        raise DubitoError(
            f"The model cannot be written as ONNX ({obstacle}); replace that operation, or use PyTorch."
        ) from obstacle
    first = opening(intake, model)
    scale = session_of(first.SerializeToString())
    check_opening(scale, intake)
    expected = predictor(intake.for_model(scale(images)[0]), seed=seed)
    join(first, model, intake, expected)
    if predictor.class_names:
        model.metadata_props.add(key="class_names", value=json.dumps(list(predictor.class_names)))
    data = model.SerializeToString()
    if intake.resizes:
        expected = expected.resized(expected.size_for(images.shape[1:3] if pixel_type else images.shape[2:]))
    check_outputs(session_of(data)(images), named_outputs(expected))
    return CheckedGraph(data, names, intake)
