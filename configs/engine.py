"""The ``engine`` section: what trains the model."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.metadata import entry_points

from .validation import require_choice, require_positive


@dataclass(kw_only=True)
class EngineConfig:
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
        require_choice(
            "engine.name", self.name, sorted(entry_points(group="mupcheck.engines").names)
        )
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
