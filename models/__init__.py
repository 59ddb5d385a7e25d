"""Plain reference models, which know nothing of muP, and data for them.

Each model's module has ``build(width, depth, **options)``.
"""

from collections.abc import Callable

from torch import nn

from . import gpt, llama, mlp, moe, resnet
from .data import Data, images, text, vectors
from .readers import read

MODELS: dict[str, Callable[..., nn.Module]] = {
    "mlp": mlp.build,
    "resnet": resnet.build,
    "gpt": gpt.build,
    "llama": llama.build,
    "moe": moe.build,
}

__all__ = ["Data", "gpt", "images", "llama", "mlp", "moe", "read", "resnet", "text", "vectors"]
