"""``dubito.export``."""

import json
from collections.abc import Sequence
from importlib.util import find_spec
from os import PathLike
from pathlib import Path

import torch
from torch import Tensor

from dubito.core.errors import DubitoError
from dubito.core.files import replacing
from dubito.core.seeds import generator
from dubito.exporting.check import check_graph
from dubito.exporting.pipeline import Pipeline, named_outputs
from dubito.predictor.predictor import Predictor
from dubito.predictor.wrap import on_device
from dubito.runners.trace import Untraceable
from dubito.tasks.objects import ObjectTask


def export(
    predictor: Predictor,
    path: str | PathLike[str],
    *,
    size: Sequence[int] | None = None,
    batch_size: int = 1,
    seed: int = 0,
    preprocess: bool = False,
    example: Tensor | None = None,
    overwrite: bool = False,
) -> list[str]:
    """Write one ONNX graph that gives what ``predictor(images, seed=seed)`` gives, and return its outputs' names.

    Args:
        size: The (H, W) of the input; by default the predictor's working size.
        preprocess: Take (B, H, W, 3) RGB bytes, and scale and normalise them in the graph.
        example: An input to take the shape from and to check on, in place of ``size`` and ``batch_size``.
        overwrite: Replace a file that is at ``path`` already.
    """
    path = Path(path)
    if path.is_dir() or (path.exists() and not overwrite):
        raise DubitoError(f"{path} already exists; give another file name, or overwrite=True to replace a file.")
    if isinstance(predictor.task, ObjectTask):
        raise DubitoError("Matching objects between draws is no fixed graph, so it cannot be exported; use PyTorch.")
    if predictor.dtype != torch.float32:
        raise DubitoError(f"The model's weights are {predictor.dtype}; export needs float32, so call model.float().")
    if not find_spec("onnxscript"):
        raise DubitoError("Export needs a package that is missing; run: pip install onnxscript")
    from dubito.exporting.convert import converted

    predictor = predictor.variant(
        model=on_device(predictor.model, "cpu"), precision="float32", runner=type(predictor.runner)()
    )

    def prepare(images: Tensor) -> Tensor:
        return predictor.preprocess.normalise(images.permute(0, 3, 1, 2).float() / 255) if preprocess else images

    shape = _shape(predictor, size, batch_size, preprocess) if example is None else example.shape
    if predictor.tiles_for(prepare(torch.empty(shape, device="meta"))):
        raise DubitoError("An input of that size is cut into tiles, which is no single graph; give a tile's size.")
    # The graph is checked on another input than it was traced on, which shows any value that was baked in.
    traced_on = _random(shape, preprocess, 0)
    checked_on = _random(shape, preprocess, 1) if example is None else example.detach().to("cpu", traced_on.dtype)
    expected = named_outputs(predictor(prepare(checked_on), seed=seed))
    try:
        pipeline = Pipeline(predictor, prepare, seed, traced_on)
    except Untraceable as obstacle:
        raise DubitoError(
            f"One graph cannot stand for this model, because {obstacle}; rewrite that part with tensor operations "
            "such as torch.where, or use PyTorch."
        ) from obstacle
    model = converted(pipeline, traced_on, list(expected))
    if predictor.class_names:
        model.metadata_props.add(key="class_names", value=json.dumps(list(predictor.class_names)))
    with replacing(path) as partial:
        partial.write_bytes(model.SerializeToString())
        check_graph(partial, checked_on, expected)
    return list(expected)


def _shape(predictor: Predictor, size: Sequence[int] | None, batch_size: int, as_bytes: bool) -> Sequence[int]:
    own = None if predictor.preprocess.keep_aspect else predictor.preprocess.size  # else it is only a limit
    size = predictor.tile or own if size is None else size
    if size is None:
        raise DubitoError("The model has no working size of its own; give a size such as 360x480.")
    if not isinstance(size, Sequence) or not all(isinstance(n, int) and n > 0 for n in (batch_size, *size)):
        raise DubitoError(f"size is {size!r} and batch_size {batch_size!r}; give (height, width) and a count above 0.")
    return (batch_size, *size, 3) if as_bytes else (batch_size, len(predictor.preprocess.mean), *size)


def _random(shape: Sequence[int], as_bytes: bool, seed: int) -> Tensor:
    rng = generator(seed)
    return torch.from_numpy(
        rng.integers(256, size=shape, dtype="uint8") if as_bytes else rng.standard_normal(shape, "f")
    )
