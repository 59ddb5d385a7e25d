"""The values of a frame's ``quantity`` column. Any other is a probe's. See ``meanings``."""

MEASURED = ("activation", "change", "update", "propagated", "attention")
"""Tensors of the forward pass, which have every statistic that was asked for."""

RULE = (
    *("gradient_power", "weight_power", "idle_steps", "entrywise", "independent_decay"),
    *("starts_as_sgd", "rank_sensitive", "sized_by_eps"),
)
"""What was measured of a parameter's optimizer. The last five are 1 where they hold."""

OF_PARAMETERS = (
    *("size", "stack", "gradient", "lr", "built_lr", "eps", "weight_decay", "l2_decay"),
    *("momentum", "ns_steps", "outside_model", *RULE),
    *("spectral_norm", "step_spectral_norm"),
)
"""One row for a parameter, however often it is used."""

OF_USES = (
    *("fan_in", "fan_out", "output_size", "init_rms", "weight_change", "layer_input"),
    *("layer_output", "multiplier", "inner_multiplier", "settled_multiplier", "input_multiplier"),
    *("layer_gradient", "gradient_share", "reaches_output", "reaches_gate", "reaches_norm"),
    *("constant_multiplier", "total_multiplier", "beyond_half", "repeats"),
    *("weight_multiplier", "normalized"),
)
"""One row for each place where a parameter is applied: the factors of that layer's output."""

OF_MODULES = (
    *("attention_bound", "query_change_bound", "attention_scale", "head_size"),
    *("eval_activation", "input", "parameter", "loss", "opaque", "without_targets"),
    *("choices", "top_k", "after_softmax", "normalized_gates", "output_gradient"),
)

SETTINGS = ("lr", "weight_decay", "l2_decay", "eps", "attention_scale", "constant_multiplier")
"""Numbers that a run was given, not measured, so that its seed and its batches play no part."""

CLASSES = ("model_class", "optimizer_class")
"""Rows that only carry a name, in the column ``module``."""

DERIVED = (
    *("aligned_update", "init_gain", "rate_gain", "scale_times_head_size", "sensitivity"),
    *("shrinkage", "travel"),
)
"""Products of the above. Findings cite them, but they have no rows."""

SUPPORTING = frozenset((*OF_PARAMETERS, *OF_USES, *OF_MODULES, *CLASSES, *DERIVED))

TWIN = "twin_"
"""The quantities of an exact check begin with this."""
