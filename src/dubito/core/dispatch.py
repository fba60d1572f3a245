"""Standing between some code and the operations that it runs, in one thread."""

from collections.abc import Callable
from typing import Any

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

Run = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
"""Gives the result of an operation, from the operation, its arguments and its keyword arguments."""


class Intercepted(TorchDispatchMode):
    """A context in which ``run`` is called in place of each operation."""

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
