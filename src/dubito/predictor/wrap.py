"""The front door."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from dubito.adapters import check_task, hints_of
from dubito.adapters.base import Hints
from dubito.core.errors import DubitoError, first_line
from dubito.core.float64 import has_float64
from dubito.core.modules import copied, input_channels, with_replaced
from dubito.core.names import unwrapped
from dubito.core.protocols import Task
from dubito.data.preprocess import Preprocess
from dubito.nn.model_list import ModelList
from dubito.posteriors import POSTERIORS
from dubito.predictor.predictor import Predictor
from dubito.tasks import TASKS, task_name

Part = TypeVar("Part")
_NUMBERINGS = {"usual": None, "natural": "natural", "reduced": "reduced"}


def wrap(
    model: nn.Module | Sequence[nn.Module],
    task: str | None = None,
    method: str | None = None,
    samples: int | None = None,
    *,
    multilabel: bool | None = None,
    size: Sequence[int] | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    pixel_range: Sequence[float] | None = None,
    tile: Sequence[int] | None = None,
    class_names: Sequence[str] | None = None,
    palette: Sequence[Sequence[int]] | None = None,
    label_numbering: str | None = None,
    device: str | torch.device | None = None,
    precision: str = "float32",
    runner: str = "fast",
    hints: Hints | None = None,
    **options: Any,
) -> Predictor:
    """Give ``model`` uncertainty, without changing it.

    Args:
        task: ``"classification"``, ``"segmentation"``, ``"regression"``, ``"detection"`` or ``"instances"``; by
            default what the model's library says that it is for.
        method: ``"dropout"``, ``"concrete"``, ``"ensemble"``, ``"bootstrap"``, ``"sgld"``, ``"bbb"``, ``"laplace"``,
            ``"swag"``, ``"distill"``, ``"tta"``, ``"hmc"``, ``"latent"``, ``"auto"`` or ``"none"``. By default dropout,
            and for a list of models their ensemble.
        samples: The number of draws; by default 30, or all the members of an ensemble.
        multilabel: Read each class with a sigmoid of its own, so that an image or a pixel may have several. By default
            only for a model whose config says so.
        size: The working (H, W) for ``predict``. Like ``mean``, ``std`` and ``class_names``, it comes
            from the model's own config where it has one.
        pixel_range: The stored values of black and white in files and arrays of over 8 bits, such as (0, 4095).
        tile: Cut larger inputs into overlapping tiles of this size. Images then keep their own size, unless ``size``
            is given too.
        label_numbering: How labelled files numbered the classes in training; by default as the model's library does.
            ``"natural"`` puts the folder class2 before class10, as timm does. ``"reduced"`` masks hold each class
            plus 1, and 0 where there is none, as with transformers' ``do_reduce_labels``. ``"usual"`` is neither.
        device: Where to run. A model that is elsewhere is copied there.
        precision: ``"float32"``, or ``"bfloat16"`` to run the model (never the statistics) in that.
        runner: ``"fast"``, or ``"plain"`` for the reference loop.
        options: Those of the method, such as ``where``, and of the task, such as ``outputs``.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.Dropout2d(0.2), nn.Conv2d(8, 5, 1))
        >>> wrap(model, task="segmentation")(torch.rand(1, 3, 24, 32)).epistemic.shape
        torch.Size([1, 24, 32])
    """
    model = plain_module(model)
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise DubitoError("The model has lazy layers with no weights yet; run or load it once before wrapping it.")
    model = on_device(model, device)
    check_task(model, task)
    hints, is_list = hints or hints_of(model), isinstance(model, ModelList)
    method = method or ("ensemble" if is_list else hints.method)
    if is_list and method not in ("ensemble", "none"):
        raise DubitoError(f"A list of models is an ensemble; use method='ensemble', or give {method!r} one model.")
    task_type, method_type = _task_type(task, multilabel, hints), _named("method", method, POSTERIORS)
    known = {*_option_names(task_type), *_option_names(method_type)}
    if unknown := options.keys() - known:
        raise DubitoError(
            f"{', '.join(sorted(unknown))} is no option of task {task_type.name!r} or method {method!r}; "
            f"they take {', '.join(sorted(known))}."
        )
    if not (hints.task in TASKS and _reads_alike(TASKS[hints.task], task_type)):
        hints = Hints(preprocess=hints.preprocess and dataclasses.replace(hints.preprocess, crop=None))
    options = _given(outputs=hints.outputs, ignore_index=hints.ignore_index) | dict(hints.options) | options
    if method == "dropout" and options.get("where", "auto") == "auto" and "within" not in options:
        options |= {"where": hints.sites.get(task_type.name, "auto"), "within": hints.sites.get("within")}
    preprocess = hints.preprocess or _usual_preprocess(model)
    if size is not None or tile is not None:
        preprocess = dataclasses.replace(preprocess, size=size, keep_aspect=False, refusal=None)
    mean, std = ([each] * len(preprocess.mean) if isinstance(each, (int, float)) else each for each in (mean, std))
    preprocess = dataclasses.replace(preprocess, **_given(mean=mean, std=std, pixel_range=pixel_range))
    return Predictor(
        model,
        _made(task_type, options),
        _made(method_type, options),
        samples=samples,
        preprocess=preprocess,
        tile=tile,
        class_names=class_names or hints.class_names,
        palette=palette,
        label_numbering=_named("label_numbering", label_numbering or hints.label_numbering or "usual", _NUMBERINGS),
        runner=runner,
        precision=precision,
    )


def on_device(model: nn.Module, device: str | torch.device | None) -> nn.Module:
    """``model`` itself if it is on ``device`` already, else a copy."""
    if device is None:
        return model
    try:
        target = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise DubitoError(f"Cannot use device {str(device)!r} ({first_line(error)[:60]}); try 'cpu'.") from error
    if all(each.device == target for each in (*model.parameters(), *model.buffers())):
        return model
    model = copied(model)
    for each in (*model.parameters(), *model.buffers()):
        if each.dtype == torch.float64 and not has_float64(target):
            each.data = each.data.float()
    return model.to(target)


def eager_copy(model: nn.Module) -> nn.Module:
    """A copy with none of the wrappers of torch.compile and DataParallel in it."""
    model = copied(unwrapped(model))
    return with_replaced(model, {each: inner for each in model.modules() if (inner := unwrapped(each)) is not each})


def plain_module(model: nn.Module | Sequence[nn.Module]) -> nn.Module:
    if isinstance(model, (list, tuple)) or type(model) is nn.ModuleList:
        if len(model) < 2:
            raise DubitoError(f"An ensemble needs at least two models, and the list has {len(model)}; give more.")
        return ModelList(map(plain_module, model))
    if not isinstance(model, nn.Module):
        raise DubitoError(f"wrap takes a torch.nn.Module, not a {type(model).__name__}; for a name, use dubito.load.")
    # Draws are planned on the eager module, not on what torch.compile or DataParallel puts around it.
    return unwrapped(model)


def _task_type(name: str | None, multilabel: bool | None, hints: Hints) -> type[Task]:
    named = _named("task", name or hints.task, TASKS)
    with_sigmoids = task_name(named.name, True)
    if multilabel is None:
        is_hinted = hints.task == with_sigmoids or hints.options.get("multilabel")
        return TASKS.get(with_sigmoids, named) if is_hinted else named
    if multilabel and with_sigmoids not in TASKS:
        raise DubitoError(f"multilabel is for classification and segmentation, not for {named.name}; leave it out.")
    return TASKS[task_name(named.name, multilabel)]


def _reads_alike(first: type[Task], second: type[Task]) -> bool:
    """Whether what a library says of a model for one task also holds for the other."""
    is_same_kind = task_name(first.label_kind, False) == task_name(second.label_kind, False)
    return is_same_kind or (first.finds_objects and second.finds_objects)


def _usual_preprocess(model: nn.Module) -> Preprocess:
    channels = input_channels(model)
    return Preprocess() if channels == 3 else Preprocess(mean=(0.0,) * channels, std=(1.0,) * channels)


def _named(kind: str, name: str | None, choices: Mapping[str, Part]) -> Part:
    if name is None or name not in choices:
        found = f"The model does not say what its {kind} is" if name is None else f"There is no {kind} {name!r}"
        raise DubitoError(f"{found}; give {kind} as one of {', '.join(choices)}.")
    return choices[name]


def _option_names(part: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(part) if field.name != "learned"]


def _made(part: type[Part], options: Mapping[str, Any]) -> Part:
    return part(**{name: options[name] for name in _option_names(part) if name in options})


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
