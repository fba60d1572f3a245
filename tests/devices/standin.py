"""A second device, "standin", on a machine with none. After this import, ``tensor.to("standin")`` works.

Its tensors are plain tensors of torch's PrivateUse1 backend, so autograd, vmap, inference mode and views are torch's
own. Each kernel is the CPU's, behind CUDA's rules on mixing devices, and it has random numbers of its own. With
``RULES.has_float64`` off it follows Apple's rules too. It shows nothing about speed, TF32 or the order of atomic adds.
It cannot be removed, so it needs a process of its own.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME, aten = "standin", torch.ops.aten

_KEY, _CPU = "PrivateUse1", torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index", "_unsafe_index_put"}
_TAKE_SCALARS = {"where", "masked_fill", "masked_fill_", "fill_", "index_fill_", "_fused_adam_", "_fused_adamw_"}
_FLOATS_ONLY = {"mm", "bmm", "addmm", "baddbmm", "mv", "addmv", "dot", "convolution"}
_OVER_COMPOSITES = {"convolution", "convolution_backward", "_to_copy", "copy_", "clone", "native_group_norm"}
_CpuGenerator, _GENERATORS = torch.Generator, {}


@dataclass
class Rules:
    has_float64: bool = True


class DeviceGenerator(_CpuGenerator):
    """As on a real device, a seed gives other numbers than on the CPU."""

    def __init__(self):
        _GENERATORS[self._cdata] = self  # a kernel gets another Python object for the same generator

    @property
    def device(self):
        return DEVICE

    def manual_seed(self, seed):
        return super().manual_seed((seed + 0x5EED) % 2**64)


RULES, GLOBAL_GENERATOR = Rules(), DeviceGenerator()


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def manual_seed_all(self, seed):
        GLOBAL_GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return GLOBAL_GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GLOBAL_GENERATOR.set_state(state)


backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
DEVICE = torch.device(NAME, 0)


def _is_ours(leaf):
    return isinstance(leaf, torch.Tensor) and leaf.device.type == NAME


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _on_host(tensor):
    """A CPU tensor on the same memory."""
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *_layout(tensor))


def _point_at(tensor, host):
    memory, wanted = tensor.untyped_storage(), host.untyped_storage()
    if getattr(memory, "host", None) is not wanted or memory.nbytes() != wanted.nbytes():
        memory = torch._C._construct_storage_from_data_pointer(wanted.data_ptr(), DEVICE, wanted.nbytes())
        memory.host = wanted
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, memory, *_layout(host))
    return tensor


def _on_device(host):
    if host.dtype == torch.float64 and not RULES.has_float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.")
    if host._is_zerotensor():  # autograd's have no memory
        host = torch.zeros(host.shape, dtype=host.dtype)
    return _point_at(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _check(op, name, args, kwargs):
    """As in CUDA, a CPU tensor may be an index, either end of a copy, or a 0-d input of elementwise work."""
    if name in ("copy_", "_to_copy"):
        return
    if name in _INDEXING:
        if not _is_ours(args[0]):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        args = args[:1] + args[2:]
    takes_scalars = torch.Tag.pointwise in op.tags or name in _TAKE_SCALARS | _INDEXING or "_foreach" in name
    written = [args[0] if name.endswith("_") else None, kwargs.get("out")]
    for leaf in tree_leaves((args, kwargs)):
        if isinstance(leaf, _CpuGenerator) and leaf._cdata not in _GENERATORS:
            raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
        is_stray = isinstance(leaf, torch.Tensor) and not _is_ours(leaf)
        if is_stray and (leaf.ndim or not takes_scalars or any(leaf is each for each in written)):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found {NAME}:0 and cpu! ({op})")
    if name in _FLOATS_ONLY and not args[0].is_floating_point():
        raise RuntimeError(f'"{name}_cuda" not implemented for {args[0].dtype}')


def _called_on_host(op, args, kwargs):
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    pairs = zip(op._schema.arguments, args, strict=False)
    if any(str(declared.type) == "Tensor" and not torch.is_tensor(given) for declared, given in pairs):
        op = op.overloadpacket  # a number that torch had wrapped in a tensor comes back as a number
    if not is_random:
        return op(*args, **kwargs)
    outside = torch.get_rng_state()
    torch.set_rng_state(GLOBAL_GENERATOR.get_state())
    try:
        return op(*args, **kwargs)
    finally:
        GLOBAL_GENERATOR.set_state(torch.get_rng_state())
        torch.set_rng_state(outside)


def _kernel(op, *args, **kwargs):
    name = op._schema.name.partition("::")[2]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
        if name in _VIEWS:
            return op.redispatch(_CPU, *args, **kwargs)
        _check(op, name, args, kwargs)
        leaves = tree_leaves((args, kwargs))
        hosts = {id(leaf): _on_host(leaf) for leaf in leaves if _is_ours(leaf)}
        host_args, host_kwargs = tree_map(lambda leaf: hosts.get(id(leaf), leaf), (args, kwargs))
        asked = kwargs.get("device")
        if asked is not None and asked.type != NAME:
            return _called_on_host(op, host_args, host_kwargs)
        result = _called_on_host(op, host_args, host_kwargs | ({"device": torch.device("cpu")} if asked else {}))
        for leaf in filter(_is_ours, leaves if op._schema.is_mutable else ()):
            _point_at(leaf, hosts[id(leaf)])  # it may have been resized
        given = {id(hosts.get(id(leaf), leaf)): leaf for leaf in leaves}

        def back(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            return given[id(leaf)] if id(leaf) in given else _on_device(leaf)

        return tree_map(back, result)


def _register_kernels():
    """The libraries, whose kernels last as long as they do."""
    fallbacks, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    fallbacks.fallback(_kernel, _KEY)
    fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for full_name in torch._C._dispatch_get_all_op_names():
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        has = partial(torch._C._dispatch_has_kernel_for_dispatch_key, full_name)
        is_native = has("CPU") and has("CUDA") and not has("CompositeImplicitAutograd")
        if full_name.startswith("aten::") and (is_native or (name in _OVER_COMPOSITES and not overload)):
            op = getattr(getattr(aten, name), overload or "default")
            kernels.impl(op, partial(_kernel, op), _KEY)
    return fallbacks, kernels


class _AnyGenerator(type):
    def __instancecheck__(cls, value):
        return isinstance(value, _CpuGenerator)

    def __call__(cls, device="cpu"):
        return DeviceGenerator() if torch.device(device).type == NAME else _CpuGenerator()


def _stand_in_for_allocator_and_generator():
    """A backend written in Python has neither, and making generators, copying and pickling need them."""
    deepcopy, reduce = torch.Tensor.__deepcopy__, torch.Tensor.__reduce_ex__
    torch.Generator = _AnyGenerator("Generator", (), {})
    torch.Tensor.__deepcopy__ = lambda self, memo: (
        self.detach().clone().requires_grad_(self.requires_grad) if _is_ours(self) else deepcopy(self, memo)
    )
    torch.Tensor.__reduce_ex__ = lambda self, protocol: reduce(self.cpu() if _is_ours(self) else self, protocol)


_LIBRARIES = _register_kernels()
_stand_in_for_allocator_and_generator()
torch.autograd.set_multithreading_enabled(False)
