"""The model ``editor``: its frozen target, its builder and its loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from ..configs.schema import Config
from ..configs.validation import require_choice
from ..models import Data, editor
from .token_losses import NAMES, frozen_model, teacher_of
from .user_code import UserCode, bind

_PENALTY = 0.1
_TARGET_STEPS = 200

# A sweep makes many experiments, most of them on the same data.
_trained: dict[Any, nn.Module] = {}


def builder(config: Config, data: Data, code: UserCode) -> Callable[..., nn.Module]:
    if data.sizes.get("context", 0) < 2:
        raise ValueError("The model editor reads text or tokens, two or more in a sequence.")
    if config.engine.pipeline_stages > 1:
        raise ValueError("The editor and its target take turns, so a pipeline cannot cut them.")
    options = {name: value for name, value in config.model.options.items() if name != "penalty"}
    layers = options.pop("layers", None)
    target = editor.Frozen(_target(options, data, code), layers and str(layers))
    return bind(editor.build, "model.options", data.sizes | options | {"target": target})


def loss(config: Config, build: Any, code: UserCode) -> editor.EditorLoss:
    """Under KL, the teacher is by default the target itself, which then gets to read both texts."""
    require_choice("For the editor, loss", config.loss, NAMES)
    teacher = teacher_of(config, code)
    if teacher is None and config.loss == "kl":
        teacher = build.keywords["target"].model
    penalty = config.model.options.get("penalty", _PENALTY)
    return editor.EditorLoss(penalty, teacher, config.data.padding)


def _target(options: dict[str, Any], data: Data, code: UserCode) -> nn.Module:
    """Takes the options that describe the target out of ``options``."""
    if (reference := options.pop("target", None)) is not None:
        if "target_steps" in options:
            raise ValueError("model.options.target_steps trains the built-in target. Remove it.")
        return frozen_model(code, "model.options.target", str(reference))
    steps = options.pop("target_steps", _TARGET_STEPS)
    if type(steps) is not int or steps < 0:
        raise ValueError(f"model.options.target_steps must be a whole number, not {steps!r}.")
    key = (steps, *data.sizes.values(), data.batch(0, 8)[0].numpy().tobytes())
    if key not in _trained:
        _trained[key] = editor.small_target(data, steps)
    return _trained[key]
