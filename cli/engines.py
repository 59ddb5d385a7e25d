"""From the config's ``engine`` section to an engine."""

from __future__ import annotations

from ..configs.engine import EngineConfig
from ..coord_check import TorchEngine
from ..coord_check.engines.base import Engine


def make_engine(config: EngineConfig) -> Engine:
    if config.name != "torch":
        raise ValueError(f"engine.name={config.name} is not available.")
    return TorchEngine(
        config.device,
        accumulation=config.accumulation,
        clip=config.clip,
        precision=config.precision,
    )
