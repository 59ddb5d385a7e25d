"""``builder``: any transformers architecture as a ``build(width)`` for ``Parametrization``."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from os import PathLike
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig

from .architecture import Architecture
from .config_files import load_config
from .coverage import Coverage
from .family import Family
from .field_names import DEPTHS
from .fields import counts_in
from .shrinking import covered, shrunk
from .sizes import Widening
from .tasks import Inputs
from .timm_models import TimmArchitecture

_FIXED = ("head_size", "head_count")


class Builder:
    """Call it with a width, and a depth or experts if you like, for a new model in float32.

    Attributes:
        task: "causal_lm", "masked_lm", "seq2seq_lm", "speech_seq2seq" or "image_classification".
        fixed_top_k: Whether a token goes to as many experts when there are more.
        notes: What ``shrink`` changed, in sentences for the user.
    """

    def __init__(self, family: Family, layers: list[int] | None, notes: Iterable[str] = ()) -> None:
        self._family, self._layers = family, layers
        self.task, self.notes = family.architecture.task, tuple(notes)
        self.fixed_top_k = True

    def __call__(
        self, width: int, depth: int | None = None, experts: int | None = None
    ) -> nn.Module:
        return self._with(experts).model(width, self._layers_at(depth))

    def config(
        self, width: int, depth: int | None = None, experts: int | None = None
    ) -> PreTrainedConfig:
        """The transformers config at this size."""
        return self._with(experts).config(width, self._layers_at(depth))

    @property
    def experts(self) -> int | None:
        """The number in each mixture, unless it is given another."""
        return self._family.architecture.experts

    @property
    def widths(self) -> list[int]:
        """Four small widths that this architecture allows, each twice the last."""
        return self._family.sizes.widths

    @cached_property
    def coverage(self) -> Coverage:
        """The kinds of layer, and the sizes that grow or stay, from a trial of the narrow models.

        Raises:
            ValueError: If the models do not run, or if some kind of layer in them does not.
        """
        return covered(self._family, self._layers)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """Channels, height and width of an image; for text, the greatest length."""
        return self._inputs.shape

    @property
    def example(self) -> dict[str, Tensor]:
        """A small input, with which ``Parametrization`` sees how each tensor is used."""
        batch = self._inputs.example()
        if "seq2seq" not in self.task:  # An encoder-decoder makes its decoder's input from them.
            del batch["labels"]
        return batch

    def batch(self, inputs: Tensor, labels: Tensor | None = None) -> dict[str, Tensor]:
        """Keyword arguments for which the model returns its loss.

        Give rows of tokens alone, or images with their classes. For a masked language model, 15%
        of each row becomes the vocabulary's last token, at the same places on every call. An
        encoder-decoder learns to copy the tokens, unless it is given ``labels``; Whisper hears
        them as a made-up spectrogram, unless it is given real features and ``labels``.
        """
        return self._inputs.batch(inputs, labels)

    @cached_property
    def _inputs(self) -> Inputs:
        return self._family.architecture.inputs(self.config(self.widths[0]))

    def _with(self, experts: int | None) -> Family:
        if experts is None:
            return self._family
        count, architecture = _count("experts", experts), self._family.architecture
        return replace(
            self._family, architecture=architecture.with_experts(count, self.fixed_top_k)
        )

    def _layers_at(self, depth: int | None) -> list[int] | None:
        if depth is None:
            return self._layers
        return self._family.layers_at(_count("depth", depth), self._layers)


def builder(
    config: PreTrainedConfig | str | PathLike[str],
    *,
    fixed: str = "head_size",
    depth: int | None = None,
    task: str | None = None,
    shrink: bool = False,
    head_size: int | None = None,
    grow: str | Iterable[str] = (),
    keep: str | Iterable[str] = (),
    fixed_top_k: bool = True,
    **changes: Any,
) -> Builder:
    """Make ``build(width)`` for an architecture. The width is its ``hidden_size``.

    Inner sizes and the numbers of heads grow in proportion, and the number of query heads to a
    key-value head is kept. Ranks, state sizes and the numbers of experts stay. Of a multimodal
    config, the text model is built. No weights are downloaded.

    Args:
        config: A config object, a ``config.json``, its folder, or a name on the hub.
        fixed: What stays the same as attention widens: "head_size" or "head_count".
        depth: The number of layers. One that has no room for every kind of layer is refused.
        task: "causal_lm", "masked_lm", "seq2seq_lm", "speech_seq2seq" or "image_classification";
            by default, from the config.
        shrink: Cut the depth, vocabulary, heads, experts and images down to a size that is
            quick to check, keeping every kind of layer. What is given here by name is kept.
        head_size: The head size, in place of the config's, with ``fixed="head_size"``.
        grow: Fields that are to grow with the width too, such as ``"kv_lora_rank"``.
        keep: Fields that are to stay as they are, such as ``"num_key_value_heads"``.
        fixed_top_k: False makes the top-k grow in proportion to the ``experts`` that are asked for.
        changes: Other fields of the config, such as ``vocab_size``. Give sizes that grow as they
            would be at the config's own width. None for ``vocab_size`` keeps the config's.
    """
    _validate(fixed, shrink, head_size)
    source = load_config(config)
    kind = TimmArchitecture if source.model_type == "timm_wrapper" else Architecture
    architecture = kind.of(source, task)
    if fixed_top_k is not True and (fixed_top_k is not False or architecture.experts is None):
        raise ValueError("fixed_top_k must be true, or false for a config that has experts.")
    changes, depth = _given(architecture, changes, depth)
    architecture = architecture.with_given(changes, depth)
    how = Widening(
        fixed=fixed,
        head_size=head_size,
        grow=_sizes_named(architecture, "grow", grow),
        keep=_sizes_named(architecture, "keep", keep),
        given=frozenset(changes),
    )
    if both := how.grow & how.keep:
        raise ValueError(f"{min(both)} is in both grow and keep. Choose one.")
    if shrink:
        small = shrunk(architecture, how, depth)
        build = Builder(small.family, small.layers, small.notes)
        build.coverage = small.coverage
    else:
        with suppress(ValueError):  # Only the small model is cheap enough to learn from by trial.
            found = shrunk(architecture, how, None).how
            how = replace(how, grow=found.grow, keep=found.keep)
        family = Family(architecture=architecture, sizes=architecture.sizes(how))
        build = Builder(family, None if depth is None else family.layers_at(depth, None))
    build.fixed_top_k = fixed_top_k
    return build


def _validate(fixed: str, shrink: Any, head_size: Any) -> None:
    if fixed not in _FIXED:
        raise ValueError(f"Unknown fixed={fixed!r}; choose from {', '.join(_FIXED)}.")
    if not isinstance(shrink, bool):
        raise ValueError(f"shrink must be true or false, not {shrink!r}.")
    if head_size is not None and fixed != "head_size":
        raise ValueError('head_size= holds the head size, so it cannot go with fixed="head_count".')
    if head_size is not None:
        _count("head_size", head_size)


def _given(
    architecture: Architecture, changes: dict[str, Any], depth: int | None
) -> tuple[dict[str, Any], int | None]:
    """The changes by the config's own names, and the depth, which may be among them."""
    fields = {}
    for name, value in changes.items():
        field = architecture.field(name)
        if field == architecture.width_field:
            raise ValueError(f"{name} is the width, which is build's argument. Leave it out here.")
        if field in DEPTHS and not architecture.source.is_encoder_decoder and "." not in field:
            depth = value if depth is None else depth
        elif name != "vocab_size" or value is not None:
            fields[field] = _count(name, value) if name == "vocab_size" else value
    return fields, None if depth is None else _count("depth", depth)


def _sizes_named(architecture: Architecture, option: str, names: Any) -> frozenset[str]:
    fields = frozenset(map(architecture.field, [names] if isinstance(names, str) else names))
    for field in fields:
        if field == architecture.width_field or not counts_in(architecture.fields.get(field)):
            raise ValueError(f"{option}= takes sizes other than the width, and {field} is none.")
    return fields


def _count(name: str, value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    return value
