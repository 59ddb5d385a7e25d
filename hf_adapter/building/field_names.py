"""What the fields of transformers' configs mean, by name. All that is particular is here.

No entry is taken on trust: ``builder`` runs the model that follows from them, and where that
fails, it looks by trial for the field that was misread.
"""

from __future__ import annotations

import re
from typing import Any


def leaf(field: str) -> str:
    """A field's own name, without those of the configs around it."""
    return field.rpartition(".")[2]


class Names:
    """A set of fields, given by regular expressions for their own names."""

    def __init__(self, *patterns: str) -> None:
        self._pattern = re.compile("|".join(patterns))

    def __contains__(self, field: str) -> bool:
        return bool(self._pattern.fullmatch(leaf(field)))


# Along width.

HEAD_SIZES = Names(r".*head_?(dim|size)", r"(.*_)?(d_head|dim_head)", "d_kv", "kv_channels")
HEAD_PARTS = Names("rotary_dim")
HEAD_COUNTS = Names(r".*heads(_per_layer)?", "n_head", r"(mamba_)?n_?groups", "num_query_groups")
STATE_GROUPS = Names(r"(mamba_)?n_?groups")
"""Where there is one, all heads share their B and C by design, and so it stays one."""
HEAD_FAMILIES = ("mamba", "linear", "swa", "encoder", "decoder")
"""A word that sets a layer's heads apart from those of the model's main attention."""
RECURRENT_FAMILIES = ("mamba", "linear")
"""These have no softmax whose scale could be set, so they always widen by adding heads."""
INDEXERS = Names(r"index(er)?_.*")
"""An indexer only chooses tokens for attention. Its heads stay, as a router's experts do."""
INNER_SIZES = Names(
    r".*intermediate_size.*",
    r".*ffn_(dim|hidden_size)",
    r"[nd]_inner|d_?ff|dim_ff|hidden_dim",
)
STREAM_SIZES = Names(
    r"(attention_)?hidden_size|mamba_d_ssm|lru_width|pooler_output_size",
    r"(.*_)?embed(ding)?_(proj_)?(dim|size)",
)
"""Sizes that other fields fix: a copy of the width, or all the heads of a layer together."""

# Along depth.

DEPTHS = Names(r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|num_blocks|num_layers_per_stack")
LAYER_INDICES = Names(r".*_(layer_ids|layer_indices|idxs)", r"(moe|mlp_only|index)_layers")
SOURCE_LAYERS = Names("kv_source_layers")
LEADING_LAYERS = Names(
    r"first_k_dense_replace|num_dense_(layers|blocks)|max_window_layers|n_input_layers",
    r"moe_layer_start_index|loop_layer_index_(start|end)",
)
TRAILING_LAYERS = Names("num_kv_shared_layers", "n_output_layers")
STAGE_BOUNDS = Names(r"n_(input|output)_layers", r"loop_layer_index_(start|end)")
"""Layers on the two sides of these are built alike, and run differently."""
DERIVED_FROM_DEPTH = Names("n_recurrent_layers")

# Along experts.

EXPERT_COUNTS = Names(r"(moe_)?num_(local_)?experts|n_routed_experts")
TOP_KS = Names(r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts")

# What shrinking does.

VOCABULARIES = Names(r"(.*_)?vocab_size(_per_layer_input|_base)?")
LIMITS: dict[Names, float] = {
    VOCABULARIES: 256,
    EXPERT_COUNTS: 8,
    TOP_KS: 2,
    Names("zero_expert_num"): 2,
    Names(r"n_group|num_expert_group|o_groups|index(er)?_(n|num)_heads"): 2,
    Names(r"topk_group|n_layers_per_attn_res_block"): 1,
    Names(r".*lora_rank|(adapter|laurel)_rank|hc_lowrank|router_hidden_size"): 32,
    Names(r"hidden_size_per_layer_input|moe_latent_size|cross_attention_hidden_size"): 32,
    Names(r"(ssm_)?state_size|mamba_d_state|(time_step|mamba_dt)_rank|index(er)?_head_dim"): 16,
    Names(r"(mamba_)?chunk_size|max_source_positions|num_mel_bins"): 16,
    # A sequence must hold whole windows, or their compressor has nothing to do.
    Names(r".*compressed_(sparse_)?attention|index_compression"): 4,
    Names("ffn_proj_factor"): 2.0,  # xLSTM rounds its 2.667.
    Names("block_auto_adjust_ff_dim"): False,  # LFM2 rounds to a multiple of 256.
    Names("image_size"): 32,
    Names("patch_size"): 8,
}
"""The most that ``shrink`` allows."""

UNSET: dict[str, Any] = {
    "num_key_value_heads": lambda fields: fields["num_attention_heads"],
    "head_dim": lambda fields: fields["hidden_size"] // fields["num_attention_heads"],
    "default_language": lambda fields: fields["languages"][0],
    "cross_attention_hidden_size": 32,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
}
"""Values for fields that some default configs leave unset, and cannot run without."""

UNSET_IN: dict[str, dict[str, Any]] = {
    "cohere_compass_text": {
        "rope_parameters": lambda fields: {
            kind: {"rope_type": "default", "rope_theta": 10_000.0} for kind in fields["layer_types"]
        }
    },
    "dbrx": {"attn_config.rope_theta": 10_000.0, "attn_config.clip_qkv": 8.0},
    "lfm2_moe": {
        "layer_types": lambda fields: [
            "full_attention" if index % 4 == 2 else "conv"
            for index in range(fields["num_hidden_layers"])
        ]
    },
}
"""Likewise, for fields that other architectures can do without."""

EXTRA_IDS = {
    "roc_bert": {"input_shape_ids": 256, "input_pronunciation_ids": 256},
    "xlnet": {"token_type_ids": 2},
}
"""Inputs beside the tokens, without which some embedding is not read; each with its range."""

_DRAFTS = "drafts tokens from the hidden states, keys and values of another model"
_CODEBOOKS = "predicts several audio codebooks at once, from the states of a text encoder"
UNSUPPORTED = {
    "blt": "is four transformers, each with a width of its own",
    "gemma4_assistant": _DRAFTS,
    "gemma4_unified_assistant": _DRAFTS,
    "git": "has a loss only for text that follows an image",
    "musicgen": _CODEBOOKS,
    "musicgen_melody": _CODEBOOKS,
    "reformer": "trains only on sequences of the one length that its axial positions have",
}
"""By ``model_type``, why no width and no batch of tokens describe it."""

FIXED_SIZES = Names(r".*(_size|_dim|_rank|lowrank|_heads|_experts|_state|_groups?)")
NOT_SIZES = Names(r".*(window|chunk|block|batch|pool|group)_size", r"max_.*")
"""Which of the fields that stay are worth listing in a report."""
