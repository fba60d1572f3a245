"""From a model's name to a predictor."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from dubito import adapters, models
from dubito.adapters.base import Hints
from dubito.calibration.seen import joined
from dubito.checkpoints.folder import MANIFEST
from dubito.checkpoints.weights import load_weights, published_weights, read_weights
from dubito.core.errors import DubitoError, first_line
from dubito.core.names import unwrapped
from dubito.core.seeds import forked_global_generator, seeded
from dubito.predictor.model_files import model_from
from dubito.predictor.predictor import Predictor
from dubito.predictor.restoring import restore
from dubito.predictor.saving import settings_of
from dubito.predictor.wrap import eager_copy, plain_module, wrap

_BUNDLED = {"street": Path(models.__file__).parent / "street"}
_LIBRARIES = {"timm": "timm", "hf": "transformers", "torchvision": "torchvision", "smp": "segmentation_models_pytorch"}
Name = str | PathLike[str]


def load(
    name: Name | Sequence[Name] | nn.Module,
    model: nn.Module | Sequence[nn.Module] | None = None,
    *,
    weights: Name | None = None,
    num_classes: int | None = None,
    fitted: bool = True,
    observer: bool | None = None,
    **options: Any,
) -> Predictor:
    """Open a predictor by name.

    Args:
        name: ``"street"``, a saved folder, a folder from ``save_pretrained``, ``"timm:NAME"``, ``"hf:REPO"``,
            ``"torchvision:NAME"``, ``"smp:ARCHITECTURE/ENCODER"`` or ``"file.py:function"``. Only the last runs code of
            yours. A list of names is the ensemble of their models. A model itself will do too, with ``weights``.
        model: For a folder whose architecture dubito cannot build. The weights go into a copy of it.
        weights: A checkpoint, a saved folder or a folder from ``save_pretrained``, in place of the named model's own
            weights. ``"FILE:KEY"`` picks one of several sets in a checkpoint.
        num_classes: The size of a library model's head, where ``weights`` were trained for other classes.
        fitted: Without it, a saved folder gives its weights and settings but nothing that was fitted.
        observer: Whether the observer runs, if it was fitted with one. False gives the one-pass form. By default it is
            as it was saved, which for ``street`` is off.
        options: Those of ``wrap``. They replace what was saved.
    """
    if observer not in (None, True, False):
        raise DubitoError(f"observer is {observer!r}; load takes True or False, and fit takes the name of an encoder.")
    predictor = _opened(name, model, weights, num_classes, fitted, options)
    predictor = predictor if observer is None else predictor.with_observer(observer)
    if predictor.observer and predictor.observer.is_on:
        predictor.observer.teacher.encoder.module(predictor.device)  # a failed download shows now, not for each input
    return predictor


def _opened(
    name: Name | Sequence[Name] | nn.Module,
    model: nn.Module | Sequence[nn.Module] | None,
    weights: Name | None,
    num_classes: int | None,
    fitted: bool,
    options: dict[str, Any],
) -> Predictor:
    if isinstance(name, (list, tuple)):
        given: dict[str, Any] = {"weights": weights, "num_classes": num_classes, "fitted": False} | _of_members(options)
        return _ensemble([load(each, model, **given) for each in name], options)
    if isinstance(name, nn.Module):
        return wrap(name, **options) if weights is None else _opened(weights, name, None, None, fitted, options)
    text = str(name)
    path = _BUNDLED.get(name, Path(text)) if isinstance(name, str) else Path(text)
    if path.is_dir() or (model is not None and not _is_model_name(text)):
        if weights is not None or num_classes is not None:
            raise DubitoError(f"{text} has its own weights and classes; leave those options out.")
        if _is_saved(path):
            return restore(path, model, options, fitted)
        return _filled(_model_of(path) if model is None else eager_copy(plain_module(model)), None, path, options)
    if not _is_model_name(text):
        raise DubitoError(
            f"{text!r} is no saved folder or model name; use street, a saved folder, timm:NAME, hf:REPO, "
            "torchvision:NAME, smp:ARCHITECTURE/ENCODER or file.py:function"
            + (", and give this file as its weights." if path.is_file() else ".")
        )
    if model is not None:
        raise DubitoError(f"{text} names a model, and model= gives another; leave one out.")
    if weights is None:
        if num_classes is not None:
            raise DubitoError("A number of classes needs weights that were trained for it; give those too.")
        model, hints = _create(text, True, None)
        return wrap(model.eval(), hints=hints, **options)
    source, prefix = Path(weights), text.partition(":")[0]
    if prefix in _LIBRARIES and not _is_saved(source) and adapters.library_of_folder(source) == _LIBRARIES[prefix]:
        return _filled(_model_of(source), None, source, options, published_as=text)
    model, hints = _create(text, False, num_classes)
    return restore(source, model, options, fitted) if _is_saved(source) else _filled(model, hints, source, options)


def _is_model_name(text: str) -> bool:
    return text.partition(":")[0] in _LIBRARIES or text.rpartition(":")[0].endswith(".py")


def _is_saved(path: Path) -> bool:
    """A folder without a library's weights counts too, so that its error is that of a saved folder."""
    return (path / MANIFEST).exists() or (path.is_dir() and not published_weights(path))


def _model_of(folder: Path) -> nn.Module:
    """The architecture that a folder from ``save_pretrained`` describes."""
    if (library := adapters.library_of_folder(folder)) is None:
        raise DubitoError(
            f"{folder} has weights, but no config.json of transformers, timm or smp; name the architecture, as in "
            f"--model file.py:function --weights {folder} (model= in Python)."
        )
    with _creating(str(folder), "check its config.json"):
        return adapters.adapter(library).create_like(folder)


def _filled(
    model: nn.Module, hints: Hints | None, weights: Path, options: dict[str, Any], published_as: str = ""
) -> Predictor:
    """``model`` is our own. ``published_as`` is the name of the model that ``weights`` were trained from."""
    load_weights(model, read_weights(weights), weights, partial(adapters.converted, model))
    if weights.is_dir():
        if published_as.startswith("hf:"):  # its processor serves, unless the folder has one
            model.config.name_or_path = published_as.removeprefix("hf:")  # type: ignore[union-attr]
        with _creating(str(weights), "check its config.json"):
            adapters.take_config(model, weights)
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
    ensemble = wrap([each.model for each in members], hints=hints, **own | options)
    ensemble.trained_on = joined(each.trained_on for each in members)
    return ensemble


def _create(name: str, pretrained: bool, num_classes: int | None) -> tuple[nn.Module, Hints | None]:
    prefix, _, rest = name.partition(":")
    if prefix in _LIBRARIES:
        with _creating(name, "check the name and the connection, or give weights"):
            return adapters.adapter(_LIBRARIES[prefix]).create(rest, pretrained, num_classes)
    file, _, function = name.rpartition(":")
    with _creating(name, "fix that file", forked_global_generator()):
        return unwrapped(model_from(Path(file), function)), None


@contextmanager
def _creating(name: str, advice: str, randomness: AbstractContextManager[None] | None = None) -> Iterator[None]:
    try:
        with randomness or seeded():
            yield
    except DubitoError:
        raise
    except Exception as error:
        raise DubitoError(f"Cannot create {name} ({type(error).__name__}: {first_line(error)}); {advice}.") from error
