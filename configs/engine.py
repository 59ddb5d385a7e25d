"""The ``engine`` section: what trains the model."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import entry_points

from .validation import require_choice, require_positive


@dataclass(kw_only=True)
class EngineConfig:
    """What trains the model. Under a launcher, each rank takes its share of every batch.

    Attributes:
        name: `torch`, `ddp`, `fsdp`, `deepspeed`, or an engine that another package registers.
        zero_stage: DeepSpeed's ZeRO stage, 0 to 3.
        zero_init: Build the model inside DeepSpeed's `zero.Init`. It needs stage 3.
        pipeline_stages: DeepSpeed's pipeline stages, at ZeRO stage 0 or 1.
        offload: Keep DeepSpeed's optimizer, and at stage 3 the weights, in the CPU's memory.
        accumulation: Micro-batches in a step, on each rank.
        clip: The limit on the gradient's global norm. By default there is none, although
            DeepSpeed's own default is 1.
        precision: `fp32`, `bf16` or `fp16`. DeepSpeed casts the weights, and the others use
            autocast. A step that overflows in fp16 is repeated and not counted.
        device: Such as `cpu` or `cuda:1`; by default CUDA, MPS or the CPU. Each rank takes the GPU
            of its local rank.
    """

    name: str = "torch"
    zero_stage: int = 0
    zero_init: bool = False
    pipeline_stages: int = 1
    offload: bool = False
    accumulation: int = 1
    clip: float | None = None
    precision: str = "fp32"
    device: str | None = None

    def __post_init__(self) -> None:
        if self.name != EngineConfig.name:  # The list is read from every installed package.
            names = sorted(entry_points(group="mupcheck.engines").names)
            require_choice("engine.name", self.name, names)
        require_choice("engine.precision", self.precision, ("fp32", "bf16", "fp16"))
        require_positive("engine.pipeline_stages", self.pipeline_stages)
        require_positive("engine.accumulation", self.accumulation)
        require_positive("engine.clip", self.clip)
        if self.zero_stage not in range(4):
            raise ValueError(f"engine.zero_stage must be 0, 1, 2 or 3, not {self.zero_stage}.")
        if self.name != "deepspeed" and (
            self.zero_stage or self.zero_init or self.pipeline_stages > 1 or self.offload
        ):
            raise ValueError(
                "engine.zero_stage, engine.zero_init, engine.pipeline_stages and engine.offload "
                f"need engine.name=deepspeed, not {self.name}."
            )
