"""The features that a frozen encoder gives for each patch of a picture."""

import copy
import inspect
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dubito.core.errors import DubitoError, first_line
from dubito.core.maps import resized
from dubito.core.records import record
from dubito.core.torch_internals import cpu_has_bfloat16, unintercepted
from dubito.signals.observer import encoder_files
from dubito.signals.observer.encoder_files import FILES

MOST_PATCHES = 1400
_PATCHES_AT_ONCE = 4000
_USUAL_STRIDE, _MOST_EXTRA_TOKENS, _MOST_LOADED = 16, 9, 3
_LOCK = threading.Lock()
_LOADED: dict[tuple[object, ...], tuple["Encoder", nn.Module]] = {}


class Features(NamedTuple):
    """Of N pictures.

    Attributes:
        patches: (N, h, w, D) from a few depths of the encoder, side by side.
        deepest: The part of ``patches`` that is from its last layer, which says most about what a thing is.
        whole: (N, G) for each picture: the mean of ``deepest``, after the class token if there is one.
    """

    patches: Tensor
    deepest: Tensor
    whole: Tensor


@record("encoder")
@dataclass(frozen=True)
class Encoder:
    """Which encoder it is, and how it sees a picture.

    Attributes:
        name: A repository of the Hugging Face hub, at ``revision``, or the name of the folder that it was read from.
        least_patches: A smaller picture is enlarged to about so many.
        files: The bytes of its config and its weights, where it holds them and so needs no download.
    """

    name: str
    revision: str | None
    mean: Sequence[float]
    std: Sequence[float]
    least_patches: int
    files: Sequence[Tensor] = ()

    @classmethod
    def named(cls, name: str | PathLike[str], least_patches: int) -> "Encoder":
        """One from a folder holds its files, since the folder may move or change."""
        if isinstance(name, PathLike) or Path(name).is_dir() or name.startswith((".", "/", "~")):
            encoder_files.check_folder(folder := Path(name).expanduser())
            mean, std = encoder_files.normalisation(folder, None)
            return cls(folder.resolve().name, None, mean, std, least_patches, _read(folder))
        folder = encoder_files.downloaded(repository := encoder_files.repository_of(name), None)
        return cls(repository, folder.name, *encoder_files.normalisation(folder, repository), least_patches)

    def holding_files(self) -> "Encoder":
        return self if self.files else replace(self, files=_read(encoder_files.downloaded(self.name, self.revision)))

    def module(self, device: torch.device | None) -> nn.Module:
        """It is built once for each device, and shared by all predictors that use it."""
        device = device or torch.device("cpu")
        key = (id(self.files[1]) if self.files else (self.name, self.revision), device)
        with _LOCK, unintercepted(), torch.inference_mode(False):
            if key not in _LOADED:
                if len(_LOADED) == _MOST_LOADED:
                    del _LOADED[next(iter(_LOADED))]
                _LOADED[key] = self, self._built().to(device)  # keeping self keeps its id in use
            return _LOADED[key][1]

    def grid_for(self, size: Sequence[int], device: torch.device | None) -> tuple[int, int]:
        """The patches along each side of a picture of (H, W) ``size``."""
        patch = _patch_side(self.module(device))
        stride, step = patch or _USUAL_STRIDE, 1 if patch else 2  # a convolutional network's last stride is 32
        scale = math.sqrt(min(max(math.prod(size) / stride**2, self.least_patches), MOST_PATCHES) / math.prod(size))
        rows, columns = (step * max(1, round(side * scale / step)) for side in size)
        return rows, columns

    def __call__(self, pictures: Tensor, bfloat16: bool = False) -> Features:
        """For (N, 3, H, W) RGB in 0..1. ``bfloat16`` applies only on hardware where it is faster."""
        module, grid = self.module(pictures.device), self.grid_for(pictures.shape[2:], pictures.device)
        size = [cells * (_patch_side(module) or _USUAL_STRIDE) for cells in grid]
        mean, std = pictures.new_tensor([self.mean, self.std]).view(2, -1, 1, 1)
        is_mixed = bfloat16 and (pictures.is_cuda or (pictures.is_cpu and cpu_has_bfloat16()))
        parts = []
        with torch.no_grad(), torch.autocast("cuda" if pictures.is_cuda else "cpu", torch.bfloat16, is_mixed):
            for part in pictures.split(max(1, _PATCHES_AT_ONCE // math.prod(grid))):
                parts.append(_features(module, (_scaled(part, size) - mean) / std, grid, self.name))
        patches, whole = (torch.cat([each[index] for each in parts]) for index in (0, 2))
        return Features(patches, patches[..., -parts[0].deepest.shape[-1] :], whole)

    def _built(self) -> nn.Module:
        if not self.files:
            return encoder_files.built(encoder_files.downloaded(self.name, self.revision))
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            for name, content in zip(FILES, self.files, strict=True):
                Path(folder, name).write_bytes(content.numpy().data)
            return copy.deepcopy(encoder_files.built(Path(folder)))  # its weights may be mapped from those files


def _read(folder: Path) -> list[Tensor]:
    return [torch.frombuffer(bytearray((folder / name).read_bytes() or b" "), dtype=torch.uint8) for name in FILES]


def _patch_side(module: Any) -> int | None:
    """That of a plain vision transformer. Other networks shrink their maps stage by stage."""
    side = getattr(getattr(module, "config", getattr(module, "patch_embed", None)), "patch_size", 0)
    side = side if isinstance(side, int) else side[0]
    return side if side >= 8 else None


def _scaled(pictures: Tensor, size: Sequence[int]) -> Tensor:
    """Halving first keeps a large picture from aliasing, with operations that ONNX has."""
    while all(own >= 2 * new for own, new in zip(pictures.shape[2:], size, strict=True)):
        pictures = F.avg_pool2d(pictures, 2)
    return F.interpolate(pictures, tuple(size), mode="bicubic")


def _features(module: Any, pixels: Tensor, grid: tuple[int, int], name: str) -> Features:
    try:
        layers = _layers(module, pixels)
        maps, tokens = zip(*(_as_map(each.float(), pixels.shape[2:]) for each in layers), strict=True)
    except (RuntimeError, ValueError, TypeError, AttributeError, AssertionError, StopIteration) as error:
        raise DubitoError(
            f"The observer {name} gives no features for a picture of {tuple(pixels.shape[2:])} ({first_line(error)}); "
            f"use an image encoder that takes any size, such as {encoder_files.DEFAULT_ENCODER}."
        ) from error
    *earlier, deepest = (resized(each, grid).movedim(1, -1) for each in maps)
    patches = torch.cat([*(F.layer_norm(each, each.shape[-1:]) for each in earlier), deepest], -1)
    return Features(patches, deepest, torch.cat([tokens[-1][:, :1].flatten(1), deepest.mean((1, 2))], 1))


def _layers(module: Any, pixels: Tensor) -> list[Tensor]:
    """A transformer's states at half, three quarters and all of its depth, or another network's last two stages."""
    if hasattr(module, "forward_intermediates"):
        states = module.forward_intermediates(pixels, intermediates_only=True, norm=bool(_patch_side(module)))
    else:
        needs_asking = "interpolate_pos_encoding" in inspect.signature(module.forward).parameters
        output = module(pixels, output_hidden_states=True, **{"interpolate_pos_encoding": True} if needs_asking else {})
        states = [*output.hidden_states[1:-1], output.last_hidden_state]
    if _patch_side(module):
        return [states[max(len(states) * quarters // 4 - 1, 0)] for quarters in (2, 3, 4)]
    return list({each.shape[1:]: each for each in states}.values())[-2:]


def _as_map(state: Tensor, size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """(N, D, h, w), and the (N, T, D) tokens before the patches."""
    if state.ndim == 4:
        return state, state.flatten(2).mT[:, :0]
    grids = ([side // stride for side in size] for stride in range(4, 65) if not any(side % stride for side in size))
    grid = next(each for each in grids if 0 <= state.shape[1] - math.prod(each) < _MOST_EXTRA_TOKENS)
    first = state.shape[1] - math.prod(grid)
    return state[:, first:].mT.unflatten(2, grid), state[:, :first]
