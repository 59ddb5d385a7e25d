"""The set-ups that cannot be followed in someone else's loop, and how each is recognised."""

from __future__ import annotations

import gc
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..._base.isolation import replaced
from ..._base.ranks import rank_and_size
from ..._base.sharding import require_readable, require_whole_master
from ..._base.wrappers import is_a

PIPELINE = (
    "A pipeline's ranks each see a part of the model. Record with one stage, or use `check` with "
    "the engine 'deepspeed'."
)


def require_supported(model: nn.Module) -> None:
    """Nothing is exchanged, since a pipeline's later stages may be waiting for this rank."""
    for parameter in model.parameters():
        require_readable(parameter)
        require_whole_master(parameter)
    if is_a(model, "PipelineModule") or (rank_and_size()[1] > 1 and _is_stage(model)):
        raise NotImplementedError(PIPELINE)


def _is_stage(model: nn.Module) -> bool:
    """Megatron's stages say which ends they lack. Torch's are held by a ``PipelineStage``."""
    if any(getattr(model, end, True) is False for end in ("pre_process", "post_process")):
        return True
    if (module := sys.modules.get("torch.distributed.pipelining.stage")) is None:
        return False
    stages = [own for own in gc.get_objects() if issubclass(type(own), module._PipelineStageBase)]
    parts = set(model.modules())
    return any(own.num_stages > 1 and not parts.isdisjoint(own.submod.modules()) for own in stages)


def on_receiving(function: Callable[[], None]) -> AbstractContextManager[object]:
    """Call the function when this rank, outside any module, asks one other rank for a tensor."""
    if not dist.is_available():
        return nullcontext()
    receive = dist.ProcessGroup.recv

    def announced(*args: Any, **kwargs: Any) -> Any:
        if all(frame.f_code.co_name != "_call_impl" for frame, _ in traceback.walk_stack(None)):
            function()
        return receive(*args, **kwargs)

    return replaced(dist.ProcessGroup, "recv", announced)


def require_one_replica(wrapper: nn.Module) -> None:
    if isinstance(wrapper, nn.DataParallel) and len(wrapper.device_ids) > 1:
        raise NotImplementedError(
            "DataParallel runs replicas of the model in threads, which cannot be recorded. "
            "Use torchrun, or make one GPU visible."
        )


def is_capturing() -> bool:
    """While a CUDA graph is captured no value may be read, and its replays run no Python."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
