"""From the config's ``loss``, ``teacher`` and ``data.padding`` to a loss over tokens."""

from __future__ import annotations

from torch import nn

from ..configs.schema import Config
from ..models import CrossEntropy, Distillation
from ..parametrization import private_rng
from .user_code import UserCode

NAMES = ("auto", "cross_entropy", "kl")


def token_loss(config: Config, code: UserCode) -> CrossEntropy | None:
    """None where the config asks for a plain loss."""
    teacher = teacher_of(config, code)
    if config.loss == "kl":
        if teacher is None:
            raise ValueError("loss=kl needs a teacher. Set teacher to file.py:function.")
        return Distillation(teacher, config.data.padding)
    if config.data.padding is None:
        return None
    if config.loss not in NAMES:
        raise ValueError(f"data.padding needs the loss cross_entropy or kl, not {config.loss}.")
    return CrossEntropy(config.data.padding)


def teacher_of(config: Config, code: UserCode) -> nn.Module | None:
    if config.teacher is None:
        return None
    if config.loss != "kl":
        raise ValueError(f"teacher has no effect on loss={config.loss}. Set loss=kl.")
    return frozen_model(code, "teacher", config.teacher)


def frozen_model(code: UserCode, key: str, reference: str) -> nn.Module:
    """Seeded, so that every rank and every resume has the same one."""
    with private_rng():
        model = code.load(key, reference)()
    if not isinstance(model, nn.Module):
        raise ValueError(f"{key} returned a {type(model).__name__}, not an nn.Module.")
    return model
