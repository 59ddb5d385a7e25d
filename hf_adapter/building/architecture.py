"""A config as something to resize: its model class, its width, its layers and its inputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedConfig

from . import layers
from .field_names import (
    EXPERT_COUNTS,
    LIMITS,
    TOP_KS,
    UNSET,
    UNSET_IN,
    UNSUPPORTED,
    VOCABULARIES,
    Names,
)
from .fields import Fields, config_from, fields_of, towers_of
from .sizes import Sizes, Widening, find_sizes
from .tasks import Inputs, model_classes

Self = TypeVar("Self", bound="Architecture")

_SMALL_CLASSES = 10
_OWN_BUILD = "Give Parametrization your own build(width)."


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """One model of a config, at the config's own width and depth.

    Attributes:
        source: The config as it was read, for its class and its choice of kernels.
        towers: The other models of a multimodal config, such as its vision encoder.
    """

    source: PreTrainedConfig
    fields: Fields
    width_field: str
    task: str
    model_class: Any
    towers: tuple[str, ...] = ()

    @classmethod
    def of(cls, whole: PreTrainedConfig, task: str | None) -> Architecture:
        if reason := UNSUPPORTED.get(whole.model_type):
            raise ValueError(f"{whole.model_type} {reason}. {_OWN_BUILD}")
        config, towers = whole, towers_of(whole)
        if "text_config" in towers:
            config, towers = whole.text_config, [own for own in towers if own != "text_config"]
        fields = fields_of(config)
        width_field = config.attribute_map.get("hidden_size", "hidden_size")
        if type(fields.get(width_field)) is not int:
            parts = f", but the parts {', '.join(towers)}" if towers else ""
            raise ValueError(
                f"A {config.model_type} config has no single hidden_size{parts}. {_OWN_BUILD}"
            )
        task, model_class = choose_task(model_classes(config) or model_classes(whole), config, task)
        return cls(
            source=config,
            fields=fields,
            width_field=width_field,
            task=task,
            model_class=model_class,
            towers=tuple(towers),
        )

    @property
    def name(self) -> str:
        return self.source.model_type

    @property
    def width(self) -> int:
        return self.fields[self.width_field]

    @property
    def depth(self) -> int:
        return layers.depth_of(self.fields)

    @property
    def experts(self) -> int | None:
        return max(self._counts(EXPERT_COUNTS).values(), default=None)

    def with_experts(self: Self, count: int, fixed_top_k: bool) -> Self:
        """With this many experts in each mixture, and the same top-k or the same share of them."""
        if (own := self.experts) is None:
            raise ValueError(f"This {self.name} config has no experts.")
        top_ks = self._counts(TOP_KS)
        for name, top_k in top_ks.items():
            if fixed_top_k and top_k > count:
                raise ValueError(f"{name} is {top_k}, so there must be that many experts or more.")
            if not fixed_top_k and top_k * count % own:
                raise ValueError(
                    f"{name} is {top_k} of {own} experts, and that share of {count} is no whole "
                    "number. Take another count."
                )
        changes = dict.fromkeys(self._counts(EXPERT_COUNTS), count)
        if not fixed_top_k:
            changes |= {name: top_k * count // own for name, top_k in top_ks.items()}
        return self.with_fields(changes)

    def _counts(self, names: Names) -> dict[str, int]:
        named = {name: own for name, own in self.fields.items() if name in names}
        return {name: own for name, own in named.items() if type(own) is int and own > 0}

    def field(self, name: str) -> str:
        """The field that a user means by this name."""
        field = self.source.attribute_map.get(name, name)
        if field in self.fields or hasattr(self.source, name):
            return field
        nearest = difflib.get_close_matches(name, self.fields, n=1, cutoff=0)[0]
        raise ValueError(f"A {self.name} config has no {name}. Did you mean {nearest}?")

    def with_fields(self: Self, changes: Fields) -> Self:
        """Special tokens that would fall outside a new vocabulary become its last token."""
        nested = tuple(f"{name}." for name in changes)
        fields = {name: own for name, own in self.fields.items() if not name.startswith(nested)}
        if size := changes.get("vocab_size"):
            for name, value in fields.items():
                ids = value if isinstance(value, list) else [value]
                if name.endswith("_token_id") and any(type(i) is int and i >= size for i in ids):
                    fields[name] = size - 1
        fields |= changes
        if count := fields.pop("num_labels", None):
            fields |= self._classes(count)
        return replace(self, fields=fields)

    def with_given(self: Self, changes: Fields, depth: int | None) -> Self:
        """With the user's changes. A list of theirs with an entry for each layer sets the depth."""
        lengths = [
            len(own) for name, own in changes.items() if "layer" in name and isinstance(own, list)
        ]
        if depth not in lengths or depth is None:
            return self.with_fields(changes)
        chosen = [index % self.depth for index in range(depth)]
        return replace(self, fields=self.with_layers(self.fields, chosen)).with_fields(changes)

    def over_limits(self, given: Collection[str]) -> dict[str, tuple[float, float]]:
        """The fields that ``shrink`` cuts, each with its value and its limit."""
        limits = LIMITS | (
            {VOCABULARIES: self.fields["vocab_size"]} if "vocab_size" in given else {}
        )
        found = {
            name: (value, limit)
            for name, value in self.fields.items()
            for names, limit in limits.items()
            if type(value) is type(limit) and value > limit and name in names
        }
        if self.source.num_labels > _SMALL_CLASSES:
            found["num_labels"] = (self.source.num_labels, _SMALL_CLASSES)
        return {name: pair for name, pair in found.items() if name not in given}

    def unset(self) -> Fields:
        """Values for the sizes that the config leaves at None, or empty."""
        values = {name: own for name, own in UNSET.items() if name in self.fields}
        values |= UNSET_IN.get(self.name, {})
        if self.source.is_encoder_decoder:
            values["decoder_start_token_id"] = 0
        missing = {name: own for name, own in values.items() if self.fields.get(name) in (None, {})}
        return {name: own(self.fields) if callable(own) else own for name, own in missing.items()}

    def sizes(self, how: Widening) -> Sizes:
        return find_sizes(self.fields, self.width_field, how)

    def with_layers(self, fields: Fields, chosen: Sequence[int]) -> Fields:
        return layers.with_layers(fields, chosen)

    def stacks(self, model: nn.Module) -> Iterable[str]:
        return layers.stacks_of(model, self.fields, outside=self.tower_modules(model))

    def tower_modules(self, model: Any) -> list[str]:
        """The modules that hold a tower, which text alone never reaches."""
        configs = [getattr(model.config, name, None) for name in self.towers]
        return [
            name
            for name, module in model.named_modules()
            if any(own is not None and getattr(module, "config", None) is own for own in configs)
        ]

    def config(self, fields: Fields) -> PreTrainedConfig:
        return config_from({**fields, "dtype": None}, self.source)

    def inputs(self, config: Any) -> Inputs:
        if self.task == "image_classification":
            size = config.image_size
            shape = (config.num_channels, *((size, size) if isinstance(size, int) else size))
        else:
            names = ("max_position_embeddings", "max_target_positions")
            lengths = (getattr(config, name, None) or 0 for name in names)
            shape = (next((length for length in lengths if length > 0), 2048),)
        return Inputs(task=self.task, config=config, shape=shape)

    def _classes(self, count: int) -> Fields:
        return {"id2label": {n: f"LABEL_{n}" for n in range(count)}, "label2id": None}


def choose_task(classes: dict[str, Any], config: Any, task: str | None) -> tuple[str, Any]:
    if not classes:
        raise ValueError(
            f"transformers has no {config.model_type} model for text, speech to text or image "
            f"classification. {_OWN_BUILD}"
        )
    if task is not None and task not in classes:
        raise ValueError(f"For {config.model_type}, task is {' or '.join(classes)}, not {task!r}.")
    task = task or next(iter(classes))
    return task, classes[task]
