"""Saved weights say that they need their multipliers.

The same numbers are another function in the plain model. So they are saved as they are, which
resumes bit for bit, beside a note that the plain model's loader refuses and whose text is the
remedy. A file with no note loads too, and means the same.
"""

from __future__ import annotations

import codecs
import hashlib
import json
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._base.names import is_within
from .._base.sharding import has_zero_master
from .multipliers import AppliedScaling, applied_to

_NOTE = "mupcheck multipliers "
# Part of a state dict's key: it has no dots, and stored checkpoints depend on every word.
_KEY_REMEDY = (
    "are not in these weights; load them into a scaled model (from model(width), attach or "
    "apply_settings), or save fold_multipliers(model, build, example) for a plain one; to resume "
    "a distributed checkpoint that lacks this key, use DefaultLoadPlanner(allow_partial_load=True)"
)
_CONFIG_REMEDY = (
    "these weights need mupcheck's multipliers. Load them with "
    "mup.attach(from_pretrained(folder, transformers_weights=None), width), and write a plain "
    "model with mupcheck.hf_adapter.export"
)


def note_when_saved(model: nn.Module, applied: AppliedScaling) -> None:
    """From here on, the model's state dict and its ``save_pretrained`` carry the note."""
    model.register_load_state_dict_pre_hook(_read_note)
    if not applied.effects:
        return
    model.register_state_dict_post_hook(_write_note)
    vars(model)[_note(applied)] = None  # torch.distributed.checkpoint looks each key up.
    for name, module in model.named_modules():
        is_pretrained = hasattr(getattr(module, "config", None), "save_pretrained")
        is_scaled = any(is_within(effect.module, name) for effect in applied.effects)
        if is_pretrained and is_scaled and hasattr(type(module), "save_pretrained"):
            vars(module)["save_pretrained"] = SavePretrained(module)


def is_note(key: str) -> bool:
    return key.rpartition(".")[2].startswith(_NOTE)


def _note(applied: AppliedScaling) -> str:
    """The digest is in the key, where no cast and no moving average can change it."""
    effects = sorted(f"{kind} {module} {factor:.6g}" for kind, module, factor in applied.effects)
    digest = hashlib.sha256("\n".join(effects).encode()).hexdigest()[:8]
    return f"{_NOTE}{digest} {_KEY_REMEDY}"


class _UnsavedKey(str):
    """The note's key until it is written to a file, where it becomes an ordinary string.

    ``load_state_dict`` passes over it, so one model can hand its weights to a plain one that is
    about to be given the multipliers.
    """

    def __ne__(self, other: object) -> bool:
        # torch reports each unknown key that is != the key of a module's extra state.
        return not str(other).endswith("_extra_state") and str(self) != other

    def __deepcopy__(self, memo: dict) -> _UnsavedKey:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple:
        # Of the calls that torch.load allows by default, only this one can return a string.
        return codecs.encode, (codecs.decode(self, "rot13"), "rot13")  # type: ignore[call-overload]


def _write_note(model: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any) -> None:
    note, tensors = _note(applied_to(model)), list(model.parameters())
    value = torch.zeros(1, device=tensors[0].device if tensors else None)
    state[_UnsavedKey(prefix + note)] = value
    if any(map(has_zero_master, tensors)):
        # Of a ZeRO checkpoint, DeepSpeed's zero_to_fp32 keeps only parameters and buffers.
        model._buffers[note] = value


def _read_note(model: nn.Module, state: dict[str, Any], prefix: str, *details: Any) -> None:
    note, errors = _note(applied_to(model)), details[-1]
    for key in [key for key in state if key.startswith(prefix + _NOTE)]:
        del state[key]
        if not isinstance(key, _UnsavedKey) and key != prefix + note:
            errors.append(
                "These weights were trained with other multipliers than this model has, so they "
                "would be another function. Build it with the base size, scheme and tunables of "
                f"that run. To load them anyway, delete the key that starts with {_NOTE!r}."
            )
    if note in model._buffers:
        state[prefix + note] = model._buffers[note]


@dataclass(frozen=True, eq=False)
class SavePretrained:
    """A transformers model's ``save_pretrained``, with the note in its ``config.json`` too.

    ``from_pretrained`` only warns of an unknown key. But it refuses a ``transformers_weights``
    that is no file's name, and quotes it. ``Trainer`` resumes without reading that field.
    """

    model: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        config = self.model.config

        def save_config(folder: str | PathLike[str], **options: Any) -> None:
            del vars(config)["save_pretrained"]
            config.save_pretrained(folder, **options)  # It drops that field if the config has it.
            file = Path(folder, "config.json")
            fields = json.loads(file.read_bytes()) | {"transformers_weights": _CONFIG_REMEDY}
            file.write_text(json.dumps(fields, indent=2) + "\n")

        # The config is written first, by one rank, and perhaps uploaded within this call.
        vars(config)["save_pretrained"] = save_config
        try:
            return type(self.model).save_pretrained(self.model, *args, **kwargs)
        finally:
            vars(config).pop("save_pretrained", None)
