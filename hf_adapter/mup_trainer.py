"""``MupTrainer``: a ``Trainer`` whose optimizer follows a ``Parametrization``."""

from __future__ import annotations

import json
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel, Trainer

from .._base.isolation import replaced
from ..coord_check.probes import ChildTuning
from ..parametrization import Parametrization, move_multiplier
from .exporting import folded
from .trainer_engine import fuses_loss, loss_of

_TORCH_RULES = {torch.optim.AdamW: "adamw", torch.optim.Adam: "adam", torch.optim.SGD: "sgd"}
_ADAMW_PREFIXES = ("adamw_", "paged_adamw_")


class MupTrainer(Trainer):
    """Takes ``Trainer``'s arguments. Their learning rate, epsilon and decay are the base width's.

    Args:
        parametrization: The one that built the model.
        child_tuning: Switches child tuning on, with these options, such as ``{"reserve_p": 0.3}``.
    """

    optimizer: Any
    _saves_checkpoint = True

    def __init__(
        self,
        *args: Any,
        parametrization: Parametrization,
        child_tuning: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(parametrization, Parametrization):
            raise TypeError("`parametrization` must be the Parametrization that built the model.")
        self.parametrization = parametrization
        self._child_tuning = None if child_tuning is None else ChildTuning(child_tuning)
        super().__init__(*args, **options)
        self._require_control()

    def _require_control(self) -> None:
        if self.optimizer is not None:
            raise ValueError("MupTrainer builds the optimizer. With your own, use a plain Trainer.")
        if self._child_tuning and (self.is_deepspeed_enabled or self.is_fsdp_enabled):
            raise ValueError("Child tuning needs whole parameters, which DeepSpeed and FSDP shard.")
        plugin = getattr(self.accelerator.state, "deepspeed_plugin", None)
        for section in ("optimizer", "scheduler"):
            if plugin is not None and section in plugin.deepspeed_config:
                raise ValueError(
                    f"The {section} in the DeepSpeed config gives all groups one learning rate. "
                    "Remove that section, and set it in TrainingArguments."
                )

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """The optimizer that ``args.optim`` names, with a group for each of muP's settings."""
        if self.optimizer is None:
            model = self.model if model is None else model
            if fuses_loss(self):
                self._scale_hidden_states()
            kind, options = self.optimizer_cls_and_kwargs or self.get_optimizer_cls_and_kwargs(
                self.args, model
            )
            options = {"lr": self.args.learning_rate, **options}
            if rule := self._rule(kind):
                optimizer = kind(self._groups(model, rule, options), **options)
            else:
                optimizer, self.optimizer = super().create_optimizer(model), None
                self.parametrization.scale_optimizer(model, optimizer)
            if self._child_tuning:
                self._mask(optimizer, model, self._child_tuning)
            self.optimizer = optimizer
        return self.optimizer

    def _scale_hidden_states(self) -> None:
        """Liger's loss takes the decoder's output and the head's weight, and skips the head."""
        for model in self.model.modules():
            if isinstance(model, PreTrainedModel) and model.get_output_embeddings() is not None:
                names = {module: name for name, module in model.named_modules()}
                if decoder := names.get(model.get_decoder()):
                    move_multiplier(model, names[model.get_output_embeddings()], decoder)
                return

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with its multipliers folded in, for plain ``from_pretrained``.

        Checkpoints keep the weights as they are trained.
        """
        # The one internal call that names no folder is push_to_hub's.
        with replaced(self, "_saves_checkpoint", _internal_call and output_dir is not None):
            super().save_model(output_dir, _internal_call)

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        plain = None
        if self.args.should_save and not self._saves_checkpoint:
            plain = self._folded()
        if plain is None:
            super()._save(output_dir, state_dict)
        else:
            with replaced(self, "model", plain):
                super()._save(output_dir)

    def _folded(self) -> nn.Module | None:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if not isinstance(model, PreTrainedModel) or "save_pretrained" not in vars(model):
            return None  # It has no config to load by, or no multipliers.
        try:
            if self.is_fsdp_enabled:
                raise ValueError("FSDP shards the weights")
            return folded(model)
        except Exception as error:  # Nothing, not even a lack of memory, may cost the weights.
            warnings.warn(
                "The model is saved without folding its multipliers, so plain from_pretrained "
                f"will refuse it and say how to load it. The reason: {error}",
                stacklevel=2,
            )
            return None

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        config = Path(resume_from_checkpoint, "config.json")
        if config.is_file() and json.loads(config.read_bytes()).get("mupcheck_folds"):
            raise ValueError(
                f"The multipliers are folded into the weights in {resume_from_checkpoint}. Resume "
                "from a checkpoint-N folder, or train mup.attach(from_pretrained(folder), width)."
            )
        super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _rule(self, kind: Any) -> str | None:
        """Which of the parametrization's optimizers has the same rule, if it is Adam's or SGD's."""
        name = self.args.optim.value
        if kind in _TORCH_RULES:
            return _TORCH_RULES[kind]
        if self.optimizer_cls_and_kwargs is None and name.startswith(_ADAMW_PREFIXES):
            return "adamw"
        return None

    def _groups(self, model: nn.Module, rule: str, options: dict[str, Any]) -> list[dict[str, Any]]:
        """muP's groups, each split into what the Trainer decays and what it does not."""
        scaled = {key: options[key] for key in ("lr", "eps", "weight_decay") if key in options}
        scaled.setdefault("weight_decay", self.args.weight_decay)
        names = set(self.get_decay_parameter_names(model))
        decayed = {parameter for name, parameter in model.named_parameters() if name in names}
        groups = []
        for group in self.parametrization.param_groups(model, rule, **scaled):
            with_decay = [p for p in group["params"] if p in decayed]
            without = [p for p in group["params"] if p not in decayed]
            groups += [
                group | {"params": with_decay},
                group | {"params": without, "weight_decay": 0.0},
            ]
        return [group for group in groups if group["params"]]

    def _mask(self, optimizer: Any, model: nn.Module, tuning: ChildTuning) -> None:
        def batches() -> Iterator[list[Any]]:
            loader = self.get_train_dataloader()
            yield from ([batch] for batch in islice(loader, tuning.batches))
            if hasattr(loader, "end"):
                loader.end()

        pool = partial(self.accelerator.reduce, reduction="mean")
        tuning.install(optimizer, model, partial(loss_of, self), batches(), pool)
