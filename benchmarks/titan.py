"""Trains a small Llama 3 with torchtitan's own trainer on the CPU, for `mupcheck script` to check.

Put a checkout of pytorch/torchtitan (b5bcd76) on PYTHONPATH, and install spmd_types==0.2.3, tyro
and torch_checkpointing. Then, with one rank or two, and with or without --mup:

    mupcheck script --widths 64,256 --method exact -- torchrun --nproc-per-node 2 \
        benchmarks/titan.py --width {width} --out {scratch} --mup

The model, its sharding, FSDP2 in bf16, selective checkpointing, the optimizer container, clipping
and the chunked loss are torchtitan's. The tokens are random, and CUDA's calls are stood in for.
"""

import argparse
import os
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
import torch.nn.attention.flex_attention as flex

from mupcheck.parametrization import Parametrization

BASE, HEAD, VOCABULARY, TOKENS = 64, 16, 128, 64
UNUSED = (
    "components.data components.data.collators components.data.loader hf_datasets.text_datasets"
)


def stand_in_for_cuda():
    """Before torchtitan's trainer is imported."""
    for name in ("torch.utils.tensorboard", *(f"torchtitan.{own}" for own in UNUSED.split())):
        sys.modules.setdefault(name, MagicMock(DataloaderExhaustedError=EOFError))
    torch.compiler.set_stance("force_eager")
    flex._validate_device = lambda *_: None  # Uncompiled, its backward pass runs anywhere.
    from torchtitan.tools import utils

    utils.device_type, utils.device_module = "cpu", MagicMock()
    utils.device_module.configure_mock(
        **{
            "get_device_name.return_value": "CPU",
            "get_device_properties.return_value": SimpleNamespace(total_memory=2**30),
            "memory_stats.return_value": {},
        }
    )
    utils.get_local_device = lambda: torch.device("cpu")
    utils.get_peak_flops = lambda _: 1e12
    from torchtitan.distributed import utils as distributed

    distributed.set_pg_timeouts = lambda **_: None


stand_in_for_cuda()

from torchtitan.models import llama3  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402


class RandomTokens:
    """In place of the data loader, the tokenizer and their configs."""

    def build(self, **_):
        return self

    def __iter__(self):
        generator = torch.Generator().manual_seed(0)
        while True:
            tokens = torch.randint(VOCABULARY, (TOKENS + 1,), generator=generator)
            yield {"input": tokens[:-1], "positions": torch.arange(TOKENS) % 32}, tokens[1:]


def model_config(width):
    """The debug model at this width. Its MLP has 176 units at 64, and 688 at 256."""
    debug = llama3.model_registry("debugmodel").model
    layers = llama3._build_llama3_layers(
        n_layers=2,
        dim=width,
        n_heads=width // HEAD,
        n_kv_heads=width // HEAD // 2,
        hidden_dim=llama3.compute_ffn_hidden_dim(width, multiple_of=16),
        rope=replace(debug.layers[0].attention.rope, max_context_length=TOKENS),
        attn_backend="flex",
    )
    head = {"param_init": llama3._output_linear_init(width), "out_features": VOCABULARY}
    return replace(
        debug,
        dim=width,
        vocab_size=VOCABULARY,
        tok_embeddings=replace(
            debug.tok_embeddings, num_embeddings=VOCABULARY, embedding_dim=width
        ),
        layers=layers,
        norm=replace(debug.norm, normalized_shape=width),
        lm_head=replace(debug.lm_head, in_features=width, **head),
    )


def build(width):
    model = model_config(width).build()
    with torch.no_grad():
        model.init_weights()
    return model


def converted(spec, width):
    """The model's spec in muP, through the two places where torchtitan hands over the model."""
    tokens = torch.arange(TOKENS)
    masks = build(BASE).get_attention_masks(positions=tokens)
    mup = Parametrization(build, BASE, example={"tokens": tokens, "attention_masks": masks})

    def parallelize(model, **options):
        return spec.parallelize_fn(mup.attach(model, width), **options)

    def after_optimizer(optimizers, parts, _):
        mup.rescale_init(parts[0])
        mup.scale_optimizer(parts[0], optimizers)

    return replace(spec, parallelize_fn=parallelize, post_optimizer_build_fn=after_optimizer)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--width", type=int, required=True)
    parser.add_argument("--out", required=True)
    parser.add_argument("--mup", action="store_true")
    parser.add_argument(
        "--backend", default="spmd_types", choices=["spmd_types", "partial_dtensor"]
    )
    args = parser.parse_args()
    config = llama3_debugmodel()
    spec = replace(config.model_spec, model=model_config(args.width))
    config.model_spec = converted(spec, args.width) if args.mup else spec
    config.dump_folder = args.out
    config.dataloader = config.tokenizer = RandomTokens()
    config.loss.loss_fn.global_vocab_size = VOCABULARY
    config.training.num_tokens_per_microbatch_per_dp_rank = TOKENS
    config.training.max_context_length = TOKENS
    config.parallelism.tensor_parallel_degree = int(os.environ["WORLD_SIZE"])
    config.parallelism.spmd_backend = args.backend
    config.build().train()
    sys.exit()


if __name__ == "__main__":
    main()
