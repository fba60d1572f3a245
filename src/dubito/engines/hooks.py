"""Reading a model's inner features during a pass that runs anyway."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, jit, nn

from dubito.core.errors import DubitoError
from dubito.core.maps import has_aspect
from dubito.core.modules import submodule
from dubito.core.records import record
from dubito.core.torch_internals import unintercepted

_WIDE = 512


@record("hook")
@dataclass(frozen=True)
class FeatureHook:
    """What goes into or comes out of one call of a module."""

    module: str
    is_output: bool
    call: int = 0
    channel_axis: int = 1


class FeatureCapture:
    """After a pass, ``features`` holds a (B, D, *) copy for each of ``hooks`` that the pass went by."""

    def __init__(self, hooks: Sequence[FeatureHook]) -> None:
        self.hooks = {(hook.module, hook.is_output, hook.call): hook for hook in hooks}
        self.features: dict[FeatureHook, Tensor] = {}
        self.input_size: tuple[int, ...] = ()

    @contextmanager
    def watching(self, model: nn.Module, images: Tensor, joined: bool = False) -> Iterator[None]:
        """With ``joined``, this pass is on further images of the batch that the last was on."""
        earlier, self.features, self.input_size = self.features if joined else {}, {}, tuple(images.shape[2:])
        with ExitStack() as stack:
            calls: Counter[tuple[str, bool]] = Counter()
            for name in self._module_names(model):
                module, seen = submodule(model, name), partial(self._seen, calls, name)
                # First in line, so that it sees the input before any added dropout does.
                stack.enter_context(module.register_forward_pre_hook(seen, prepend=True))
                stack.enter_context(module.register_forward_hook(seen))
            yield
        self.features |= {
            hook: torch.cat([earlier[hook], own]) for hook, own in self.features.items() if hook in earlier
        }

    def _module_names(self, model: nn.Module) -> set[str]:
        return {hook.module for hook in self.hooks.values()}

    def _seen(self, calls: Counter[tuple[str, bool]], name: str, _: nn.Module, args: Any, *output: Any) -> None:
        value, side = next(iter(output or args), None), (name, bool(output))
        if isinstance(value, Tensor) and value.is_floating_point() and value.ndim > 1:
            with unintercepted():
                self._keep((*side, calls[side]), value)
        calls[side] += 1

    def _keep(self, key: tuple[str, bool, int], value: Tensor) -> None:
        if hook := self.hooks.get(key):
            self.features[hook] = value.movedim(hook.channel_axis, 1).to(torch.float32, copy=True)


@dataclass(frozen=True)
class _Observed:
    key: tuple[str, bool, int]
    shape: torch.Size
    checksum: float


class _ModuleScan(FeatureCapture):
    def __init__(self) -> None:
        super().__init__([])
        self.observed: list[_Observed] = []

    def _module_names(self, model: nn.Module) -> set[str]:
        self.observed = []
        # What a softmax gives, or the dropout after it, is attention between tokens and no map of the image.
        skipped = (jit.ScriptModule, nn.Softmax)
        return {
            name
            for name, module in model.named_modules()
            if not (isinstance(module, skipped) or (isinstance(module, nn.Dropout) and "attention" in name))
        }

    def _keep(self, key: tuple[str, bool, int], value: Tensor) -> None:
        self.observed.append(_Observed(key, value.shape, float(value.sum())))


def choose_hooks(model: nn.Module, head: str | None, run: Callable[[FeatureCapture], object]) -> list[FeatureHook]:
    """The features that the layer ``head`` reads, if one is named, then the encoder's two coarsest maps.

    ``run`` makes one pass without noise, in which dropout changes nothing: the earliest occurrence of the head's
    input is therefore ahead of any dropout.
    """
    run(scan := _ModuleScan())
    seen = scan.observed
    if head is None:
        images = torch.Size([seen[0].shape[0], 0, *scan.input_size])
        if levels := _encoder_levels(seen, images):
            return [FeatureHook(*each.key) for each in levels[:-3:-1]]
        raise DubitoError("The model has no feature maps to read; novelty and ranking need a convolutional encoder.")
    read = next((each for each in reversed(seen) if each.key[:2] == (head, False)), None)
    if read is None:
        raise DubitoError(f"Cannot read the features that go into {head!r}; call that layer with a plain tensor.")
    earliest = next(each for each in seen if (each.shape, each.checksum) == (read.shape, read.checksum))
    last_axis = isinstance(submodule(model, head), nn.Linear)
    hooks = [FeatureHook(*earliest.key, channel_axis=-1 if last_axis else 1)]
    levels = _encoder_levels(seen[: seen.index(read)], seen[0].shape)
    return hooks + [FeatureHook(*each.key) for each in levels[:-3:-1] if each.checksum != read.checksum]


def _encoder_levels(seen: Sequence[_Observed], images: torch.Size) -> list[_Observed]:
    """For each size that the maps shrink through, the output of the outermost block that works at it."""
    levels: list[list[_Observed]] = []
    for each in seen:
        size = each.shape[2:]
        is_map = len(each.shape) == len(images) > 3 and each.shape[0] == images[0] and size.numel() > 1
        if not (each.key[1] and is_map and has_aspect(size, images[2:])):
            continue
        if not levels or size.numel() < levels[-1][0].shape[2:].numel():
            levels.append([each])
        elif size == levels[-1][0].shape[2:]:
            levels[-1].append(each)
        else:
            break  # the decoder begins
    return [_outermost(level) for level in levels]


def _outermost(level: Sequence[_Observed]) -> _Observed:
    def rank(each: _Observed) -> tuple[int, bool, bool]:
        parent = each.key[0].rpartition(".")[0]
        return each.key[0].count("."), not level[0].key[0].startswith(parent), each.shape[1] > _WIDE

    return min(reversed(level), key=rank)
