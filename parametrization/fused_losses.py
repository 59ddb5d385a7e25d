"""A fused loss reads the head's weight without calling the head, and so skips its multiplier."""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from .._base.applying.multipliers import TRACED, Multiplier, ScaleInput, note_traced
from .._base.names import parent_of, unwrapped
from .._base.sharding import is_in_pipeline
from .multipliers import find_scaled
from .names import starred


def move_multiplier(model: nn.Module, layer: str, source: str) -> None:
    """Move a layer's multiplier to the module whose output the layer reads.

    The logits stay the same, and a fused loss that reads the layer's weight gets the multiplier
    with the hidden states. If the layer has no multiplier, nothing changes.

    Args:
        model: A scaled model, before its first step.
        layer: The name of the head.
        source: The name of the module before it, such as the final norm. Only the head may read
            its output.
    """
    head = model.get_submodule(layer)
    for key, hook in _input_multipliers(head).items():
        Multiplier(module=source, on="output", value=hook.factor).attach(model)
        del head._forward_pre_hooks[key], head._forward_pre_hooks_with_kwargs[key]
        hook.label = ""


def refuse_skipped_multipliers(model: nn.Module) -> None:
    """Raise in the first backward pass, if a head is trained although it was never called."""
    if (found := find_scaled(model)) is None:
        return
    torch.compiler.assume_constant_result(note_traced)  # Here, since it imports the compiler.
    for path, layer in found[0].named_modules():
        name, weight = unwrapped(path), layer._parameters.get("weight")
        # Blocks that are compiled one by one share their code only if their hooks are alike.
        is_in_block = starred(parent_of(name)) != parent_of(name)
        if is_in_block or weight is None or not weight.requires_grad:
            continue
        for hook in _input_multipliers(layer).values():
            hook.label = f"{name} {tuple(weight.shape)} {hook.factor}"
            checks = (weight._post_accumulate_grad_hooks or {}).values()
            if not any(isinstance(own, _CallCheck) and own.hook is hook for own in checks):
                weight.register_post_accumulate_grad_hook(_CallCheck(name, hook))


@dataclass
class _CallCheck:
    """Looks at the first gradient of two steps: a pass before training may vouch for the first."""

    name: str
    hook: ScaleInput
    versions: set[int] = field(default_factory=set)

    def __call__(self, weight: Tensor) -> None:
        name, hook = self.name, self.hook
        if not hook.label or len(self.versions) == 2 or weight._version in self.versions:
            return
        is_in_graph = hook.is_exported or hook.label in TRACED
        if not (hook.was_called or is_in_graph or is_in_pipeline(weight)):
            raise RuntimeError(
                f"{name}.weight is being trained, but {name} was not called, so its multiplier of "
                f"{hook.factor:.4g} was skipped. A fused loss does that. Put the multiplier on the "
                f'hidden states with mupcheck.parametrization.move_multiplier(model, "{name}", '
                f"SOURCE), where SOURCE names the module whose output {name} reads."
            )
        self.versions.add(weight._version)
        hook.was_called = False


def _input_multipliers(layer: nn.Module) -> dict[int, ScaleInput]:
    hooks = layer._forward_pre_hooks
    return {key: hook for key, hook in hooks.items() if isinstance(hook, ScaleInput)}
