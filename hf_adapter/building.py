"""``builder``: any transformers architecture as a ``build(width)`` for ``Parametrization``."""

from __future__ import annotations

import difflib
import math
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedConfig

from .config_files import load_config
from .resizing import Heads, changed, depth_changes, vocabulary_changes, width_changes

_TASKS = {
    "masked_lm": "MODEL_FOR_MASKED_LM_MAPPING",
    "causal_lm": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "image_classification": "MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING",
}
_FIXED = ("head_size", "head_count")
# What shrink=True allows at most.
_SMALL = {
    "num_hidden_layers": 2,
    "vocab_size": 256,
    "image_size": 32,
    "patch_size": 8,
    "num_labels": 10,
    "num_local_experts": 8,
    "num_experts": 8,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_SMALL_HEAD_SIZE, _SMALL_HEAD_COUNT, _SMALL_GROUP = 16, 4, 4
_NARROWEST = 64
_MASKED_SHARE = 0.15


@dataclass(frozen=True, kw_only=True)
class Builder:
    """Call it with a width, and a depth if you like, for a new model in float32.

    Attributes:
        task: "causal_lm", "masked_lm" or "image_classification".
        notes: What ``shrink`` changed, in sentences for the user.
    """

    task: str
    notes: tuple[str, ...]
    _config: PreTrainedConfig
    _heads: Heads
    _fixed: str

    def __call__(self, width: int, depth: int | None = None) -> nn.Module:
        model_class = getattr(transformers, _TASKS[self.task])[type(self._config)]
        # Where an architecture has two classes for a task, the first is the plain one.
        model_class = model_class[0] if isinstance(model_class, tuple) else model_class
        return model_class(self.config(width, depth))

    def config(self, width: int, depth: int | None = None) -> PreTrainedConfig:
        """The transformers config at this size."""
        changes = width_changes(self._config, width, self._heads.at(width, self._fixed))
        if depth is not None:
            changes |= depth_changes(self._config, depth)
        return changed(self._config, {**changes, "dtype": None})

    @property
    def widths(self) -> list[int]:
        """Four small widths that this architecture allows, each twice the last."""
        step = self._heads.step(self._fixed)
        return [step * math.ceil(_NARROWEST / step) * 2**power for power in range(4)]

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Channels, height and width of an image; for text, the greatest length."""
        config = self._config
        if self.task != "image_classification":
            return (getattr(config, "max_position_embeddings", None) or 2048,)
        size = config.image_size
        return (config.num_channels, *((size, size) if isinstance(size, int) else size))

    @property
    def example(self) -> dict[str, Tensor]:
        """A small input, with which ``Parametrization`` sees how each tensor is used."""
        if self.task == "image_classification":
            return {"pixel_values": torch.ones(2, *self.input_shape, device="cpu")}
        tokens = torch.arange(8, device="cpu").reshape(2, 4)
        return {"input_ids": tokens % self._config.vocab_size}

    def batch(self, inputs: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Keyword arguments for which the model returns its loss.

        Give rows of tokens alone, or images with their classes. For a masked language model, 15%
        of each row becomes the vocabulary's last token, at the same places on every call.
        """
        if self.task == "image_classification":
            if labels is None or tuple(inputs.shape[1:]) != self.input_shape:
                raise ValueError(
                    f"This model takes images of shape {self.input_shape} and their labels; got "
                    f"{tuple(inputs.shape[1:])} {'without' if labels is None else 'with'} labels."
                )
            return {"pixel_values": inputs, "labels": labels}
        self._require_tokens(inputs, labels)
        tokens = inputs.long()
        if self.task == "causal_lm":
            return {"input_ids": tokens, "labels": tokens}
        noise = torch.rand(tokens.shape, generator=torch.Generator().manual_seed(0))
        masked = (noise.argsort() < math.ceil(_MASKED_SHARE * tokens.shape[1])).to(tokens.device)
        return {
            "input_ids": tokens.masked_fill(masked, self._config.vocab_size - 1),
            "labels": tokens.masked_fill(~masked, -100),
        }

    def _require_tokens(self, inputs: Tensor, labels: Tensor | None) -> None:
        if labels is not None or inputs.ndim != 2 or inputs.is_floating_point():
            raise ValueError("A language model takes integer rows of tokens, and no labels.")
        size = self._config.vocab_size
        if not 0 <= int(inputs.min()) <= int(inputs.max()) < size:
            raise ValueError(
                f"The tokens run from {int(inputs.min())} to {int(inputs.max())}, and the "
                f"vocabulary has {size}. Set vocab_size."
            )


def builder(
    config: PreTrainedConfig | str | PathLike[str],
    *,
    fixed: str = "head_size",
    depth: int | None = None,
    task: str | None = None,
    shrink: bool = False,
    head_size: int | None = None,
    **changes: Any,
) -> Builder:
    """Make ``build(width)`` for an architecture. The width is its ``hidden_size``.

    Inner sizes grow in proportion, and the number of query heads to a key-value head is kept.
    No weights are downloaded.

    Args:
        config: A config object, a ``config.json``, its folder, or a name on the hub.
        fixed: What stays the same as the model widens: "head_size" or "head_count".
        depth: The number of layers.
        task: "causal_lm", "masked_lm" or "image_classification"; by default, from the config.
        shrink: Cut the depth, vocabulary, heads, experts and images down to a size that is
            quick to check. Whatever is given here by name is kept as given.
        head_size: The head size, in place of the config's, with ``fixed="head_size"``.
        changes: Other fields of the config, such as ``vocab_size``. Give sizes that grow as they
            would be at the config's own width. None for ``vocab_size`` keeps the config's.
    """
    source = load_config(config)
    if fixed not in _FIXED:
        raise ValueError(f"Unknown fixed={fixed!r}; choose from {', '.join(_FIXED)}.")
    if not isinstance(shrink, bool):
        raise ValueError(f"shrink must be true or false, not {shrink!r}.")
    if head_size is not None and fixed != "head_size":
        raise ValueError('head_size= holds the head size, so it cannot go with fixed="head_count".')
    _require_resizable(source)
    changes = _given(source, changes if depth is None else {**changes, "num_hidden_layers": depth})
    small = _small(source, changes) if shrink else {}
    notes = [f"{name} from {getattr(source, name)} to {value}" for name, value in small.items()]
    source = _with(source, {**small, **changes})
    heads = Heads.of(source)
    if shrink:
        heads, said = _small_heads(heads, fixed, keep_size=head_size is not None)
        notes += said
    return Builder(
        task=_task(source, task),
        notes=(f"Shrunk for the check: {', '.join(notes)}.",) if notes else (),
        _config=source,
        _heads=replace(heads, size=_count("head_size", head_size))
        if head_size is not None
        else heads,
        _fixed=fixed,
    )


def _require_resizable(config: PreTrainedConfig) -> None:
    names = ("hidden_size", "num_attention_heads", "num_hidden_layers")
    missing = [name for name in names if type(getattr(config, name, None)) is not int]
    if missing or config.is_encoder_decoder:
        cause = f"has no single {missing[0]}" if missing else "is an encoder-decoder"
        raise ValueError(
            f"A {config.model_type} config {cause}, and builder widens one stack of transformer "
            "layers. Pass the config of one part, such as config.get_text_config(), or give "
            "Parametrization your own build(width)."
        )


def _given(config: PreTrainedConfig, changes: dict[str, Any]) -> dict[str, Any]:
    for name in ("num_hidden_layers", "vocab_size"):
        if (value := changes.pop(name, None)) is not None:
            changes[name] = _count(name, value)
    for name in changes:
        if name in ("hidden_size", config.attribute_map.get("hidden_size")):
            raise ValueError(f"{name} is the width, which is build's argument. Leave it out here.")
        if not hasattr(config, name):
            nearest = difflib.get_close_matches(name, config.to_dict(), n=1, cutoff=0)[0]
            raise ValueError(f"A {config.model_type} config has no {name}. Did you mean {nearest}?")
    return changes


def _small(config: PreTrainedConfig, given: dict[str, Any]) -> dict[str, int]:
    small, taken = {}, {config.attribute_map.get(name, name) for name in given}
    for name, limit in _SMALL.items():
        value, field = getattr(config, name, None), config.attribute_map.get(name, name)
        if type(value) is int and value > limit and field not in taken:
            small[name] = limit
            taken.add(field)
    return small


def _small_heads(heads: Heads, fixed: str, *, keep_size: bool) -> tuple[Heads, list[str]]:
    group = min(heads.group, _SMALL_GROUP)
    small = replace(heads, group=group)
    if fixed == "head_count":
        small = replace(small, count=min(heads.count, max(1, _SMALL_HEAD_COUNT // group) * group))
    elif not keep_size:
        small = replace(small, size=min(heads.size, _SMALL_HEAD_SIZE))
    words = {"count": "heads", "size": "head size", "group": "query heads to a key-value head"}
    return small, [
        f"{word} from {getattr(heads, name)} to {getattr(small, name)}"
        for name, word in words.items()
        if getattr(heads, name) != getattr(small, name)
    ]


def _with(config: PreTrainedConfig, changes: dict[str, Any]) -> PreTrainedConfig:
    implied: dict[str, Any] = {}
    if "num_hidden_layers" in changes:
        implied |= depth_changes(config, changes["num_hidden_layers"])
    if "vocab_size" in changes:
        implied |= vocabulary_changes(config, changes["vocab_size"])
    if count := changes.pop("num_labels", None):
        implied |= {"id2label": {n: f"LABEL_{n}" for n in range(count)}, "label2id": None}
    return changed(config, {**implied, **changes})


def _task(config: PreTrainedConfig, task: str | None) -> str:
    tasks = [name for name, own in _TASKS.items() if type(config) in getattr(transformers, own)]
    if not tasks:
        raise ValueError(
            f"transformers has no {config.model_type} model for {', '.join(_TASKS)}. Give "
            "Parametrization your own build(width)."
        )
    if task is not None and task not in tasks:
        raise ValueError(f"For {config.model_type}, task is {' or '.join(tasks)}, not {task!r}.")
    is_decoder = getattr(config, "is_decoder", False)
    return task or ("causal_lm" if is_decoder and "causal_lm" in tasks else tasks[0])


def _count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return value
