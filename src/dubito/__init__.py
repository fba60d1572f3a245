"""Where a vision model is wrong and what it has never seen, at about the cost of one forward pass."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dubito.core.batches import Batch as Batch
    from dubito.core.errors import DubitoError as DubitoError
    from dubito.core.objects import ObjectPrediction as ObjectPrediction
    from dubito.core.prediction import ClassPrediction as ClassPrediction
    from dubito.core.prediction import Prediction as Prediction
    from dubito.core.prediction import RegressionPrediction as RegressionPrediction
    from dubito.evaluation.evaluate import evaluate as evaluate
    from dubito.exporting.export import export as export
    from dubito.predictor.loading import load as load
    from dubito.predictor.predictor import Predictor as Predictor
    from dubito.predictor.wrap import wrap as wrap
    from dubito.tasks.multilabel import MultiLabelPrediction as MultiLabelPrediction
    from dubito.training.train import train as train
    from dubito.video.smoothing import Smoothing as Smoothing

# Names are imported on first use, so that the command line answers without waiting for torch.
_MODULES = {
    "Batch": "core.batches",
    "ClassPrediction": "core.prediction",
    "DubitoError": "core.errors",
    "MultiLabelPrediction": "tasks.multilabel",
    "ObjectPrediction": "core.objects",
    "Prediction": "core.prediction",
    "Predictor": "predictor.predictor",
    "RegressionPrediction": "core.prediction",
    "Smoothing": "video.smoothing",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "load": "predictor.loading",
    "train": "training.train",
    "wrap": "predictor.wrap",
}
__all__ = [*_MODULES]


def __getattr__(name: str) -> Any:
    if name in ("nn", "optim", "models", "objects", "mcmc", "neural_processes"):
        return import_module(f"dubito.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'dubito' has no attribute {name!r}")
    return getattr(import_module(f"dubito.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
