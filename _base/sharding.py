"""Tensors that are sharded or have master copies: under FSDP2, DTensor, ZeRO and Megatron.

Whatever gives or takes a whole value is a collective: every rank must call it, in the same order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _functorch

from .tensors import widened
from .wrappers import is_a


def is_dtensor(tensor: Any) -> bool:
    return hasattr(tensor, "placements")


def is_partitioned(tensor: Any) -> bool:
    """ZeRO-3 leaves an empty tensor in its place, except while its module runs."""
    return hasattr(tensor, "ds_id")


def is_sharded(tensor: Tensor) -> bool:
    return is_dtensor(tensor) or is_partitioned(tensor)


def is_in_pipeline(parameter: Tensor) -> bool:
    """Under DeepSpeed's pipeline, a tied table trains on stages that run only one of its uses."""
    return hasattr(parameter, "ds_pipe_replicated")


def has_zero_master(parameter: Tensor) -> bool:
    """ZeRO's optimizer steps a flat fp32 copy in its place."""
    return is_partitioned(parameter) or hasattr(parameter, "_hp_mapping")


def is_plain(tensor: Tensor) -> bool:
    """Dense, whole, and outside any ``torch.func`` transform."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and not is_partitioned(tensor)
        and not _functorch.is_functorch_wrapped_tensor(tensor)
    )


def unwrapped_tensor(tensor: Tensor, batch_first: bool = False) -> Tensor:
    """Under ``torch.vmap``, the tensor of all examples. One example's may not outlive the call."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        axis = _functorch.maybe_get_bdim(tensor)
        tensor = _functorch.get_unwrapped(tensor)
        if batch_first and axis > 0:
            tensor = tensor.movedim(axis, 0)
    return tensor


def full_shape(tensor: Tensor) -> tuple[int, ...]:
    return tuple(getattr(tensor, "ds_shape", tensor.shape))


def full_size(tensor: Tensor) -> int:
    return math.prod(full_shape(tensor))


def whole(tensor: Any) -> Tensor:
    """All of a DTensor, such as a gradient or a loss."""
    if not is_dtensor(tensor):
        return tensor
    if tensor.device.type != tensor.device_mesh.device_type:
        tensor = tensor.to(tensor.device_mesh.device_type)  # NCCL cannot gather what is offloaded.
    return tensor.full_tensor()


def device_in_use(parameter: Any) -> torch.device:
    """Where its operations run. FSDP may keep its shard on the host."""
    if is_dtensor(parameter) and parameter.device.type != parameter.device_mesh.device_type:
        return torch.empty(0, device=parameter.device_mesh.device_type).device
    return parameter.device


def laid_out_as(like: Any, value: Tensor) -> Tensor:
    """A value that every rank has, as a DTensor if ``like`` is one. Nothing is exchanged."""
    return _distributed(value, like.device_mesh, like.placements) if is_dtensor(like) else value


def _distributed(value: Tensor, mesh: Any, placements: Sequence[Any]) -> Any:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, mesh, placements, src_data_rank=None)


def whole_of(parameter: Any, part: Tensor) -> Tensor:
    """All of a parameter's gradient, of which tensor parallelism may show a rank only a slice."""
    if not _is_slice(parameter, part):
        return whole(part)
    from torch.distributed.tensor import DTensor

    layout = {"shape": parameter.shape, "stride": parameter.stride()}
    return whole(DTensor.from_local(part, parameter.device_mesh, _cuts(parameter, part), **layout))


def part_of(parameter: Any, used: Tensor, value: Tensor) -> Tensor:
    """A whole value of the parameter, laid out as ``used``, which its operations get."""
    if _is_slice(parameter, used):
        return _distributed(value, parameter.device_mesh, _cuts(parameter, used)).to_local()
    return laid_out_as(used, value)


def _is_slice(parameter: Tensor, used: Tensor) -> bool:
    return is_dtensor(parameter) and not is_dtensor(used) and used.shape != parameter.shape


def _cuts(parameter: Any, used: Tensor) -> list[Any]:
    """The placements that remain once FSDP, whose axes of the mesh come first, has gathered it."""
    from torch.distributed.tensor import Replicate, Shard

    axes = [getattr(placement, "dim", None) for placement in parameter.placements]
    return [
        Shard(axis)
        if axis is not None
        and axis not in axes[at + 1 :]
        and used.shape[axis] != parameter.shape[axis]
        else Replicate()
        for at, axis in enumerate(axes)
    ]


def shard_of(tensor: Tensor) -> Tensor:
    """The tensor that holds this rank's part of a DTensor. It is the same object each time."""
    return getattr(tensor, "_local_tensor", tensor)


def carrier(tensor: Tensor) -> Tensor:
    """What stays the same while DTensor and ``torch.func`` wrap and unwrap it out of sight."""
    return unwrapped_tensor(shard_of(tensor))


def local(tensor: Any) -> Tensor:
    """This rank's values as a plain dense tensor, outside autograd."""
    values = tensor.detach()
    if is_partitioned(tensor) and not tensor.numel():
        # The last rank's partition ends in padding.
        before = torch.distributed.get_rank(tensor.ds_process_group) * tensor.ds_tensor.numel()
        values = tensor.ds_tensor.detach()[: max(0, tensor.ds_numel - before)]
    elif is_dtensor(values):
        # The shards of a DTensor pool across ranks, but its partial sums must be added first.
        is_partial = any(placement.is_partial() for placement in values.placements)
        values = whole(values) if is_partial else values.to_local()
    if values.is_nested:
        return torch.cat([part.flatten() for part in values.unbind()])
    return values.to_dense() if values.layout != torch.strided else values


def gathered(tensor: Tensor, *, written: bool = False) -> AbstractContextManager[object]:
    """Inside, a partitioned parameter is whole. If it is ``written``, rank 0's value is kept."""
    if not is_partitioned(tensor):
        return nullcontext()
    from deepspeed import zero

    return zero.GatheredParameters([tensor], modifier_rank=0 if written else None)


def fsdp_units(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if is_a(module, "FSDPModule")]


def reshard(model: nn.Module) -> None:
    """After a pass with no backward, FSDP leaves gathered weights in place of those that train."""
    for unit in fsdp_units(model):
        unit.reshard()


def forget_pass(model: nn.Module) -> None:
    """Between steps, after a pass with no backward. FSDP does not even reshard a unit of which
    only some modules have run, such as a head without its norm."""
    for unit in fsdp_units(model):
        if unit._get_fsdp_state()._is_root and hasattr(unit, "reset_iter_state"):
            unit.reset_iter_state()
    reshard(model)


def require_readable(parameter: Tensor) -> None:
    if any(hasattr(parameter, mark) for mark in ("_is_flat_param", "_fsdp_flattened")):
        raise NotImplementedError(
            "FullyShardedDataParallel (FSDP1) flattens the parameters into one vector, where their "
            "updates cannot be told apart. Shard with torch.distributed.fsdp.fully_shard (FSDP2), "
            "or return the bare model and use the engine 'fsdp'."
        )


def stepped_for(parameter: Tensor) -> Tensor:
    """What a torch optimizer holds for the parameter. Megatron gives it an fp32 copy."""
    master = getattr(parameter, "main_param", None)
    return parameter if master is None else master


def require_whole_master(parameter: Tensor) -> None:
    master = getattr(parameter, "main_param", parameter)
    if master is None or (master is not parameter and master.numel() != parameter.numel()):
        raise NotImplementedError(
            "Megatron's distributed optimizer gives each rank a piece of the fp32 weights. Leave "
            "out --use-distributed-optimizer, or use one data-parallel rank."
        )


def master_reader(model: nn.Module) -> Callable[[Tensor], Tensor | None]:
    """``read_master`` for this model. Under FSDP's mixed precision, the shards are the masters."""
    casts = any(unit._get_fsdp_state()._mp_policy.param_dtype for unit in fsdp_units(model))
    return read_parameter if casts else read_master


def read_master(parameter: Any) -> Tensor | None:
    """The whole fp32 original that DeepSpeed or Megatron keeps beside the parameter, if any."""
    if hasattr(parameter, "main_param"):
        require_whole_master(parameter)
        return parameter.main_param.detach().view_as(parameter)
    if _has_zero3_master(parameter):
        return parameter._z3_optimizer.get_full_hp_param(parameter)
    return parameter.get_full_hp_param() if hasattr(parameter, "_hp_mapping") else None


@torch.no_grad()
def read_parameter(parameter: Any) -> Tensor:
    """A copy of the whole value, in at least fp32, from the master weights where there are any."""
    require_readable(parameter)
    if (master := read_master(parameter)) is not None:
        return widened(master.detach()).clone()
    with gathered(parameter):
        return widened(whole(parameter).detach()).clone()


@torch.no_grad()
def write_parameter(parameter: Any, value: Tensor) -> None:
    """Set the working and the master weights. Every rank passes the same whole value."""
    require_readable(parameter)
    shape = full_shape(parameter)
    if tuple(value.shape) != shape:
        raise ValueError(f"The parameter has the shape {shape}, not {tuple(value.shape)}.")
    value = value.contiguous()
    if hasattr(parameter, "main_param"):
        read_master(parameter).copy_(value)  # type: ignore[union-attr]
    elif _has_zero3_master(parameter):
        parameter._z3_optimizer.set_full_hp_param(value.float(), parameter)
    elif hasattr(parameter, "_hp_mapping"):
        parameter.set_full_hp_param(value)
    if is_partitioned(parameter):
        with gathered(parameter, written=True):
            parameter.data.copy_(value)
    elif is_dtensor(parameter):
        parameter.to_local().copy_(shard_of(laid_out_as(parameter, value)))
    else:
        parameter.copy_(value)


def _has_zero3_master(parameter: Any) -> bool:
    optimizer = getattr(parameter, "_z3_optimizer", None)
    return optimizer is not None and optimizer.get_param_id(parameter) in optimizer.grad_position
