"""Comparing a written graph with the predictor."""

from collections.abc import Mapping
from pathlib import Path

import onnxruntime
import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line

_TOLERANCE = 1e-3
# Where two classes nearly tie, rounding picks the label, and with it what the risk reads.
_FOLLOW_TIES, _TIED_SHARE = ("labels", "risk"), 0.01


def check_graph(path: Path, images: Tensor, expected: Mapping[str, Tensor]) -> None:
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        outputs = session.run(list(expected), {"images": images.numpy()})
    except Exception as error:  # its errors share no base
        raise DubitoError(
            f"ONNX Runtime cannot run the graph ({first_line(error)[:200]}); replace that operation, or use PyTorch."
        ) from error
    for (name, wanted), found in zip(expected.items(), map(torch.from_numpy, outputs), strict=True):
        if found.shape != wanted.shape or _share_wrong(found, wanted) > _TIED_SHARE * (name in _FOLLOW_TIES):
            raise DubitoError(
                f"The graph's {name} did not match PyTorch's, so nothing was written; check whether the model reads "
                "tensors outside PyTorch or keeps state between calls."
            )


def _share_wrong(found: Tensor, wanted: Tensor) -> float:
    limit = _TOLERANCE * float(wanted.abs().max()) + 1e-5 if wanted.is_floating_point() else 0
    return 1 - float(((found - wanted).abs() <= limit).double().mean())
