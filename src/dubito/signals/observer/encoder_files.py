"""Finding an encoder's files, and building it from them. An encoder is a config and its weights, and never code."""

import json
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from dubito.core.errors import DubitoError, first_line, needs
from dubito.core.modules import any_size_options
from dubito.core.seeds import forked_global_generator

DEFAULT_ENCODER = "facebook/dinov2-small"
FILES = ("config.json", "model.safetensors")
_PINNED = {DEFAULT_ENCODER: "ed25f3a31f01632728cabb09d1542f84ab7b0056"}
_PREPROCESSOR = "preprocessor_config.json"


def repository_of(name: str) -> str:
    """For ``REPO``, ``hf:REPO``, ``timm:NAME`` or a name that timm knows."""
    if "/" in name:
        return name.removeprefix("hf:")
    import timm

    try:
        repository = timm.get_pretrained_cfg(name.removeprefix("timm:")).hf_hub_id
    except (RuntimeError, AttributeError):  # an unknown tag, or an unknown architecture
        repository = None
    if not repository:
        raise DubitoError(
            f"The observer {name!r} is no folder and no pretrained model of timm; give a repository such as "
            f"{DEFAULT_ENCODER}, a name such as timm:resnet18, or a folder from save_pretrained."
        )
    return repository


def downloaded(repository: str, revision: str | None) -> Path:
    """The folder of its files, whose name is the revision. A known revision needs the network only once."""
    from huggingface_hub import hf_hub_download

    revision = revision or _PINNED.get(repository)
    try:
        folder = Path(hf_hub_download(repository, FILES[0], revision=revision)).parent
        hf_hub_download(repository, FILES[1], revision=folder.name)
    except Exception as error:  # the hub's errors and the network's share no base
        raise DubitoError(
            f"Cannot download the observer's encoder, {repository} ({first_line(error)[:120]}); check the name and the "
            "connection. Without a network, fit with a folder that has its config.json and model.safetensors, use a "
            "predictor that was saved with encoder=True (--save-encoder), or open this one with observer=False "
            "(--no-observer)."
        ) from error
    return folder


def check_folder(folder: Path) -> None:
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        raise DubitoError(
            f"The observer's folder {folder} has no {missing[0]}; give one from save_pretrained of transformers, or "
            "from timm.models.save_for_hf with safe_serialization=True."
        )


def normalisation(folder: Path, repository: str | None) -> tuple[Sequence[float], Sequence[float]]:
    """The mean and std that the encoder was trained with. ImageNet's stand in where it names none."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError
    from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

    if of_timm := json.loads((folder / FILES[0]).read_bytes()).get("pretrained_cfg"):
        return of_timm["mean"], of_timm["std"]
    try:
        if repository:
            hf_hub_download(repository, _PREPROCESSOR, revision=folder.name)
        settings = json.loads((folder / _PREPROCESSOR).read_bytes())
    except (FileNotFoundError, EntryNotFoundError):
        settings = {}
    return settings.get("image_mean") or IMAGENET_DEFAULT_MEAN, settings.get("image_std") or IMAGENET_DEFAULT_STD


def built(folder: Path) -> nn.Module:
    """In float32 and evaluation mode. Of a model for images and text, it is the part for images."""
    try:
        with forked_global_generator():
            if architecture := json.loads((folder / FILES[0]).read_bytes()).get("architecture"):
                import timm

                model = timm.create_model(f"local-dir:{folder}", pretrained=True, **any_size_options(architecture))
            else:
                with needs("transformers", "This observer"):
                    from transformers import AutoModel
                model = AutoModel.from_pretrained(folder, trust_remote_code=False)
    except DubitoError:
        raise
    except Exception as error:
        raise DubitoError(
            f"Cannot create the observer's encoder from {folder} ({first_line(error)}); give an image encoder of timm "
            "or transformers."
        ) from error
    return getattr(model, "vision_model", model).float().eval().requires_grad_(False)
