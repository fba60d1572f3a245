"""Every private torch API that dubito uses. When a release of torch breaks something, look here first."""

import copy
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

BatchNorm, Dropout = _BatchNorm, _DropoutNd
has_storage = torch._C._has_storage
unintercepted = torch._C._DisableTorchDispatch
"""A context for dubito's own arithmetic in the middle of a pass, which no observer of the model should see."""

# These give a module's own tables, so that a write to one changes the module.
child_table, parameter_table, buffer_table = attrgetter("_modules"), attrgetter("_parameters"), attrgetter("_buffers")

# Names in the attributes of a module.
COMPILED_CHILD, COMPILED_CALL, CHILDREN = "_orig_mod", "_compiled_call_impl", "_modules"
TABLES = ("_parameters", "_buffers", CHILDREN)
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_OPTIONS = [name for name in vars(nn.Module()) if name.startswith("_forward_") and name not in FORWARD_HOOKS]

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Gives the result of an operation, from the operation, its arguments and its keyword arguments."""


class Intercepted(TorchDispatchMode):
    """A context in which this thread calls ``run`` in place of each operation."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise the first operation imports the compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._run(func, args, kwargs or {})

    # torch's own entry also sets flags for the whole process, which two threads would leave switched on.
    def __enter__(self) -> "Intercepted":
        _push_mode(self)
        return self

    def __exit__(self, *_: object) -> None:
        _pop_mode()


# Inside a function under torch.compile, the compiler would otherwise set to work on ``run``.
set_code_exec_strategy(
    Intercepted.__torch_dispatch__.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
)


def is_intercepted() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def without_function_mode(kind: type) -> AbstractContextManager[object]:
    """Suspends the innermost ``TorchFunctionMode``, if it is of that kind."""
    return _pop_mode_temporarily() if isinstance(_get_current_function_mode(), kind) else nullcontext()


_VMAP_LOCK = threading.Lock()
_quiet_vmaps = 0


@contextmanager
def quiet_vmap() -> Iterator[None]:
    """vmap warns at each operation that it loops over. All threads share the switch, so the last one resets it."""

    def count(change: int) -> None:
        global _quiet_vmaps
        with _VMAP_LOCK:
            _quiet_vmaps += change
            torch._C._functorch._set_vmap_fallback_warning_enabled(not _quiet_vmaps)  # type: ignore[attr-defined]

    count(1)
    try:
        yield
    finally:
        count(-1)


@cache
def arguments_of(op: Any) -> dict[str, torch.Argument]:
    """An operation's arguments by name, in order."""
    return {each.name: each for each in op._schema.arguments}


def named_arguments(op: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The value of every argument in one call of an operation, with the defaults."""
    defaults = {name: each.default_value for name, each in arguments_of(op).items()}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def write_count(tensor: Tensor) -> int:
    """It grows with each write in place. Tensors from inference mode keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def parameter_like(values: Tensor) -> nn.Parameter:
    """One that shares ``values`` and needs no gradient. It is several times as fast as the constructor."""
    return Tensor._make_subclass(nn.Parameter, values, False)


def quantised_tensor(parts: list[Any]) -> Tensor:
    """From its integers, scale and zero point, and the axis if there is a scale for each channel."""
    make: Any = torch._make_per_tensor_quantized_tensor if len(parts) == 3 else torch._make_per_channel_quantized_tensor
    return make(*parts)


def unpickling_function(name: str) -> Callable[..., object]:
    """One of those by which a checkpoint rebuilds its tensors."""
    return getattr(torch._utils, name)


def cpu_has_bfloat16() -> bool:
    return torch.cpu._is_avx512_bf16_supported()


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of those that a checkpoint leaves out."""
    return vars(module).get("_non_persistent_buffers_set", set())


def forward_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def shallow_copy(module: nn.Module, kind: type) -> Any:
    """An uncompiled module of that ``kind`` with the same attributes, but with its own tables."""
    other: Any = object.__new__(kind)
    object.__setattr__(other, "__dict__", state := vars(module).copy())
    state.pop(COMPILED_CALL, None)
    for name in (*TABLES, "_non_persistent_buffers_set"):
        state[name] = state[name].copy()
    return other


def script_copy(module: Any) -> nn.Module:
    """A TorchScript module in evaluation mode, with the same weights and its own buffers."""

    def copied(inner: Any) -> Any:
        own = copy.copy(inner)
        for name, child in torch._C.ModuleDict(inner).items():
            own.setattr(name, copied(child))
        for name, buffer in torch._C.BufferDict(inner).items():  # type: ignore[attr-defined]
            own.setattr(name, buffer.clone())
        if own.hasattr("training"):
            own.setattr("training", False)
        return own

    return torch.jit._recursive.wrap_cpp_module(copied(module._c))


def uncompiled(function: Callable[..., Any]) -> Any:
    """The function that was given to ``torch.compile``, or None if this one did not come from there."""
    return vars(function).get("_torchdynamo_orig_callable")
