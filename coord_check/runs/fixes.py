"""A finding's fixes, applied to a model in training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from ..._base.applying.clipping import scaled_norm
from ..._base.applying.groups import ScaledSteps, SettingFactors
from ..._base.applying.multipliers import Multiplier
from ..._base.applying.weights import scale_values
from ..._base.names import parent_of, unwrapped
from ..._base.sharding import stepped_for
from ..schema.fixes import OF_STEPS, Changes, Fix, GradientGrowth
from .listener import Training

Naming = Callable[[str], str | None]

_SCALES = ("scaling", "scale", "softmax_scale", "scale_attn", "inv_norm_factor", "norm_factor")


@dataclass
class AppliedFixes:
    """Each fix multiplies its setting by ``ratio ** exponent``.

    A name that this model lacks, as a shallower one or a pipeline's stage may, is passed over.

    Attributes:
        is_complete: After the run, whether every optimizer's setting could be reached. It cannot
            where the optimizer steps flat copies of the parameters, as ZeRO's does.
        needs_softmax: An attention scale is in no attribute, and can only be put on a softmax.
    """

    fixes: Sequence[Fix]
    ratio: float
    gradients: Sequence[GradientGrowth] = ()
    is_complete: bool = False
    needs_softmax: bool = False

    @classmethod
    def at(cls, size: float, changes: Changes) -> AppliedFixes:
        return cls(changes.fixes, size / changes.base, changes.gradients)

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        """Enter before the first forward pass. The inits and the multipliers stay changed."""
        model, name = training.model, training.name
        self.scale_inits(model, name)
        self.add_multipliers(model, name)
        settings: dict[Tensor, SettingFactors] = defaultdict(dict)
        for fix, path, factor in self._of(model, name, *OF_STEPS):
            own = settings[stepped_for(model.get_parameter(path))]
            own[fix.setting] = own.get(fix.setting, 1.0) * factor
        with ExitStack() as stack:
            steps = stack.enter_context(ScaledSteps(dict(settings)))
            if self.gradients:
                stack.enter_context(scaled_norm(self._gradient_factors(model, name)))
            yield
        self.is_complete = all(training.gather(not steps.unreached))

    def scale_inits(self, model: nn.Module, name: Naming = unwrapped) -> None:
        for _, path, factor in self._of(model, name, "init"):
            scale_values(model.get_parameter(path), factor)

    def add_multipliers(self, model: nn.Module, name: Naming = unwrapped) -> None:
        for fix, path, factor in self._of(model, name, "multiplier", "attention_scale"):
            for multiplier in _multipliers(model, path, fix, factor):
                multiplier.attach(model)
                self.needs_softmax |= multiplier.on == "logits"

    def _of(self, model: nn.Module, name: Naming, *settings: str) -> list[tuple[Fix, str, float]]:
        """The fixes of these settings, with the path and the factor for each of their names."""
        paths = _paths(model, name)
        return [
            (fix, paths[own], self.ratio**fix.exponent)
            for fix in self.fixes
            for own in fix.names
            if fix.setting in settings and own in paths
        ]

    def _gradient_factors(
        self, model: nn.Module, name: Naming
    ) -> dict[Tensor, tuple[float, float]]:
        paths, ratio = _paths(model, name), self.ratio
        return {
            model.get_parameter(paths[own.name]): (ratio**-own.entry, ratio**-own.count)
            for own in self.gradients
            if own.name in paths
        }


def _paths(model: nn.Module, name: Naming) -> dict[str | None, str]:
    named = model.named_parameters(remove_duplicate=False)
    return {name(path): path for path, _ in (*model.named_modules(), *named)}


def _multipliers(model: nn.Module, path: str, fix: Fix, factor: float) -> list[Multiplier]:
    if fix.setting == "attention_scale":
        return _on_attention(path, model.get_submodule(path), factor)
    if path in dict(model.named_modules()):
        return [Multiplier(module=path, on="output", value=factor)]
    # A parameter is read by its own module, by the code around that, or by both.
    readers = {"embedding": [parent_of(path)], "readout": [""], "": [parent_of(path), ""]}
    return [
        Multiplier(module=reader, on="parameter", value=factor, attribute=path)
        for reader in dict.fromkeys(readers[fix.use])
    ]


def _on_attention(path: str, module: nn.Module, factor: float) -> list[Multiplier]:
    if isinstance(module, nn.MultiheadAttention):
        return [Multiplier(module=path, on="queries", value=factor)]
    for name in _SCALES:
        if isinstance(scale := getattr(module, name, None), float):
            value = scale / factor if scale > 1 else scale * factor  # Above 1, it is a divisor.
            return [
                Multiplier(module=path, on="attribute", value=value, attribute=name),
                Multiplier(module=path, on="default_scale", value=factor),
            ]
    return [Multiplier(module=path, on="logits", value=factor)]
