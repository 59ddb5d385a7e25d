"""From the config's ``engine`` section to an engine."""

from __future__ import annotations

from dataclasses import asdict

from ..configs.engine import EngineConfig
from ..coord_check.engines import Engine
from ..coord_check.engines.ranks import launched_ranks
from ..coord_check.engines.registry import engine_named


def make_engine(config: EngineConfig, *, one_a_rank: bool = False) -> Engine:
    """``one_a_rank`` lets each of a launcher's ranks have a plain torch engine to itself."""
    if config.name == "torch" and launched_ranks() > 1 and not one_a_rank:
        raise ValueError(
            f"The launcher started {launched_ranks()} ranks, but engine.name=torch is one process. "
            "Set engine.name to ddp, fsdp or deepspeed."
        )
    defaults = asdict(EngineConfig(name=config.name))
    options = {key: value for key, value in asdict(config).items() if value != defaults[key]}
    return engine_named(config.name, **options)
