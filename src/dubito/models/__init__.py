"""Architectures that dubito trains, and the bundled weights.

Each keeps the arguments that rebuild it in ``config``.
"""

from torch import nn

from dubito.models.classifiers import Classifier, SmallConvNet
from dubito.models.embeddings import EmbeddingFPN
from dubito.models.light_fpn import LightFPN
from dubito.models.multitask import MultiTaskFPN
from dubito.models.segnet import SegNet, SegNetBasic
from dubito.models.unet import BayesianUNet
from dubito.models.vae import VAE
from dubito.models.yolo import GaussianYOLO

__all__ = [
    "ARCHITECTURES",
    "VAE",
    "BayesianUNet",
    "Classifier",
    "EmbeddingFPN",
    "GaussianYOLO",
    "LightFPN",
    "MultiTaskFPN",
    "SegNet",
    "SegNetBasic",
    "SmallConvNet",
]

# These names are part of the saved format.
ARCHITECTURES: dict[str, type[nn.Module]] = {
    "light_fpn": LightFPN,
    "segnet": SegNet,
    "segnet_basic": SegNetBasic,
    "unet": BayesianUNet,
    "multitask_fpn": MultiTaskFPN,
    "classifier": Classifier,
    "small_cnn": SmallConvNet,
    "gaussian_yolo": GaussianYOLO,
    "embedding_fpn": EmbeddingFPN,
    "vae": VAE,
}
