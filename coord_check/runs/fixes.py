"""A finding's fixes, applied to a model in training."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from ..._base.applying.groups import ScaledSteps, SettingFactors
from ..._base.applying.multipliers import Multiplier
from ..._base.applying.weights import scale_values
from ..._base.names import parent_of
from ..schema.fixes import Fix
from .listener import Training

_SCALES = ("scaling", "scale", "softmax_scale", "scale_attn", "inv_norm_factor", "norm_factor")


@dataclass
class AppliedFixes:
    """Each fix multiplies its setting by ``ratio ** exponent``.

    A name that this model lacks, as a shallower one or a pipeline's stage may, is passed over.

    Attributes:
        is_complete: After the run, whether every optimizer's setting could be reached. It cannot
            where the optimizer steps flat copies of the parameters, as ZeRO's does.
    """

    fixes: Sequence[Fix]
    ratio: float
    is_complete: bool = False

    @contextmanager
    def attached(self, training: Training) -> Iterator[None]:
        """Enter before the first forward pass. The inits and the multipliers stay changed."""
        model = training.model
        named = model.named_parameters(remove_duplicate=False)
        paths = {training.name(path): path for path, _ in (*model.named_modules(), *named)}
        settings: dict[Tensor, SettingFactors] = defaultdict(dict)
        for fix in self.fixes:
            factor = self.ratio**fix.exponent
            for path in (paths[name] for name in fix.names if name in paths):
                if fix.setting == "init":
                    scale_values(model.get_parameter(path), factor)
                elif fix.setting in ("multiplier", "attention_scale"):
                    for multiplier in _multipliers(model, path, fix, factor):
                        multiplier.attach(model)
                else:
                    own = settings[model.get_parameter(path)]
                    own[fix.setting] = own.get(fix.setting, 1.0) * factor
        with ScaledSteps(dict(settings)) as steps:
            yield
        self.is_complete = all(training.gather(not steps.unreached))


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
