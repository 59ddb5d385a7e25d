"""A tiny Llama, its data and the settings that the tests of Trainer share."""

from functools import cache

import torch
from transformers import LlamaConfig, TrainingArguments

from mupcheck.hf_adapter import builder
from mupcheck.parametrization import Parametrization

LADDER = [32, 64, 128, 256]
ROWS = [
    {"input_ids": tokens, "labels": tokens}
    for tokens in torch.randint(32, (64, 12), generator=torch.Generator().manual_seed(0))
]


@cache
def mup(scheme="mup"):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32, "num_hidden_layers": 1}
    return Parametrization(builder(LlamaConfig(**sizes, num_attention_heads=2)), 32, scheme)


def sp():
    return mup("sp")


def arguments(folder, **settings):
    defaults = {
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
        "save_strategy": "no",
        "train_sampling_strategy": "sequential",
        "optim": "adamw_torch",
        "learning_rate": 3e-3,
        "max_steps": 8,
        "per_device_train_batch_size": 4,
    }
    return TrainingArguments(str(folder), **defaults | settings)
