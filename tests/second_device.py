"""A device that is not the CPU, made of host memory and the CPU's kernels.

Like a GPU, it refuses ``.numpy()`` and operands or generators from the CPU. It has no autocast and
no collectives. ``install`` cannot be undone, so call it in a process of its own.
"""

from functools import partial

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "second"
aten = torch.ops.aten

_ONLY_METADATA = "as_strided view _reshape_alias unfold view_as_real view_as_complex"
_CROSSING = ("copy_", "_copy_from", "index", "index_put_", "_index_put_impl_")
_HostGenerator = torch.Generator
_OF_DEVICE, _LIBRARIES = {}, []


class _Module(backend_registration._DummyBackendModule):
    """It draws from the CPU's default generator."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class _Generator(_HostGenerator):
    """Python cannot make a generator of a new device, so one of the CPU's is noted as such."""

    def __new__(cls, device="cpu"):
        generator = _HostGenerator()
        if torch.device(device).type == NAME:
            _OF_DEVICE[generator._cdata] = generator
        return generator


def install():
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    # Autograd may have started its threads already, with none for this device.
    torch.autograd._engine_run_backward = partial(
        _in_this_thread, torch.autograd._engine_run_backward
    )
    torch.Generator = _Generator
    kernels, rest = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name in _ONLY_METADATA.split():
        kernels.impl(
            name, partial(getattr(aten, name).default._op_dk, DispatchKey.CPU), "PrivateUse1"
        )
    for name in ("copy_", "convolution", "convolution_backward"):
        kernels.impl(name, partial(_run, getattr(aten, name).default), "PrivateUse1")
    rest.fallback(_run, "PrivateUse1")
    _LIBRARIES.extend([kernels, rest])


def _in_this_thread(run_backward, *args, **kwargs):
    with torch.autograd.set_multithreading_enabled(False):
        return run_backward(*args, **kwargs)


def _run(operator, *args, **kwargs):
    """The CPU's kernel, on the same memory."""
    if operator._opname not in _CROSSING:
        _require_one_device(operator, tree_leaves((args, kwargs)))
    originals = {}

    def to_host(value):
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor):
            return value
        host = (
            value
            if value.is_cpu
            else _set(
                torch.empty(0, dtype=value.dtype, device="cpu"), value.untyped_storage().host, value
            )
        )
        originals[id(host)] = (value, host, host.shape)
        return host

    def to_device(host):
        if not isinstance(host, Tensor):
            return host
        if id(host) not in originals:
            return _on_device(torch._C._acc.create_empty_tensor((0,), host.dtype), host)
        value, _, shape = originals[id(host)]
        return value if host.shape == shape else _on_device(value, host)

    return tree_map(to_device, operator(*tree_map(to_host, args), **tree_map(to_host, kwargs)))


def _require_one_device(operator, values):
    for value in values:
        if isinstance(value, Tensor) and value.is_cpu and value.ndim:
            raise RuntimeError(f"{operator} got a tensor on the CPU beside one on the device.")
        if isinstance(value, _HostGenerator) and value._cdata not in _OF_DEVICE:
            raise RuntimeError(f"{operator} got the CPU's generator.")


def _on_device(tensor, host):
    memory = host.untyped_storage()
    where = memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*where)
    storage.host = memory
    return _set(tensor, storage, host)


def _set(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, storage, *layout)
    torch._C._set_conj(tensor, like.is_conj())
    return tensor
