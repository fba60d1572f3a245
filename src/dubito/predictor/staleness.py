"""Noticing that a model is no longer the one that something was fitted on."""

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from dubito.core.modules import all_modules

_SAMPLED = 64  # values of each tensor


class ModelStamp:
    """The model's code and weights at one moment. Moving it to another device or number type is no change.

    Each check reads a sample of every tensor, since writes through ``.data`` leave no other trace. Only after some sign
    of change does it read them whole.
    """

    def __init__(self, model: nn.Module) -> None:
        code, tensors = _contents(model)
        self._code, self._shapes = code, [each.shape for each in tensors]
        self._sums, self._rounding = _sums(tensors), _rounding(tensors)
        self._last = _Sample(tensors)

    def fits(self, model: nn.Module) -> bool:
        code, tensors = _contents(model)
        if code != self._code:
            return False
        if self._last.is_of(tensors):
            return True
        if [each.shape for each in tensors] != self._shapes:
            return False
        sums, rounding = _sums(tensors), max(self._rounding, _rounding(tensors))
        if (
            not torch.isclose(sums, self._sums, rtol=0, atol=1e-7, equal_nan=True)
            .logical_or((sums - self._sums).abs() <= rounding * self._sums[:, :1])
            .all()
        ):
            return False
        self._last = _Sample(tensors)
        return True


class _Sample:
    def __init__(self, tensors: list[Tensor]) -> None:
        self._marks = _marks(tensors)
        groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        for each in tensors:
            span = 1 + sum((length - 1) * step for length, step in zip(each.shape, each.stride(), strict=True))
            step = span // _SAMPLED | 1
            view = each.detach().as_strided([(span - 1) // step + 1], [step])
            groups.setdefault((each.device, each.dtype), []).append(view)
        self._views = list(groups.values())
        self._values = [torch.cat(views) for views in self._views]

    def is_of(self, tensors: list[Tensor]) -> bool:
        return _marks(tensors) == self._marks and all(
            torch.cat(views).equal(values) for views, values in zip(self._views, self._values, strict=True)
        )


def _contents(model: nn.Module) -> tuple[list[object], list[Tensor]]:
    """What each module does, and the tensors that a checkpoint would hold. The others are caches."""
    code: list[object] = []
    tensors: list[Tensor | None] = []
    for module in all_modules(model):
        state = vars(module)
        body = getattr(state.get("forward") or getattr(type(module), "forward", None), "__code__", None)
        rate = state["p"] if isinstance(module, _DropoutNd) else None
        code.append((type(module), body and (body.co_code, body.co_firstlineno), rate))
        tensors += module._parameters.values()
        if buffers := module._buffers:
            caches = state.get("_non_persistent_buffers_set", ())
            tensors += (each for name, each in buffers.items() if name not in caches)
    return code, [each for each in tensors if type(each) in (nn.Parameter, Tensor) and _is_plain(each)]  # type: ignore[arg-type,misc]


def _is_plain(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout is torch.strided and tensor.numel() > 0


def _marks(tensors: list[Tensor]) -> list[tuple[int, int]]:
    return [(each.data_ptr(), 0 if each.is_inference() else each._version) for each in tensors]


def _sums(tensors: list[Tensor]) -> Tensor:
    """For each tensor: of its sizes, of its values, and of its values by their place, which tells a reordering."""
    rows = [torch.zeros(3)]
    for tensor in tensors:
        values = tensor.detach().float().reshape(len(tensor) if tensor.ndim else 1, -1)
        totals = values.sum(1).cpu()
        rows.append(torch.stack([values.abs().sum().cpu(), totals.sum(), totals @ torch.linspace(-1, 1, len(totals))]))
    return torch.stack(rows)


def _rounding(tensors: list[Tensor]) -> float:
    return max([1e-6, *(torch.finfo(each.dtype).eps / 2 for each in tensors)])
