"""``export``: save a scaled model so that plain ``from_pretrained`` gives the same logits."""

from __future__ import annotations

import copy
import math
import tempfile
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..parametrization.initialization import private_rng
from ..parametrization.names import without_wrappers
from ..parametrization.stamp import Multipliers, find_stamp
from ..parametrization.trace import call, tensors_in
from .folding import CannotFold, fold_attention, fold_branch, fold_weight

# Of the largest logit. Half precision rounds every folded weight anew.
_TOLERANCES = {torch.float16: 1e-2, torch.bfloat16: 5e-2}
_TOLERANCE = 1e-4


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
    scaled, multipliers = _unwrapped(model)
    with private_rng(), torch.no_grad():
        example = _example(scaled) if example is None else example
        expected = _logits(scaled, example)
        if not expected.isfinite().all():
            raise ValueError("Cannot export: the model's logits are not finite.")
        try:
            plain = _fold(scaled, multipliers, example, expected, untie=untie)
        except CannotFold as error:
            is_tied = not untie and getattr(scaled.config, "tie_word_embeddings", False)
            advice = "Try untie=True, or save" if is_tied else "Save"
            raise ValueError(
                f"Cannot export: {error}. {advice} the model as it is, and call "
                "Parametrization.attach after loading it."
            ) from None
        _save(plain, folder, example, expected)


def _unwrapped(model: nn.Module) -> tuple[Any, Multipliers]:
    found = find_stamp(model)
    if found is None or not isinstance(found[0], PreTrainedModel):
        raise ValueError("export takes a transformers model that a Parametrization built.")
    scaled, stamp = found
    if any(
        hasattr(p, "ds_id") or hasattr(p, "full_tensor") or p.is_meta for p in model.parameters()
    ):
        raise ValueError(
            "This model's weights are sharded or absent. Load its full state dict into "
            "Parametrization.model(width) in one process, and export that."
        )
    return scaled, stamp.multipliers


def _fold(
    scaled: Any, multipliers: Multipliers, example: Any, expected: Tensor, *, untie: bool
) -> Any:
    weights, attention, branches = (
        {name: factor for name, factor in own.items() if not math.isclose(factor, 1)}
        for own in (multipliers.weights, multipliers.attention, multipliers.branches)
    )
    # Nothing in a fused projection tells its layout, but the wrong one changes the logits.
    for interleaved in (False, True) if attention else (False,):
        plain = _plain_copy(scaled, untie=untie)
        for name, factor in weights.items():
            fold_weight(plain, name, factor, example)
        for name, factor in attention.items():
            fold_attention(plain, name, factor, interleaved=interleaved)
        for name, factor in branches.items():
            fold_branch(plain, name, factor)
        if _agrees(plain, example, expected):
            return plain
    kinds = {"layer": weights, "attention": attention, "residual": branches}
    raise CannotFold(
        "a plain model gives other logits with the weights in place of the "
        f"{' and '.join(kind for kind, own in kinds.items() if own) or 'model'} multipliers"
    )


def _plain_copy(scaled: Any, *, untie: bool) -> Any:
    config = copy.deepcopy(scaled.config)
    if untie:
        config.tie_word_embeddings = False
    state = {without_wrappers(name): tensor for name, tensor in scaled.state_dict().items()}
    plain = type(scaled)._from_config(config, dtype=scaled.dtype)
    plain.load_state_dict(state)
    if plain.can_generate():
        plain.generation_config = copy.deepcopy(scaled.generation_config)
    return plain.to(scaled.device).eval()


def _save(plain: Any, folder: Path, example: Any, expected: Tensor) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}.") as staging:
        plain.save_pretrained(staging)
        if not _agrees(type(plain).from_pretrained(staging).to(plain.device), example, expected):
            raise ValueError("Cannot export: from_pretrained does not restore what was saved.")
        folder.mkdir(exist_ok=True)
        for file in Path(staging).iterdir():
            file.replace(folder / file.name)


def _example(model: Any) -> dict[str, Tensor]:
    config = model.config
    if model.main_input_name == "input_ids":
        length = min(16, getattr(config, "max_position_embeddings", None) or 16)
        return {"input_ids": torch.randint(config.vocab_size, (2, length)).to(model.device)}
    if model.main_input_name == "pixel_values" and hasattr(config, "image_size"):
        size = config.image_size
        sides = (size, size) if isinstance(size, int) else size
        images = torch.randn(2, config.num_channels, *sides)
        return {"pixel_values": images.to(model.device, model.dtype)}
    raise ValueError(f"Pass example=, a dict with the model's {model.main_input_name}.")


def _logits(model: nn.Module, example: Any) -> Tensor:
    modes = {module: module.training for module in model.modules()}
    try:
        output = call(model.eval(), example)
    finally:
        for module, mode in modes.items():
            module.training = mode
    return tensors_in(getattr(output, "logits", output))[0].float()


def _agrees(model: Any, example: Any, expected: Tensor) -> bool:
    tolerance = _TOLERANCES.get(model.dtype, _TOLERANCE) * expected.abs().max()
    return bool((_logits(model, example) - expected).abs().max() <= tolerance)
