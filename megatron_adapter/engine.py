"""The DeepSpeed engine: its settings, and how a model and an optimizer become a run."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._base.sharding import is_partitioned
from ..coord_check.engines import Run
from ..coord_check.engines.base import ModelFactory, Objective, OptimizerFactory
from ..coord_check.engines.optimizers import unpack_optimizers
from ..coord_check.engines.plain import PRECISIONS, TorchEngine, require_module, require_optimizer
from ..coord_check.engines.ranks import RankedEngine
from .optimizers import Schedules
from .runtime import building, destroy, fp16_anywhere, import_deepspeed, start_deepspeed

if TYPE_CHECKING:
    from .runs import EngineRun

Names = Callable[[str], str | None]

# DeepSpeed's default buffers take gigabytes, whatever the model's size.
_BUCKET = 2**22


class DeepSpeedEngine(RankedEngine):
    """DeepSpeed over every rank. A factory may also return what ``deepspeed.initialize`` made.

    Args:
        device: ``"cuda"`` or ``"cpu"``; by default the first that is there.
        zero_stage: 0 to 3.
        zero_init: Call the factory inside ``deepspeed.zero.Init``. It needs stage 3.
        pipeline_stages: Cut an ``nn.Sequential``, or a model with ``layers()``, into stages.
        offload: Keep the optimizer, and at stage 3 the weights, in the CPU's memory.
        accumulation: The number of micro-batches that each rank's share of a batch is split into.
        clip: The largest global gradient norm.
        precision: ``"fp32"``, ``"bf16"`` or ``"fp16"``, the last with dynamic loss scaling.
        config: A DeepSpeed config, laid over the one that these arguments make. Its batch sizes
            are not used, since the data set them, and ``"auto"`` leaves a key to the arguments.
    """

    def __init__(
        self,
        device: str | torch.device | None = None,
        *,
        zero_stage: int = 0,
        zero_init: bool = False,
        pipeline_stages: int = 1,
        offload: bool = False,
        accumulation: int = 1,
        clip: float | None = None,
        precision: str = "fp32",
        config: Mapping[str, Any] | None = None,
    ) -> None:
        TorchEngine(device, accumulation=accumulation, clip=clip, precision=precision)  # Validates.
        made = _config(zero_stage, offload, accumulation, clip, precision)
        self.config = _merged(made, _without_auto(config or {}))
        self.config.pop("train_batch_size", None)
        self.config["train_micro_batch_size_per_gpu"] = 1
        self.zero_init, self.pipeline_stages = zero_init, pipeline_stages
        self._stage = self.config["zero_optimization"]["stage"]
        _require_compatible(self._stage, zero_init, pipeline_stages, offload)
        self._deepspeed = import_deepspeed(device)
        super().__init__(device)
        if self.world_size % pipeline_stages:
            raise ValueError(
                f"{pipeline_stages} pipeline stages need a multiple of {pipeline_stages} ranks, "
                f"not {self.world_size}. Use torchrun --nproc-per-node {pipeline_stages}."
            )

    def join(self) -> ExitStack:
        start_deepspeed(self.device, undo := super().join())
        return undo

    def start(
        self, model: ModelFactory, optimizer: OptimizerFactory | None, objective: Objective
    ) -> Run:
        self.join()
        with ExitStack() as cleanup, building(cleanup):
            cleanup.enter_context(fp16_anywhere())
            with self._partitioning():
                built = model()
            is_ready, names = isinstance(built, self._deepspeed.DeepSpeedEngine), None
            if is_ready:
                self._adopt(built, optimizer)
            else:
                built, names = self._initialize(require_module(built), optimizer)
            cleanup.callback(destroy, built)
            self._require_even_stages(built)
            run = self._run(built, later := ExitStack(), objective, names)
            if not is_ready:
                run.optimization.repair()
            later.push(cleanup.pop_all())
        return run

    def _run(
        self, engine: Any, cleanup: ExitStack, objective: Objective, names: Names | None
    ) -> EngineRun:
        from .runs import DeepSpeedRun

        return DeepSpeedRun(engine, cleanup, objective, names)

    def _require_even_stages(self, engine: Any) -> None:
        if engine.pipeline_parallelism and engine.zero_optimization() and engine.basic_optimizer:
            counts = self.gather(len(engine.basic_optimizer.param_groups))
            if len(set(counts)) > 1 and not engine.using_bf16_optimizer:
                raise ValueError(
                    f"The ranks' optimizers have {counts} groups with parameters, and ZeRO hangs "
                    "in a pipeline unless these are equal. Cut it elsewhere, or use stage 0."
                )

    def _partitioning(self) -> Any:
        if not self.zero_init:
            return nullcontext()
        halves = [name for name in ("bf16", "fp16") if self.config.get(name, {}).get("enabled")]
        dtype = PRECISIONS[next(iter(halves), "fp32")]
        return self._deepspeed.zero.Init(config_dict_or_path=self.config, dtype=dtype)

    def _adopt(self, engine: Any, optimizer: OptimizerFactory | None) -> None:
        """Say which arguments a ready engine overrules."""
        default = _config(0, False, 1, None, "fp32") | {"train_micro_batch_size_per_gpu": 1}
        unused = [] if optimizer is None else ["`optimizer` and `scheduler`"]
        if self.config != default or self.pipeline_stages > 1:
            unused.append("the settings of DeepSpeedEngine")
        if unused:
            warnings.warn(
                f"The factory returns a ready DeepSpeed engine, so {' and '.join(unused)} have no "
                f"effect. Its own {type(engine.basic_optimizer).__name__} is checked.",
                stacklevel=2,
            )

    def _initialize(
        self, module: nn.Module, factory: OptimizerFactory | None
    ) -> tuple[Any, Names | None]:
        from .pipelines import Pipeline

        optimizer, schedulers = self._optimizer(module, factory)
        self.gather(None)  # Opening process groups would wait for a failed rank in vain.
        names = None
        if self.pipeline_stages > 1 and not isinstance(module, self._deepspeed.PipelineModule):
            pipeline = Pipeline(module, self.pipeline_stages)
            if optimizer is not None:
                pipeline.keep_own(optimizer)
            module, names = pipeline.module, pipeline.name
        engine, *_ = self._deepspeed.initialize(
            model=module,
            optimizer=optimizer,
            lr_scheduler=Schedules(optimizer, schedulers) if schedulers else None,
            config=copy.deepcopy(self.config),
            dist_init_required=False,
        )
        return engine, names

    def _optimizer(self, module: nn.Module, factory: OptimizerFactory | None) -> tuple[Any, list]:
        if factory is None and "optimizer" in self.config:
            return None, []
        if not any(map(is_partitioned, module.parameters())):
            module.to(self.device)
        optimizers, schedulers = unpack_optimizers(require_optimizer(factory)(module))
        if len(optimizers) > 1:
            raise ValueError(
                f"DeepSpeed takes one optimizer, not {len(optimizers)}. Use one with several "
                "groups, or the engine 'ddp' or 'fsdp'."
            )
        keys = {key for group in optimizers[0].param_groups for key in group}
        if self._stage and keys & {"ns_steps", "matrix_axes"}:
            raise ValueError(
                "ZeRO flattens the weights, and this optimizer needs them as matrices. Use stage 0."
            )
        for key, given in {"optimizer": optimizers, "scheduler": schedulers}.items():
            if given and key in self.config:
                raise ValueError(f"The DeepSpeed config has its own {key}. Drop one of the two.")
        return optimizers[0], schedulers


def _config(
    stage: int, offload: bool, accumulation: int, clip: float | None, precision: str
) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage}
    if stage:
        zero |= {"reduce_bucket_size": _BUCKET, "allgather_bucket_size": _BUCKET}
    if stage == 3:  # A small model is to be partitioned as the large one will be.
        zero["stage3_param_persistence_threshold"] = 0
    if offload:
        parts = ["offload_optimizer", "offload_param"][: 1 + (stage == 3)]
        zero |= {part: {"device": "cpu"} for part in parts}
    return {
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": clip or 0.0,  # Left out, it is 1.
        "zero_optimization": zero,
        # The optimizer under test must run, not one that DeepSpeed prefers.
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
    } | ({} if precision == "fp32" else {precision: {"enabled": True}})


def _without_auto(config: Mapping[str, Any], path: str = "") -> dict[str, Any]:
    """A copy without the values that transformers' Trainer would fill in."""
    if not isinstance(config, Mapping):
        raise TypeError(f"`config` must be a dict, not {config!r}. Read a file with json.load.")
    copied = {}
    for key, value in config.items():
        if isinstance(value, Mapping):
            copied[key] = _without_auto(value, f"{path}{key}.")
        elif not isinstance(value, str) or value != "auto":
            copied[key] = copy.deepcopy(value)
        elif path.startswith(("optimizer.", "scheduler.")):
            raise ValueError(
                f'{path}{key} is "auto" in the DeepSpeed config, and only a Trainer knows its '
                "value. Write the number there, or use hf_adapter.check_trainer."
            )
    return copied


def _merged(base: dict[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    nested = [key for key in changes if all(isinstance(d.get(key), dict) for d in (base, changes))]
    return {**base, **changes, **{key: _merged(base[key], changes[key]) for key in nested}}


def _require_compatible(stage: int, zero_init: bool, pipeline_stages: int, offload: bool) -> None:
    if stage not in range(4):
        raise ValueError(f"zero_stage must be 0, 1, 2 or 3, not {stage!r}.")
    if pipeline_stages < 1:
        raise ValueError(f"pipeline_stages must be at least 1, not {pipeline_stages}.")
    if pipeline_stages > 1 and stage > 1:
        raise ValueError(f"DeepSpeed's pipelines need zero_stage 0 or 1, not {stage}.")
    if zero_init and stage != 3:
        raise ValueError(f"zero_init needs zero_stage 3, not {stage}.")
    if offload and not stage:
        raise ValueError("offload needs zero_stage 1, 2 or 3.")
