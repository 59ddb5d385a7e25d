"""Starting one cell's run, with a description of it for a later resume to compare."""

from __future__ import annotations

from typing import Any

from ..coord_check.engines import Run
from ..coord_check.engines.base import Objective
from ..coord_check.engines.setups import Setup, batch_fingerprint
from .batches import Feed, held_out
from .grid import Cell
from .recipe import Recipe


def start(recipe: Recipe, cell: Cell, objective: Objective) -> tuple[Run, Setup]:
    """The random generators must be seeded."""
    loss, optimizer = recipe.loss, recipe.optimizer
    facts: dict[str, Any] = {
        "schedule": recipe.plan,
        "divergence": recipe.divergence,
        "loss": None if loss is None else getattr(loss, "__name__", type(loss).__name__),
        "first training batch": batch_fingerprint(next(Feed(recipe, 0))),
        "first validation batch": batch_fingerprint(next(held_out(recipe), None)),
        "validation batches": len(recipe.validation or ()),  # type: ignore[arg-type]
    }
    setup = Setup(recipe.engine, recipe.models[cell.size], optimizer, [loss, recipe.data], facts)
    build = setup.optimizer or optimizer
    return recipe.engine.start(
        setup.model, lambda m: recipe.plan.attach(build(m)), objective
    ), setup
