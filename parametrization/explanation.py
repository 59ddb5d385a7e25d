"""What a scheme does to a model, as a table of factors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import nn

from .builtin_factors import FactorPlace
from .matrices import matrix_axes
from .scaled_model import ScaledModel, ScaledTensor
from .update_rules import rule_for, rule_named, setting_factors

if TYPE_CHECKING:
    import pandas as pd

_COLUMNS = ["name", "shape", "role", "std", "init", "multiplier", "lr", "eps", "decay", "note"]


def factor_table(
    scaled: ScaledModel, optimizer: str, decay: str, options: Mapping[str, Any]
) -> pd.DataFrame:
    import pandas as pd

    tensors = scaled.tensors()
    rows = [_tensor_row(tensor, optimizer, decay, options) for tensor in tensors]
    rows += [row for tensor in tensors for row in _input_rows(scaled, tensor)]
    for name, scale in scaled.narrow.attention.items():
        tuned = scaled.tunables.attention_multiplier if scale.has_softmax else 1.0
        exponent = None if scale.how == "logits" else scaled.scheme.attention
        if exponent is not None or tuned != 1:
            ratio = scale.head_ratio(scaled.model.get_submodule(name), scaled.width_ratio)
            factor = tuned * ratio ** (exponent or 0.0)
            is_known = exponent is not None and not math.isnan(scale.scale)
            note = f"scale {scale.scale * factor:.4g}" if is_known else ""
            rows.append({"name": name, "role": "attention", "multiplier": factor, "note": note})
    for name in scaled.narrow.branches:
        factor = scaled.branch_multiplier
        rows.append({"name": name, "role": "residual", "multiplier": factor, "note": ""})
    return pd.DataFrame(rows, columns=_COLUMNS)


def _tensor_row(
    tensor: ScaledTensor, optimizer: str, decay: str, options: Mapping[str, Any]
) -> dict[str, Any]:
    rule, role = rule_for(tensor, optimizer), tensor.base
    step = setting_factors(tensor, rule, decay, {"matrix_axes": matrix_axes(role), **options})
    eps = step.get("eps", step.get("matrix_eps", math.nan))
    init = math.nan if tensor.init_factor is None else tensor.init_factor
    notes = [rule] if rule_named(optimizer).rest else []
    if role.role == "tied":
        notes.append(f"multiplier on {', '.join(role.sites or role.input_sites)}")
    elif role.direction:
        notes.append("magnitude of a weight norm")
    elif tensor.factors.folded != 1:
        notes.append("multiplier folded in")
    on_input = role.role == "tied" and not role.sites
    multiplier = tensor.factors.input_multiplier if on_input else tensor.factors.multiplier
    values = (tensor.name, tensor.shape, role.role, init * tensor.init.size, init, multiplier)
    factors = (step["lr"], eps[0] if isinstance(eps, tuple) else eps, step["weight_decay"])
    return dict(zip(_COLUMNS, (*values, *factors, "; ".join(notes)), strict=True))


def _input_rows(scaled: ScaledModel, tensor: ScaledTensor) -> list[dict[str, Any]]:
    """The multipliers on a tensor's use as an input, where its own row does not show them."""
    is_tied = tensor.base.role == "tied"
    sites = [FactorPlace(tensor.name, "embedding"), FactorPlace(tensor.name, "input")]
    powers = filter(None, map(scaled.narrow.builtin.get, sites[: 1 if is_tied else 2]))
    notes = [f"cancels the model's width^{power:g}" for power in powers]
    if tensor.base.is_first and scaled.tunables.embedding_multiplier != 1:
        notes.append("embedding_multiplier")
    rows = []
    if notes:
        for name in tensor.base.input_sites:
            role = (
                "lookup" if isinstance(scaled.model.get_submodule(name), nn.Embedding) else "layer"
            )
            factor = tensor.factors.input_multiplier
            rows.append(
                {"name": name, "role": role, "multiplier": factor, "note": "; ".join(notes)}
            )
    return rows
