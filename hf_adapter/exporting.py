"""``export``: save a scaled model so that plain ``from_pretrained`` gives the same logits."""

from __future__ import annotations

import copy
import tempfile
from collections.abc import Mapping
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .._base.sharding import is_sharded
from ..parametrization import fold_multipliers, private_rng


def export(
    model: nn.Module, folder: str | PathLike[str], *, untie: bool = False, example: Any = None
) -> None:
    """Fold a scaled model's multipliers into a copy of its weights, and save that.

    The saved model is loaded again and its logits are compared with those of ``model``. If they
    differ, a ``ValueError`` says why and nothing is written. ``model`` is left as it is.

    Args:
        model: A transformers model that a ``Parametrization`` built, perhaps compiled or in DDP.
        folder: Where to save. It may hold other files, such as a tokenizer's, but no model.
        untie: Give a tied readout its own weight. Otherwise its multiplier goes into the norm
            before it, which scales the last hidden state.
        example: The input for the comparison, where random tokens or images will not do.
    """
    folder = Path(folder).expanduser()
    if folder.is_file() or (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        raise FileExistsError(f"{folder} holds a model, or is a file. Export to a new folder.")
    scaled = _unwrapped(model)
    with private_rng(), torch.no_grad():
        example = _example(scaled) if example is None else example
        try:
            plain = fold_multipliers(scaled, partial(_plain, scaled, untie=untie), example)
        except ValueError as error:
            is_tied = not untie and getattr(scaled.config, "tie_word_embeddings", False)
            advice = "Try untie=True, or save" if is_tied else "Save"
            raise ValueError(
                f"Cannot export: {error}. {advice} the model as it is, and call "
                "Parametrization.attach after loading it."
            ) from None
        _save(plain, folder, example)


def folded(model: nn.Module) -> Any:
    """The plain model that ``export`` saves, with its readout untied if nothing else will do."""
    scaled = _unwrapped(model)
    with private_rng():
        example = _example(scaled)
    try:
        return fold_multipliers(scaled, partial(_plain, scaled, untie=False), example)
    except ValueError:
        if not getattr(scaled.config, "tie_word_embeddings", False):
            raise
    return fold_multipliers(scaled, partial(_plain, scaled, untie=True), example)


def _unwrapped(model: nn.Module) -> Any:
    scaled = next((own for own in model.modules() if isinstance(own, PreTrainedModel)), None)
    if scaled is None:
        raise ValueError("export takes a transformers model that a Parametrization built.")
    if any(is_sharded(p) or p.is_meta for p in model.parameters()):
        raise ValueError(
            "This model's weights are sharded or absent. Load its full state dict into "
            "Parametrization.model(width) in one process, and export that."
        )
    return scaled


def _plain(scaled: Any, *, untie: bool) -> Any:
    config = copy.deepcopy(scaled.config)
    if untie:
        config.tie_word_embeddings = False
    plain = type(scaled)._from_config(config, dtype=scaled.dtype)
    if plain.can_generate():
        plain.generation_config = copy.deepcopy(scaled.generation_config)
    return plain.to(scaled.device)


def _save(plain: Any, folder: Path, example: Any) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as staging:
        plain.save_pretrained(staging)
        loaded = type(plain).from_pretrained(staging).to(plain.device)
        expected, found = _logits(plain, example), _logits(loaded, example)
        tolerance = max(1e-4, 8 * torch.finfo(plain.dtype).eps) * expected.abs().max()
        if not (found - expected).abs().max() <= tolerance:
            raise ValueError("Cannot export: from_pretrained does not restore what was saved.")
        folder.mkdir(exist_ok=True)
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


def _example(model: Any) -> dict[str, Tensor]:
    config = model.config
    if model.main_input_name == "input_ids":
        length = min(16, getattr(config, "max_position_embeddings", None) or 16)
        tokens = torch.randint(config.vocab_size, (2, length)).to(model.device)
        return {"input_ids": tokens} | (
            {"decoder_input_ids": tokens} if config.is_encoder_decoder else {}
        )
    if model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        size = config.image_size
        sides = (size, size) if isinstance(size, int) else size
        images = torch.randn(2, config.num_channels, *sides)
        return {"pixel_values": images.to(model.device, model.dtype)}
    raise ValueError(f"Pass example=, a dict with the model's {model.main_input_name}.")


def _logits(model: nn.Module, example: Any) -> Tensor:
    arguments = example if isinstance(example, tuple) else (example,)
    output = model(**example) if isinstance(example, Mapping) else model(*arguments)
    return getattr(output, "logits", output[0]).float()
