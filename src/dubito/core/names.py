"""The names of modules and tensors, whatever has been put around the model or its parts."""

from torch import nn

from dubito.core.torch_internals import COMPILED_CHILD, child_table

_WRAPPERS = ("module", COMPILED_CHILD)  # of DataParallel and AveragedModel, and of torch.compile


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def unwrapped(module: nn.Module) -> nn.Module:
    """The eager module inside what torch.compile and DataParallel put around it."""
    if isinstance(module, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
        return unwrapped(module.module)
    inner = children.get(COMPILED_CHILD) if isinstance(children := child_table(module), dict) else None
    return module if inner is None else unwrapped(inner)


def under(prefix: str, named: dict) -> dict:
    """The entries whose names start with ``prefix``, without it."""
    return {name.removeprefix(prefix): value for name, value in named.items() if name.startswith(prefix)}
