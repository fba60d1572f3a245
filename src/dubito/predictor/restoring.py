"""A predictor from a saved folder, with those of its fitted parts that still hold."""

import json
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dubito import adapters
from dubito.adapters.base import Hints
from dubito.checkpoints.folder import damaged, read_folder
from dubito.checkpoints.state import unpacked
from dubito.checkpoints.weights import load_weights
from dubito.core.errors import DubitoError
from dubito.core.names import under
from dubito.core.protocols import Signal
from dubito.core.records import rebuilt
from dubito.core.settings import still_holds
from dubito.data.preprocess import Preprocess
from dubito.engines.hooks import FeatureHook
from dubito.nn.model_list import ModelList
from dubito.predictor.code_check import give_same_features
from dubito.predictor.predictor import Predictor
from dubito.predictor.renaming import LostName, Renaming
from dubito.predictor.saving import MODEL, settings_of
from dubito.predictor.wrap import eager_copy, plain_module, wrap
from dubito.signals import UNFITTED
from dubito.tasks import TASKS, task_name
from dubito.tasks.outputs import FIRST_THAT_FITS

_AFRESH = "or open it without what was fitted, with --unfitted (fitted=False in Python), and fit again"
_LEARNED = ("posterior", "signals", "calibration")


def restore(
    folder: Path, model: nn.Module | Sequence[nn.Module] | None, overrides: dict[str, Any], fitted: bool = True
) -> Predictor:
    """The predictor saved in ``folder``. ``overrides`` are options of ``wrap`` that replace the saved ones."""
    settings, tensors = read_folder(folder)
    try:
        settings |= {} if fitted else dict.fromkeys((*_LEARNED, "probe"))
        is_given, model = model is not None, _blank_model(folder, settings, model)
        if "label_numbering" not in settings:
            settings["label_numbering"] = adapters.hints_of(model).label_numbering
        defaults = {} if "releases" in settings else _first_defaults(settings["task"])
        settings["task"]["options"] |= defaults
        settings = _fill(model, folder, settings, tensors, overrides)
        predictor = wrap(model, **_wrap_options(settings, overrides))
        predictor.trained_on = rebuilt(settings.get("trained_on"), tensors)  # true of the weights, whatever is dropped
        signals = rebuilt(settings["signals"], tensors) or UNFITTED
        kept, kept_signals = _still_valid(settings, signals, predictor)
        unset = dict.fromkeys(defaults.keys() - overrides.keys())
        if unset and predictor.task.name == settings["task"]["name"] and not kept:
            predictor.task = replace(predictor.asked_task, **unset)  # type: ignore[type-var]
        # Code that dubito builds from changes only with a release, and the user's own at any time.
        is_fitted = kept or tuple(kept_signals) != UNFITTED
        if settings.get("probe") and ((is_given and is_fitted) or _upgrades(settings, model)):
            _check_code(predictor, folder, settings, tensors, "calibration" in kept)
        predictor.signals = kept_signals
        predictor.calibration = rebuilt(settings["calibration"], tensors) if "calibration" in kept else None
        if "posterior" in kept:
            predictor.take_learned(rebuilt(settings["posterior"], tensors))
        return predictor
    except (KeyError, TypeError, AttributeError) as error:
        raise damaged(folder, error) from error


def _first_defaults(task: dict[str, Any]) -> dict[str, Any]:
    """The options that stand for what release 0.1.0 did unasked, and which the model itself now decides."""
    options, defaults = task["options"], {}
    if options.get("outputs") == "logits" and not TASKS[task["name"]].finds_objects:
        defaults["outputs"] = "logits"
    return defaults | ({"output_key": FIRST_THAT_FITS} if options.get("output_key", "") is None else {})


def _blank_model(folder: Path, settings: dict[str, Any], given: nn.Module | Sequence[nn.Module] | None) -> nn.Module:
    if given is None and settings["architecture"] is None:
        raise DubitoError(
            f"dubito cannot build the architecture saved in {folder}; pass it with model=, or on the "
            f"command line as --model file.py:function --weights {folder}."
        )
    if given is None:
        return adapters.build(settings["architecture"])
    if isinstance(model := plain_module(given), ModelList):
        return ModelList(map(eager_copy, model))
    # One model can stand for all the members of an ensemble that was given as a list.
    options = settings["method"]["options"]
    members = settings.get("members") or (options["members"] if options.keys() == {"members"} else None)
    return ModelList(eager_copy(model) for _ in range(members)) if members else eager_copy(model)


def _fill(
    model: nn.Module, folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor], overrides: dict[str, Any]
) -> dict[str, Any]:
    """Put the weights into ``model``. Gives the settings with the names that its modules and tensors have now."""
    state = unpacked(under(MODEL, tensors), settings.get("other_state", {}))
    convert = partial(adapters.converted, model, published=settings.get("published_names"))
    try:
        prefix = load_weights(model, state, folder, convert)
    except DubitoError as error:
        if upgrades := _upgrades(settings, model):
            raise DubitoError(f"{str(error).removesuffix('.')}, or install {upgrades}, which saved it.") from error
        raise
    if state.keys() == model.state_dict().keys():
        return settings
    renaming, method = Renaming(model, state, prefix, convert), settings["method"]
    try:
        learned = {part: renaming.learned(settings.get(part)) for part in _LEARNED}
        if overrides.get("method", method["name"]) == method["name"]:
            in_use = {name: value for name, value in method["options"].items() if name not in overrides}
            method = method | {"options": method["options"] | renaming.options(method["name"], in_use)}
    except LostName as error:
        raise DubitoError(
            f"{folder} uses {error}, which the model no longer has; install "
            f"{_upgrades(settings, model) or 'the release of its library'} that saved it, {_AFRESH}, giving "
            "--where (where= in Python) if you gave it before."
        ) from error
    return settings | learned | {"method": method}


def _upgrades(settings: dict[str, Any], model: nn.Module) -> str:
    """The releases that saved the folder, where others are installed now."""
    if not settings.get("releases"):
        return ""
    now = adapters.releases_of(model)
    return " and ".join(f"{name}=={then}" for name, then in settings["releases"].items() if now.get(name, then) != then)


def _check_code(
    predictor: Predictor, folder: Path, settings: dict[str, Any], tensors: dict[str, Tensor], is_calibrated: bool
) -> None:
    task = TASKS[settings["task"]["name"]](**settings["task"]["options"])
    hooks = [hook for signal in rebuilt(settings["signals"], tensors) for hook in signal.hooks]
    probe, upgrades = rebuilt(settings["probe"], tensors), _upgrades(settings, predictor.model)
    is_same = probe.holds_for(predictor.model, task, hooks)
    if not is_same or (is_calibrated and not probe.has_rates_of(predictor)):
        raise DubitoError(
            f"The model's code has changed since {folder} was saved: the same weights now give other outputs; "
            f"go back to {upgrades or 'the code that was fitted'}, {_AFRESH}."
        )


def _still_valid(
    saved: dict[str, Any], signals: Sequence[Signal], predictor: Predictor
) -> tuple[set[str], list[Signal]]:
    """What was learned holds only for the input, output and noise that it was learned with. The user is told."""
    current = json.loads(json.dumps(settings_of(predictor)))
    if current["tile"] and current["tile"] == saved["preprocess"]["size"]:  # the model sees inputs of the same size
        current["preprocess"]["size"] = current["tile"]
    of_input = _changed(saved["preprocess"], current["preprocess"])
    of_noise = []
    for part in ("task", "method"):
        is_same = saved[part]["name"] == current[part]["name"]
        of_noise += _changed(saved[part]["options"], current[part]["options"]) if is_same else [part]
    hooks = [hook for signal in signals if not signal.predicts_classes for hook in signal.hooks]
    of_features = of_input or (of_noise if of_noise and hooks and _changes_features(saved, predictor, hooks) else [])
    of_task = [] if saved["task"]["name"] == current["task"]["name"] else ["task"]
    of_signals = {
        each.name: of_noise + of_input if each.predicts_classes else of_features + of_task * each.knows_task
        for each in signals
        if each not in UNFITTED
    }
    of_parts = {"posterior": of_noise, "calibration": of_noise + of_input}
    causes = of_signals | {part: cause for part, cause in of_parts.items() if saved.get(part)}
    if lost := [name for name, cause in causes.items() if cause]:
        names = ", ".join(lost).replace("calibration", "calibration (with its risk and coverage)")
        options = ", ".join(dict.fromkeys(option for name in lost for option in causes[name]))
        predictor.notes.append(
            f"These fitted parts are left out: {names}. They hold only for the saved {options}; keep the saved "
            "settings, or fit again with these."
        )
        warnings.warn(predictor.notes[-1], stacklevel=1)
    return (of_parts.keys() & causes.keys()) - set(lost), [each for each in signals if each.name not in lost]


def _changes_features(saved: dict[str, Any], predictor: Predictor, hooks: Sequence[FeatureHook]) -> bool:
    """Signals were learned on the features of the first draw, which other noise may not give."""
    if saved.get("posterior") or not predictor.is_ready:
        return True
    return not give_same_features(wrap(predictor.model, **_wrap_options(saved, {})), predictor, hooks)


def _changed(saved: dict[str, Any], current: dict[str, Any]) -> list[str]:
    def holds(name: str) -> bool:
        return still_holds({name: saved[name]} if name in saved else {}, {name: current.get(name)})

    # These say how labels are read and results are written.
    return [name for name in saved | current if name not in ("ignore_index", "category_ids") and not holds(name)]


def _wrap_options(settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    options = {name: settings[name] for name in ("samples", "precision", "class_names", "palette")}
    if settings.get("tile"):
        options |= {"tile": settings["tile"], "size": settings["preprocess"]["size"]}
    for part in ("task", "method"):
        if overrides.get(part, name := settings[part]["name"]) in (name, task_name(name, False)):
            options |= {part: name, **settings[part]["options"]}
        elif part == "method":
            del options["samples"]
    preprocess = Preprocess(**settings["preprocess"])
    hints = Hints(settings["task"]["name"], preprocess, label_numbering=settings["label_numbering"])
    return options | {"hints": hints} | overrides
