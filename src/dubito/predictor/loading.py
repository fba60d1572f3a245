"""From a model's name to a predictor."""

import runpy
import sys
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dubito import adapters, models
from dubito.adapters.base import Hints
from dubito.checkpoints.folder import MANIFEST
from dubito.checkpoints.weights import load_weights, read_weights
from dubito.core.errors import DubitoError, first_line
from dubito.core.seeds import borrowed_generators
from dubito.predictor.predictor import Predictor
from dubito.predictor.saving import restore, settings_of
from dubito.predictor.wrap import wrap

_BUNDLED = {"street": Path(models.__file__).parent / "street"}
_PUBLISHED = "model.safetensors"  # as save_pretrained names it
_LIBRARIES = {"timm": "timm", "hf": "transformers", "torchvision": "torchvision", "smp": "segmentation_models_pytorch"}


def load(
    name: str | PathLike[str] | Sequence[str | PathLike[str]],
    model: nn.Module | Sequence[nn.Module] | None = None,
    *,
    weights: str | PathLike[str] | None = None,
    num_classes: int | None = None,
    **options: Any,
) -> Predictor:
    """Open a predictor by name.

    Args:
        name: ``"street"``, a saved folder, ``"timm:NAME"``, ``"hf:REPO"``, ``"torchvision:NAME"``,
            ``"smp:ARCHITECTURE/ENCODER"`` or ``"file.py:function"``. Only the last runs code of yours. A list of names
            is the ensemble of their models.
        model: For a saved folder whose architecture dubito cannot build. The weights go into a copy of it.
        weights: A state dict file, or a saved folder, in place of the named model's own weights.
        num_classes: The size of a library model's head, where ``weights`` were trained for other classes.
        options: Those of ``wrap``. They replace what was saved.
    """
    if isinstance(name, (list, tuple)):
        return _ensemble(
            [load(each, model, weights=weights, num_classes=num_classes, **_of_members(options)) for each in name],
            options,
        )
    text = str(name)
    folder = _BUNDLED.get(name) if isinstance(name, str) else None
    if folder or Path(text).is_dir() or ":" not in text:
        if not folder and not Path(text).is_dir():
            raise DubitoError(
                f"{text!r} is no saved folder or model name; use street, a saved folder, timm:NAME, hf:REPO, "
                "torchvision:NAME, smp:ARCHITECTURE/ENCODER or file.py:function."
            )
        if weights is not None or num_classes is not None:
            raise DubitoError(f"{text} has its own weights and classes; leave those options out.")
        return restore(folder or Path(text), model, options)
    if num_classes is not None and weights is None:
        raise DubitoError("A number of classes needs weights that were trained for it; give those too.")
    with borrowed_generators(torch.device("cpu")):
        model, hints = _create(text, weights is None, num_classes)
    if weights is not None and (Path(weights) / _PUBLISHED).is_file() and not (Path(weights) / MANIFEST).exists():
        weights = Path(weights) / _PUBLISHED
    if weights is not None and Path(weights).is_dir():
        return restore(Path(weights), model, options)
    if weights is not None:
        load_weights(model, read_weights(Path(weights)), Path(weights))
    return wrap(model.eval(), hints=hints, **options)


def _of_members(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name != "samples"} | {"method": "none"}


def _ensemble(members: Sequence[Predictor], options: dict[str, Any]) -> Predictor:
    first = members[0]
    for number, each in enumerate(members, 1):
        if (settings := settings_of(each.unfitted())) != (expected := settings_of(first.unfitted())):
            part = next(part for part in settings if settings[part] != expected[part])
            raise DubitoError(f"Models 1 and {number} of the ensemble differ in their {part}; give models that agree.")
    own: dict[str, Any] = {"class_names": first.class_names, "palette": first.palette, "precision": first.precision}
    own |= {"tile": first.tile, "size": first.preprocess.size} if first.tile else {}
    own |= {"task": first.task.name, **settings_of(first)["task"]["options"]}
    hints = Hints(first.task.name, first.preprocess, label_numbering=first.label_numbering)
    return wrap([each.model for each in members], hints=hints, **own | options)


def _create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints | None]:
    prefix, _, rest = name.partition(":")
    file, _, function = name.rpartition(":")
    if prefix not in _LIBRARIES and not file.endswith(".py"):
        raise DubitoError(f"{name!r} has an unknown prefix; use timm:, hf:, torchvision:, smp: or file.py:function.")
    try:
        if prefix in _LIBRARIES:
            return adapters.adapter(_LIBRARIES[prefix]).create(rest, pretrained, num_classes)
        return _from_file(Path(file), function), None
    except DubitoError:
        raise
    except Exception as error:
        advice = "check the name and the connection, or give weights" if prefix in _LIBRARIES else "fix that file"
        raise DubitoError(f"Cannot create {name} ({type(error).__name__}: {first_line(error)}); {advice}.") from error


def _from_file(file: Path, function: str) -> nn.Module:
    if not file.is_file():
        raise DubitoError(f"There is no file {file}; check the path before the colon.")
    # As when it is run as a script, the file may import its neighbours.
    sys.path.insert(0, str(file.resolve().parent))
    namespace = runpy.run_path(str(file), run_name=f"dubito_user_{file.stem}")
    if not callable(namespace.get(function)):
        raise DubitoError(f"{file} defines no function {function!r}; name one that returns the model.")
    model = namespace[function]()
    if not isinstance(model, nn.Module):
        raise DubitoError(f"{file}:{function} returned a {type(model).__name__}; it must return a torch.nn.Module.")
    return model
