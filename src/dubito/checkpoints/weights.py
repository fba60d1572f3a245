"""Weights that users bring, and putting them into a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from dubito.core.errors import DubitoError, first_line

_WRAPPER_KEYS = ("state_dict", "model_state_dict", "model")


def read_weights(path: Path) -> dict[str, Tensor]:
    """A state dict from safetensors, or from ``torch.save`` of tensors alone or inside a training checkpoint."""
    if not path.is_file():
        raise DubitoError(f"There is no weights file at {path}; check the path.")
    try:
        is_safetensors = path.suffix == ".safetensors"
        state: Any = safetensors.torch.load_file(path) if is_safetensors else torch.load(path, "cpu", weights_only=True)
        state = next((state[key] for key in _WRAPPER_KEYS if isinstance(state.get(key), Mapping)), state)
    except Exception as error:
        raise DubitoError(
            f"Cannot read weights from {path} ({first_line(error)[:80]}); it must hold tensors only, as from "
            "torch.save(model.state_dict(), path) or safetensors."
        ) from error
    return {name: value for name, value in state.items() if isinstance(value, Tensor)}


def load_weights(model: nn.Module, state: Mapping[str, Tensor], source: Path) -> None:
    """Fill all of ``model``, allowing for the prefix that DataParallel, Lightning or torch.compile adds."""
    wanted = {name: tensor for name, tensor in model.state_dict().items() if "num_batches_tracked" not in name}
    first = next(iter(wanted), "")
    prefixes = sorted((name.removesuffix(first) for name in state if name.endswith(first)), key=len)
    prefix = next((each for each in prefixes if all(each + name in state for name in wanted)), "")
    found = {name.removeprefix(prefix): tensor for name, tensor in state.items() if name.startswith(prefix)}
    problems = [f"{name} is missing" for name in wanted if name not in found]
    problems += [
        f"{name} is {tuple(found[name].shape)}, not {tuple(tensor.shape)}"
        for name, tensor in wanted.items()
        if name in found and found[name].shape != tensor.shape
    ]
    # Auxiliary heads serve training only; any other surplus means that this is another architecture.
    problems += [
        f"{name} has no place in it"
        for name in found
        if name not in wanted and "num_batches_tracked" not in name and not name.lower().startswith("aux")
    ]
    if problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise DubitoError(
            f"The weights in {source} do not fit the model: {problems[0]}{more}; "
            "check the architecture and its number of classes."
        )
    model.load_state_dict(found, strict=False)
