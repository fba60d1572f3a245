"""Reading and copying a user's model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError
from dubito.core.torch_internals import buffer_table, child_table, parameter_table

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED)


def input_channels(model: nn.Module) -> int:
    """Those of its first convolution, or 3 if it has none."""
    return getattr(_first_convolution(model), "in_channels", 3)


def takes_volumes(model: nn.Module) -> bool:
    return isinstance(_first_convolution(model), nn.Conv3d)


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((each.dtype for each in model.parameters() if each.is_floating_point()), torch.float32)


def _first_convolution(model: nn.Module) -> nn.Module | None:
    return next((module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Conv3d))), None)


def copied(model: nn.Module) -> nn.Module:
    """A deep copy, also of tensors that are computed from parameters (weight norm), which torch refuses."""
    values = (value for module in model.modules() for value in vars(module).values())
    return copy.deepcopy(
        model, {id(each): each.detach().clone() for each in values if isinstance(each, Tensor) and not each.is_leaf}
    )


def all_modules(model: nn.Module) -> list[nn.Module]:
    """Several times as fast as ``modules()``, for checks on every call. A shared module is listed each time."""
    found = [model]
    for module in found:
        found += (each for each in child_table(module).values() if each is not None)
    return found


def tensors_in(model: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers. One that has several names is listed under the first."""
    return dict(model.named_parameters()) | dict(model.named_buffers())


def tensor_named(model: nn.Module, name: str) -> Tensor:
    path, _, key = name.rpartition(".")
    with suppress(AttributeError, KeyError):
        module = model.get_submodule(path)
        if (tensor := {**parameter_table(module), **buffer_table(module)}[key]) is not None:
            return tensor
    raise DubitoError(f"The model no longer has {name!r}, which was fitted; fit again.")


@contextmanager
def swapped(model: nn.Module, values: Mapping[str, Tensor | None]) -> Iterator[None]:
    """For a while, ``values`` stand in for the tensors of those names, wherever they are tied. It is for shadows."""
    stand_ins = {id(tensor_named(model, name)): value for name, value in values.items()}
    stores = [store for module in model.modules() for store in (parameter_table(module), buffer_table(module))]
    places = [(store, key, tensor) for store in stores for key, tensor in store.items() if id(tensor) in stand_ins]
    try:
        for store, key, tensor in places:
            store[key] = stand_ins[id(tensor)]
        yield
    finally:
        for store, key, tensor in places:
            store[key] = tensor


def submodule(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise DubitoError(f"The model no longer has the module {name!r}, which was fitted; fit again.") from None


def matching(model: nn.Module, patterns: str | Sequence[str], keywords: str = "") -> dict[str, nn.Module]:
    """The modules with these names or patterns. ``keywords`` lists what else the user could have given."""
    patterns, chosen = [patterns] if isinstance(patterns, str) else patterns, {}
    for pattern in patterns:
        with suppress(AttributeError):
            chosen[pattern] = model.get_submodule(pattern)
            continue
        modules = dict(model.named_modules())
        names = [name for name in modules if fnmatchcase(name, str(pattern))]
        if not names:
            raise DubitoError(
                f"{pattern!r} names no module; use {keywords}a name from model.named_modules(), "
                f"such as {list(modules)[-1]!r}."
            )
        chosen.update({name: modules[name] for name in names})
    return chosen


def layers_in(model: nn.Module, patterns: str | Sequence[str] = "") -> dict[str, nn.Module]:
    """The linear and convolutional layers in the modules with these names or patterns."""
    inside = {each for module in matching(model, patterns).values() for each in module.modules()}
    return {name: each for name, each in model.named_modules() if each in inside and isinstance(each, LAYERS)}


def with_replaced(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """``model`` itself, with other modules in place of these."""
    for parent in list(model.modules()):
        for name, child in list(child_table(parent).items()):
            if child is not None and child in replacements:
                child_table(parent)[name] = replacements[child]
    return replacements.get(model, model)


def channel_axis(layer: nn.Module) -> int:
    return -1 if isinstance(layer, nn.Linear) else 1


def typical_size(weights: Tensor) -> float:
    """The root mean square, which is 1 / sqrt(inputs) for weights that are all zero."""
    return float(weights.detach().float().square().mean().sqrt()) or weights.shape[1:].numel() ** -0.5


def is_torchvision_detector(model: nn.Module) -> bool:
    """One whose steps are all torchvision's own, so that none of the user's is gone around."""
    parts = [model, model.roi_heads] if hasattr(model, "roi_heads") else [model]
    steps = [getattr(type(part), "forward", None) for part in parts]
    steps.append(getattr(parts[-1], "postprocess_detections", None))
    return all(getattr(step, "__module__", "").startswith("torchvision.models.detection.") for step in steps)


def any_size_options(architecture: str) -> dict[str, Any]:
    """What timm must be told for that architecture to take images of any size."""
    if architecture.startswith(("vit_", "deit", "eva", "test_vit")):
        return {"dynamic_img_size": True, "dynamic_img_pad": True}
    return {"strict_img_size": False} if architecture.startswith("swin") else {}
