"""Turns a config into the models, data, loss, optimizer and engine that it describes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import asdict, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._base.axes import DEPTH, EXPERTS, Axis
from .._base.storage.fingerprints import fingerprint
from ..configs.schema import Config
from ..configs.validation import require_choice
from ..coord_check.engines import Engine
from ..coord_check.engines.objective import Loss, make_objective
from ..coord_check.probes import ChildTuning, choose_probes
from ..models import LOSSES, MODELS, CrossEntropy
from ..parametrization import empty_weights
from ..parametrization.base_model import Size
from . import editor
from .datasets import make_data
from .engines import make_engine
from .huggingface import architecture, notes_on
from .scaling import make_parametrization, sizes_of
from .token_losses import token_loss
from .user_code import UserCode, bind

_PLAIN_OPTIMIZERS = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
# The arguments of our own models that the data decide, and the data that have them.
_DATA_SIZES = {
    "vocabulary": "text or tokens",
    "context": "text or tokens",
    "features": "arrays of real numbers",
    "channels": "images, as (examples, channels, y, x)",
    "outputs": "arrays of real numbers",
}


class Experiment:
    """What a command needs in order to train. Making one reads the data and trains nothing.

    Attributes:
        config: As given, but with the widths filled in where the architecture chooses them.
        code: Loads the functions that the config names.
        data: Gives the batch of any step, for training or validation.
        build: Makes the model as its author wrote it, from a width.
        depths: The depths that ``build`` is given, if it is given any; likewise ``experts``.
        parametrization: ``None`` where the model is left as it is.
        loss: ``None`` where the batches are dicts and the model returns its own loss.
        probes: The options of each probe that measures. Child tuning is part of ``optimizer``.
        notes: What was decided on the user's behalf, for the command to show.
    """

    def __init__(
        self, config: Config, *, varies: Collection[Axis] = (), trains: bool = True
    ) -> None:
        self.config = config
        self.notes: list[str] = []
        self.code = UserCode()
        if config.model.name == "hf":
            self.build, self.data = architecture(config, self.code)
            self.config = config = replace(config, widths=config.widths or self.build.widths)
            self.notes = notes_on(self.build) if trains else list(self.build.notes)
        else:
            self.data = make_data(config.data, self.code)
            self.build = self._builder()
        self.loss = self._loss()
        options = {name: config.probe_options.get(name) for name in config.probes}
        self.probes = choose_probes(options)
        self._child_tuning = self._child_tuner(self.probes.pop("child_tuning", None))
        self._optimizer = self._optimizer_factory() if config.optimizer.factory else None
        self.depths = sizes_of(DEPTH, config, self.build, wanted=DEPTH in varies)
        self.experts = sizes_of(EXPERTS, config, self.build, wanted=EXPERTS in varies)
        batch = self.data.batch(0, 2)
        example = batch if isinstance(batch, Mapping) else batch[:1]
        if config.model.name == "hf":
            example = self.build.example  # A few tokens, however long the data's rows are.
        self.parametrization = make_parametrization(config, self._plain_model, self.path, example)

    @cached_property
    def engine(self) -> Engine:
        return make_engine(self.config.engine)

    @property
    def path(self) -> list[Size]:
        """Each model's sizes. A list of one value, or of none, stands for all."""
        lists: list[Any] = [self.config.widths, self.depths or [None], self.experts or [None]]
        count = max(map(len, lists))
        return list(map(Size, *(own * (count // len(own)) for own in lists)))

    @property
    def models(self) -> dict[int, Callable[[], nn.Module]]:
        """A lazy model for each size along the config's axis."""
        return {getattr(size, self.config.axis): partial(self.model, *size) for size in self.path}

    def model(self, width: int, depth: int | None = None, experts: int | None = None) -> nn.Module:
        build = self.parametrization.model if self.parametrization else self._plain_model
        return build(width, depth or self.path[0].depth, experts or self.path[0].experts)

    def optimizer(self, model: nn.Module) -> Any:
        """The model's optimizer, or a list of them."""
        optimizer = self._unmasked_optimizer(model)
        if self._child_tuning:
            self._child_tuning(optimizer, model)
        return optimizer

    def _child_tuner(self, options: dict[str, Any] | None) -> Callable[..., None] | None:
        if options is None:
            return None
        tuning = ChildTuning(options)
        batches = [[batch] for batch in itertools.islice(self.batches(), tuning.batches)]
        objective = make_objective(self.loss)
        return partial(tuning.install, objective=objective, batches=batches)

    def _unmasked_optimizer(self, model: nn.Module) -> Any:
        name = self.config.optimizer.name or ""
        arguments = self.config.optimizer.arguments
        if self._optimizer:
            return self._optimizer(model, **arguments)
        try:
            return self._named_optimizer(model, name, arguments)
        except (TypeError, IndexError) as error:
            if not (options := self.config.optimizer.options):
                raise
            raise ValueError(f"{name} cannot use optimizer.options {options}: {error}") from error

    def _named_optimizer(self, model: nn.Module, name: str, arguments: dict[str, Any]) -> Any:
        if self.parametrization:
            return self.parametrization.optimizer(model, name, **arguments)
        known = list(inspect.signature(_PLAIN_OPTIMIZERS[name]).parameters)[1:]
        for option in arguments.keys() - known:
            raise ValueError(f"{name} takes no {option}; its options are {', '.join(known)}.")
        return _PLAIN_OPTIMIZERS[name](model.parameters(), **arguments)

    def rehearse(self, models: Mapping[int, Callable[[], nn.Module]] | None = None) -> None:
        """Raise now what the model would say of a size, or the optimizer of its options."""
        models = models or self.models
        for size, build in models.items():
            try:
                with empty_weights():
                    model = build()
                    if size == min(models) and not self._optimizer:
                        self._unmasked_optimizer(model)
            except ValueError:
                raise
            except Exception:  # Code that needs real tensors can fail here in any other way.
                return

    def batches(self) -> Iterator[Any]:
        """Global training batches, without end."""
        batches = self.data.batches(self.config.data.batch_size)
        return map(self.loss.prepare, batches) if isinstance(self.loss, CrossEntropy) else batches

    def settings(self) -> dict[str, Any]:
        """The config with its defaults worked out, as it is stored with a result."""
        settings = asdict(self.config)
        del settings["sweep"], settings["tune"]
        settings["optimizer"]["lr"] = self.config.optimizer.arguments.get("lr")
        if self.config.model.name == "hf":
            settings["coverage"] = asdict(self.build.coverage)
        if self.parametrization:
            settings["base_width"] = self.parametrization.base_width
            settings["base_depth"] = self.parametrization.base_depth
            settings["base_experts"] = self.parametrization.base_experts
        return settings

    def fingerprint(self) -> str:
        """Differs wherever a run at one size and seed could: by the config, the code or a file."""
        free = (*self.config.free_sizes, "method", "seeds", "max_seeds", "waive", "control")
        settings = {key: value for key, value in self.settings().items() if key not in free}
        return fingerprint(settings, self.code.fingerprint(), *self.files)

    @property
    def files(self) -> list[Path]:
        """The data and the architecture's config, where those are files."""
        named = [self.config.data.path, self.config.model.config]
        paths = [Path(name).expanduser() for name in named if name]
        files = [path / "config.json" if path.is_dir() else path for path in paths]
        return [file for file in files if file.is_file()]

    def _builder(self) -> Callable[..., nn.Module]:
        model = self.config.model
        if model.factory:
            return bind(
                self.code.load("model.factory", model.factory), "model.options", model.options
            )
        if model.name == "editor":
            return editor.builder(self.config, self.data, self.code)
        require_choice("model.name", model.name, [*MODELS, "editor", "hf"])
        build = MODELS[model.name or ""]
        parameters = inspect.signature(bind(build, "model.options", model.options)).parameters
        for name, value in model.options.items():  # Our models take only counts and switches.
            is_default = value is None and parameters[name].annotation.endswith("None")
            if not is_default and not (isinstance(value, int) and value >= 0):
                raise ValueError(f"model.options.{name} must be a whole number, not {value!r}.")
        needed = [name for name in parameters if name in _DATA_SIZES]
        for name in needed:
            if name not in self.data.sizes:
                raise ValueError(
                    f"The model {model.name} reads {_DATA_SIZES[name]}. These data differ."
                )
            if model.options.get(name, self.data.sizes[name]) < self.data.sizes[name]:
                raise ValueError(f"The data need model.options.{name}={self.data.sizes[name]}.")
        sizes = {name: self.data.sizes[name] for name in needed}
        return bind(build, "model.options", sizes | model.options)

    def _plain_model(
        self, width: int, depth: int | None = None, experts: int | None = None
    ) -> nn.Module:
        sizes = {"depth": depth, "experts": experts}
        model = self.build(width, **{name: size for name, size in sizes.items() if size})
        if not isinstance(model, nn.Module):
            raise ValueError(f"model.factory returned a {type(model).__name__}, not an nn.Module.")
        return model

    def _loss(self) -> Loss | None:
        name = self.config.loss
        if self.config.model.name == "editor":
            return editor.loss(self.config, self.build, self.code)
        if isinstance(self.data.batch(0, 1), Mapping):
            if name != "auto" or self.config.teacher or self.config.data.padding is not None:
                raise ValueError(
                    "These batches are dicts, so the model returns its own loss. "
                    "Remove loss, teacher and data.padding."
                )
            return None
        if masked := token_loss(self.config, self.code):
            return masked
        if ":" in name:
            return self.code.load("loss", name)
        require_choice("loss", name, [*LOSSES, "kl", "file.py:function"])
        return LOSSES[name]

    def _optimizer_factory(self) -> Callable[..., Any]:
        config = self.config.optimizer
        factory = self.code.load("optimizer.factory", config.factory or "")
        try:
            inspect.signature(factory).bind("model", **config.arguments)
        except TypeError as error:
            raise ValueError(
                f"optimizer.factory is called with the model and the keywords {config.arguments}, "
                f"from optimizer.lr, optimizer.weight_decay and optimizer.options: {error}."
            ) from None
        return factory
