"""The architectures that ``dubito train`` makes."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError
from dubito.data.preprocess import Preprocess
from dubito.models import ARCHITECTURES, VAE, Classifier, EmbeddingFPN, GaussianYOLO, SmallConvNet


def hints(model: nn.Module) -> Hints:
    if type(model) not in ARCHITECTURES.values():
        return Hints()
    if isinstance(model, VAE):
        preprocess = Preprocess(model.shape[1:], (0.0,) * model.shape[0], (1.0,) * model.shape[0])
        return Hints("regression", preprocess, outputs="mean_log_var", method="latent")
    if isinstance(model, GaussianYOLO):
        return Hints("detection")
    if isinstance(model, EmbeddingFPN):
        return Hints("instances", outputs="embeddings", method="concrete")
    return Hints(task="classification" if isinstance(model, (Classifier, SmallConvNet)) else "segmentation")


def configs(model: Any) -> Iterable[dict[str, Any]]:
    names = [name for name, architecture in ARCHITECTURES.items() if architecture is type(model)]
    return [{"name": name, **vars(model)["config"]} for name in names]


def build(config: dict[str, Any]) -> nn.Module:
    if "pretrained" in config or ":" in str(config.get("encoder", "")).partition("{")[0]:
        raise DubitoError("it would be fetched from elsewhere")
    return ARCHITECTURES[config["name"]](**{name: value for name, value in config.items() if name != "name"})
