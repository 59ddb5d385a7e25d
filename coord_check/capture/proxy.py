"""Inside a script that runs to its end as a proxy: applying the changes that its check proved."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..._base.applying.multipliers import HOOKS
from ..._base.isolation import eager, replaced
from ..._base.names import unwrapped
from ..._base.sharding import full_shape, local, stepped_for
from ..._base.storage.json_files import from_json_value
from ...launch.notes import Notes
from ..runs.fixes import AppliedFixes
from ..runs.hyperparameters import class_name
from ..runs.listener import Training
from ..schema.fixes import Changes
from .discovery import live_modules
from .inside import Waiting
from .loop import Loop, parameters_of

_MARK = "_has_mupcheck_multipliers"
_RESUMED = (
    "It resumes from step {}, and a proxy needs a fresh init. Turn resuming off, or set its output "
    "folder to {{scratch}}."
)
_SECOND_MODEL = (
    "It trains a second model like its first, and only the first is scaled down. Turn off whatever "
    "trains the other, such as a search for the batch size."
)


def attach(
    notes: Notes,
    settings: dict[str, Any],
    after_import: Callable[[str, Callable[[Any], None]], None],
) -> None:
    """The note "scaled" says that the changes were made, and to which parameters and optimizers."""
    changes = from_json_value(Changes, settings["changes"])
    proxy = _Proxy(notes, AppliedFixes.at(settings["width"], changes))
    proxy.wait_for_training()
    after_import("torch._dynamo", proxy.delay_compiling)
    torch.serialization.add_safe_globals(list(HOOKS))  # A script may pickle its model, and load it.


class _Proxy(Waiting):
    """Changes the model at the same moment as the check did, and for the rest of the process."""

    def __init__(self, notes: Notes, fixes: AppliedFixes) -> None:
        super().__init__(notes)
        self._fixes = fixes
        self._stepped: weakref.WeakSet[Any] = weakref.WeakSet()

    def delay_compiling(self, _: object) -> None:
        """A graph that an early evaluation compiled would go on without the multipliers."""
        if not self._is_following:
            self._waiting.enter_context(eager())

    def _follow(self, loop: Loop) -> None:
        if loop.steps_taken:
            self._notes.stop(_RESUMED.format(loop.steps_taken))
        model, drawn = loop.model, _sums(loop.model)
        for copy in [own for own in live_modules() if own is not model and _is_copy(own, model)]:
            self._fixes.scale_inits(copy)  # Such as a moving average.
            self._add_multipliers(copy)
        self._following.enter_context(self._fixes.attached(Training(model=model)))
        setattr(model, _MARK, True)
        self._following.enter_context(self._following_loads(model, drawn))
        hook = torch.compiler.disable(partial(self._refuse_second_model, model))
        self._following.callback(register_optimizer_step_pre_hook(hook).remove)
        self._notes.leave("scaled", json.dumps(_optimizers_by_name(loop)))

    def _following_loads(
        self, model: nn.Module, drawn: list[float]
    ) -> AbstractContextManager[object]:
        load = nn.Module.load_state_dict

        @wraps(load)
        def load_state_dict(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            if _is_alike(module, model):  # As when the best checkpoint is evaluated at the end.
                self._add_multipliers(module)
            result = load(module, *args, **kwargs)
            if _sums(model) == drawn:  # It goes back to its own init, as after warming kernels up.
                self._fixes.scale_inits(model)
            return result

        return replaced(nn.Module, "load_state_dict", load_state_dict)

    def _refuse_second_model(self, model: nn.Module, optimizer: Any, *_: Any) -> None:
        if optimizer in self._stepped:
            return
        self._stepped.add(optimizer)
        if others := set(map(id, parameters_of(optimizer))) - set(map(id, model.parameters())):
            alike = (own for own in live_modules() if _is_alike(own, model))
            if any(id(parameter) in others for own in alike for parameter in own.parameters()):
                self._notes.stop(_SECOND_MODEL)

    def _add_multipliers(self, model: nn.Module) -> None:
        """A deep copy or a pickle brings them along, and the mark too."""
        if _MARK not in vars(model):
            self._fixes.add_multipliers(model)
            setattr(model, _MARK, True)


def _sums(model: nn.Module) -> list[float]:
    """Enough to know these weights again by."""
    trained = (own for own in model.parameters() if own.requires_grad and not is_lazy(own))
    return [float(local(own).abs().sum(dtype=torch.float32)) for own in trained]


def _is_alike(module: nn.Module, model: nn.Module) -> bool:
    def shapes(own: nn.Module) -> dict[str, tuple[int, ...]]:
        return {unwrapped(name): full_shape(value) for name, value in own.named_parameters()}

    return class_name(module) == class_name(model) and shapes(module) == shapes(model)


def _is_copy(module: nn.Module, model: nn.Module) -> bool:
    """It has the model's values, in tensors of its own. A teacher has others."""
    if type(module) is not type(model) or not _is_alike(module, model):
        return False
    pairs = zip(module.parameters(), model.parameters(), strict=True)
    return all(
        own is not theirs
        and not own.is_meta
        and torch.equal(local(own), local(theirs).to(local(own)))
        for own, theirs in pairs
    )


def _optimizers_by_name(loop: Loop) -> dict[str, str]:
    classes = {id(p): class_name(own) for own in loop.optimizers for p in parameters_of(own)}
    named = loop.model.named_parameters()
    return {unwrapped(name): classes.get(id(stepped_for(p)), "") for name, p in named}
