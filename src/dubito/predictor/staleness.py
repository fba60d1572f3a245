"""Noticing that a model is no longer the one that something was fitted on."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dubito.core.modules import all_modules
from dubito.core.seeds import generator
from dubito.core.torch_internals import Dropout, buffer_table, parameter_table, unsaved_buffers, write_count

_SAMPLED = 64  # values of each tensor


class ModelStamp:
    """The model's code and weights at one moment. Moving it to another device or number type is no change."""

    def __init__(self, model: nn.Module) -> None:
        self._last = seen = _Snapshot(model)
        self._code, self._shapes = seen.code(), [each.shape for each in seen.tensors]
        self._sums, self._rounding = _sums(seen.tensors), _rounding(seen.tensors)

    def fits(self, model: nn.Module) -> bool:
        """The weights are read whole only after some sign of change."""
        if self._last.still_shows(model):
            return self._last.code() == self._code
        seen = _Snapshot(model)
        if (seen.code(), [each.shape for each in seen.tensors]) != (self._code, self._shapes):
            return False
        limits = max(self._rounding, _rounding(seen.tensors)) * self._sums[:, :1] + 1e-7
        if ((_sums(seen.tensors) - self._sums).abs() > limits).any():
            return False
        self._last = seen
        return True


class _Snapshot:
    """What can be checked on every call. It samples each tensor: a write through ``.data`` leaves no other trace."""

    def __init__(self, model: nn.Module) -> None:
        self._modules = all_modules(model)
        self._kinds = list(map(type, self._modules))
        self._dropouts = [each for each in self._modules if isinstance(each, Dropout)]
        self._places = [
            (store, name)
            for module in self._modules
            for store in (parameter_table(module), buffer_table(module))
            for name, tensor in store.items()
            # The buffers that a checkpoint leaves out are caches.
            if _is_plain(tensor) and name not in unsaved_buffers(module)
        ]
        self.tensors: list[Tensor] = [store[name] for store, name in self._places]
        self._marks = _marks(self.tensors)
        groups = defaultdict(list)
        for tensor in self.tensors:
            groups[tensor.device, tensor.dtype].append(_sample(tensor))
        self._samples = [(views, torch.cat(views)) for views in groups.values()]

    def code(self) -> list[object]:
        """What the modules do, as it is now."""
        forwards = [vars(each).get("forward") for each in dict.fromkeys(self._kinds)]
        forwards += [vars(each).get("forward") for each in self._modules]
        bodies = [each and getattr(each, "__code__", None) for each in forwards]
        return [self._kinds, [each.p for each in self._dropouts], [each and each.co_code for each in bodies]]

    def still_shows(self, model: nn.Module) -> bool:
        return (
            all_modules(model) == self._modules
            and all(
                name in store and store[name] is own
                for (store, name), own in zip(self._places, self.tensors, strict=True)
            )
            and _marks(self.tensors) == self._marks
            and all(torch.cat(views).equal(values) for views, values in self._samples)
        )


def _is_plain(tensor: Tensor | None) -> bool:
    if tensor is None or type(tensor) not in (nn.Parameter, Tensor):
        return False
    return tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    """A view of values that are evenly spaced in memory."""
    span = 1 + sum((length - 1) * step for length, step in zip(tensor.shape, tensor.stride(), strict=True))
    step = span // _SAMPLED | 1
    return tensor.detach().as_strided([(span - 1) // step + 1], [step])


def _marks(tensors: Sequence[Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), write_count(each)) for each in tensors]


def _sums(tensors: Sequence[Tensor]) -> Tensor:
    """For each tensor: of its sizes, of its values, and of its values weighted by place, which tells a reordering."""
    rows = [torch.zeros(3)]
    for tensor in tensors:
        values = tensor.detach().float().nan_to_num(1, 1, -1).reshape(len(tensor) if tensor.ndim else 1, -1)
        down, across = (torch.from_numpy(generator(n).random(n, "float32")).to(values.device) for n in values.shape)
        rows.append(torch.stack([values.abs().sum(), values.sum(), ((values * across).sum(1) * down).sum()]).cpu())
    return torch.stack(rows)


def _rounding(tensors: Sequence[Tensor]) -> float:
    return max([1e-6, *(torch.finfo(dtype).eps / 2 for dtype in {each.dtype for each in tensors})])
