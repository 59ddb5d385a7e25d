"""mup's ``_record_coords``, for projects that hook the modules in a loop of their own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..._base.tensors import activations
from ..recording.rows import Collector, Key
from ..recording.statistics import L1, Choices, resolve


def _record_coords(
    records: list[dict[str, Any]],
    width: Any,
    modulename: str,
    t: int,
    output_fdict: Choices | None = None,
    input_fdict: Choices | None = None,
    param_fdict: Choices | None = None,
) -> Callable[[nn.Module, Any, Any], None]:
    """Return a forward hook that appends a module's statistics to ``records``, as mup's does.

    Each row has ``width``, ``module``, ``t`` and the statistics. Masks, token ids and None are
    passed over. The rows hold activations alone; :func:`watch` records all that a verdict needs.
    """
    statistics = {
        "output": L1 if output_fdict is None else resolve(output_fdict),
        "input": resolve(input_fdict),
        "parameter": resolve(param_fdict),
    }

    @torch.no_grad()
    def hook(module: nn.Module, args: Any, output: Any) -> None:
        collector = Collector(statistics, in_pieces=False)
        tensors = {
            "output": activations(output, modulename, ":out"),
            "input": activations(args, modulename, ":in"),
            "parameter": ((f"{modulename}:param[{n}]", p) for n, p in module.named_parameters()),
        }
        for quantity, named in tensors.items():
            if statistics[quantity]:
                for name, tensor in named:
                    collector.add(Key(quantity, name), tensor)
        for row in collector.rows(lambda own: [own]):
            values = {column: row[column] for column in statistics[row["quantity"]]}
            records.append({"width": width, "module": row["module"], "t": t, **values})

    return hook
