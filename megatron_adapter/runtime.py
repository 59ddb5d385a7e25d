"""Starting DeepSpeed, and undoing what its engines leave behind in the process."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from .._base.isolation import replaced


def import_deepspeed(device: str | torch.device | None = None) -> Any:
    # DeepSpeed picks its device once, on import.
    with ExitStack() as stack, redirect_stdout(sys.stderr):
        stack.callback(_unset_all_but, set(os.environ))  # It sets variables of its own, too.
        if str(device) == "cpu":
            os.environ.setdefault("DS_ACCELERATOR", "cpu")
        try:
            import deepspeed
        except ModuleNotFoundError as error:
            if error.name != "deepspeed":
                raise
            raise ModuleNotFoundError(
                "This needs DeepSpeed, which is not installed. Run: pip install deepspeed",
                name="deepspeed",
            ) from None
    # On a CPU it would first compile an all-reduce for inference, which takes minutes.
    getattr(deepspeed.ops, "__compatible_ops__", {})["deepspeed_shm_comm"] = False
    return deepspeed


def _unset_all_but(names: set[str]) -> None:
    for name in os.environ.keys() - names:
        del os.environ[name]


def start_deepspeed(device: torch.device, undo: ExitStack) -> None:
    """Let DeepSpeed use the ranks that are already joined, until ``undo`` is closed."""
    deepspeed = import_deepspeed()
    chosen = deepspeed.accelerator.get_accelerator().device_name()
    if chosen != device.type:
        raise ValueError(
            f"DeepSpeed runs on {chosen} in this process, not on {device.type}. "
            f"Set DS_ACCELERATOR={device.type} before it is imported."
        )
    if "LOCAL_RANK" not in os.environ:
        os.environ["LOCAL_RANK"] = str(device.index or 0)
        undo.callback(os.environ.pop, "LOCAL_RANK")
    if deepspeed.comm.comm.cdb is None:
        undo.callback(setattr, deepspeed.comm.comm, "cdb", None)
        groups = vars(deepspeed.utils.groups)  # It keeps its process groups in globals.
        undo.callback(groups.update, {k: copy.copy(v) for k, v in groups.items() if "_GROUP" in k})
        undo.callback(_close_world_copy, groups)
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)


def _close_world_copy(groups: dict[str, Any]) -> None:
    if groups["_WORLD_GROUP"] is not None:
        dist.destroy_process_group(groups["_WORLD_GROUP"])


@contextmanager
def fp16_anywhere() -> Iterator[None]:
    """DeepSpeed refuses fp16 on a CPU without native instructions, where torch is merely slow."""
    accelerator = import_deepspeed().accelerator.get_accelerator()
    with ExitStack() as stack:
        if accelerator.device_name() == "cpu":
            stack.enter_context(replaced(accelerator, "is_fp16_supported", lambda: True))
            dtypes = list(dict.fromkeys([*accelerator.supported_dtypes(), torch.float16]))
            stack.enter_context(replaced(accelerator, "supported_dtypes", lambda: dtypes))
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
