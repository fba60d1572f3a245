"""Comparing a graph in ONNX Runtime with what Python computes."""

from collections.abc import Callable, Mapping

import onnxruntime
import torch
from torch import Tensor

from dubito.core.errors import DubitoError, first_line
from dubito.exporting.intake import Intake

Session = Callable[[Tensor], list[Tensor]]

_TOLERANCE = 1e-3
# Where two classes nearly tie, rounding picks the label, and with it what the risk reads.
_FOLLOW_TIES, _TIED_SHARE = ("labels", "risk"), 0.01
_GREY_LEVELS = 3.5 / 255  # libraries round the weights of a filter differently


def session_of(graph: bytes) -> Session:
    def run(images: Tensor) -> list[Tensor]:
        try:
            session = onnxruntime.InferenceSession(graph, providers=["CPUExecutionProvider"])
            return list(map(torch.from_numpy, session.run(None, {"images": images.contiguous().numpy()})))
        except Exception as error:  # its errors share no base
            raise DubitoError(
                f"ONNX Runtime cannot run the graph ({first_line(error)[:200]}); replace that operation, or use "
                "PyTorch."
            ) from error

    return run


def check_opening(opening: Session, intake: Intake) -> None:
    limit = _GREY_LEVELS if intake.pixel_type else _GREY_LEVELS / min(intake.preprocess.std)
    for size in (intake.size, *intake.other_sizes()):
        images, wanted = intake.random_input(size, 2)
        if not (opening(images)[0] - wanted).abs().max() <= limit:
            raise DubitoError(
                f"ONNX Runtime {onnxruntime.__version__} does not resize as PyTorch does, so nothing was written; "
                "upgrade it."
            )


def check_outputs(outputs: list[Tensor], expected: Mapping[str, Tensor]) -> None:
    for (name, wanted), found in zip(expected.items(), outputs, strict=True):
        if not (found.isfinite().all() and wanted.isfinite().all()):
            raise DubitoError(
                f"{name} holds NaN or infinity, so nothing was written; check the weights, or give a real input as "
                "example=."
            )
        if found.shape != wanted.shape or _share_wrong(found, wanted) > _TIED_SHARE * (name in _FOLLOW_TIES):
            raise DubitoError(
                f"The graph's {name} did not match PyTorch's, so nothing was written; check whether the model reads "
                "tensors outside PyTorch or keeps state between calls."
            )


def _share_wrong(found: Tensor, wanted: Tensor) -> float:
    if not wanted.is_floating_point():
        return float((found != wanted).double().mean())
    limit = _TOLERANCE * float(wanted.abs().max()) + 1e-5
    return float(((found - wanted).abs() > limit).double().mean())
