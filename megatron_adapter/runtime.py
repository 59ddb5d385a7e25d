"""Starting DeepSpeed, and undoing what its engines leave behind in the process."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

_ABSENT = object()


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute for the length of the block."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def import_deepspeed(device: str | torch.device | None = None) -> Any:
    # DeepSpeed picks its device once, on import.
    forces_cpu = str(device) == "cpu" and "DS_ACCELERATOR" not in os.environ
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        if forces_cpu:
            os.environ["DS_ACCELERATOR"] = "cpu"
            stack.callback(os.environ.pop, "DS_ACCELERATOR")
        try:
            import deepspeed
        except ModuleNotFoundError as error:
            if error.name != "deepspeed":
                raise
            raise ModuleNotFoundError(
                "This needs DeepSpeed, which is not installed. Run: pip install deepspeed",
                name="deepspeed",
            ) from None
    return deepspeed


def start_deepspeed(device: torch.device) -> None:
    """Let DeepSpeed use the ranks that are already joined."""
    deepspeed = import_deepspeed()
    chosen = deepspeed.accelerator.get_accelerator().device_name()
    if chosen != device.type:
        raise ValueError(
            f"DeepSpeed runs on {chosen} in this process, not on {device.type}. "
            f"Set DS_ACCELERATOR={device.type} before it is imported."
        )
    os.environ.setdefault("LOCAL_RANK", str(device.index or 0))
    # On a CPU it would first compile an all-reduce for inference, which takes minutes.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)


@contextmanager
def fp16_anywhere() -> Iterator[None]:
    """DeepSpeed refuses fp16 on a CPU without native instructions, where torch is merely slow."""
    accelerator = import_deepspeed().accelerator.get_accelerator()
    with ExitStack() as stack:
        if accelerator.device_name() == "cpu":
            stack.enter_context(replaced(accelerator, "is_fp16_supported", lambda: True))
        yield


def destroy(engine: Any) -> None:
    engine.destroy()
    if engine.pipeline_parallelism:
        # Its last outputs have hooks that lead back to it, a cycle that no collection frees.
        engine.pipe_buffers = engine.loss = engine.outputs = None


@contextmanager
def building(cleanup: ExitStack) -> Iterator[None]:
    """Put on ``cleanup`` what is needed to undo the engines and pipelines built in the block.

    An engine leaves its layout of ranks in a global, where it breaks the next one, and each
    pipeline opens half a dozen process groups that nothing closes.
    """
    deepspeed = import_deepspeed()
    groups, pipeline = deepspeed.utils.groups, deepspeed.pipe.PipelineModule
    cleanup.callback(setattr, groups, "mpu", groups.mpu)
    construct, known = pipeline.__init__, dist.distributed_c10d._world.pg_map

    def watched(*args: Any, **kwargs: Any) -> None:
        before = set(known)
        try:
            with redirect_stdout(None):  # It lists its layers, once for every run.
                construct(*args, **kwargs)
        finally:
            for group in [group for group in known if group not in before]:
                cleanup.callback(dist.destroy_process_group, group)

    cleanup.callback(setattr, F, "linear", F.linear)
    with replaced(pipeline, "__init__", watched):
        yield
    # ZeRO-3 replaces it for good, by the same product with a backward pass that cannot be watched.
    if getattr(F.linear, "__module__", "").startswith("deepspeed."):
        F.linear = torch._C._nn.linear
