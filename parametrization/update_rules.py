"""For each optimizer, the factors on a tensor's learning rate, epsilon and weight decay.

A scheme gives them for SGD, Adam and Muon. The rest follow from Adam's: its learning rate is the
size that the entries of a step should have, and its epsilon the size of the gradient's entries.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib import import_module

from torch.optim import SGD, Adafactor, Adam, AdamW, Optimizer

from .._base.applying.groups import SettingFactors, Settings
from .matrices import SHAPE_FACTORS, ShapeFactor, axes_in, shape_factor_in, stack_shape
from .matrix_optimizers import AdamH, Dion, Muon, MuonH, NorMuon
from .scaled_model import ScaledTensor

DECAYS = ("product", "constant")


@dataclass(frozen=True, kw_only=True)
class UpdateRule:
    """How one optimizer's settings scale. ``register`` makes its name known everywhere.

    Attributes:
        name: What ``optimizer``, ``scale_optimizer``, ``explain`` and a target's file call it.
        factors: ``factors(tensor, settings)`` gives, for a ``ScaledTensor`` and its group's
            settings, the factor on ``"lr"`` and on any other setting but weight decay.
        optimizer: The class to build, or its ``"module:Class"`` if that may not be installed.
        also_for: The lower-case names of other classes that size their steps alike.
        takes: Which tensors it trains. The rule that ``rest`` names trains the others.
        rest: See ``takes``.
        lr_power: The power of a tensor's scale by which its learning rate follows a multiplier
            that is folded into it: 1 for a step of a fixed size, 2 for SGD's, 0 for a relative one.
        options: Keywords for the class, where its own defaults do not transfer.
        attributes: The same, for what can only be set on the instance.
        caveat: ``caveat(settings)`` says why such a group will not transfer, or gives "".
    """

    name: str
    factors: Callable[[ScaledTensor, Settings], SettingFactors]
    optimizer: type[Optimizer] | str
    also_for: tuple[str, ...] = ()
    takes: Callable[[ScaledTensor], bool] = lambda tensor: True
    rest: str | None = None
    lr_power: float = 1
    options: Settings = field(default_factory=dict)
    attributes: Settings = field(default_factory=dict)
    caveat: Callable[[Settings], str] = lambda settings: ""

    def register(self) -> UpdateRule:
        """Add the rule to ``UPDATE_RULES``, in place of any other of its name."""
        UPDATE_RULES[self.name] = self
        return self

    @property
    def implementation(self) -> type[Optimizer]:
        """The class, imported if need be."""
        if not isinstance(self.optimizer, str):
            return self.optimizer
        module, _, name = self.optimizer.partition(":")
        try:
            return getattr(import_module(module), name)
        except ImportError:
            raise ValueError(
                f"torch has no {self.name}. Run `pip install {module.replace('_', '-')}`, or make "
                "another implementation's optimizer and pass it to Parametrization.scale_optimizer."
            ) from None


def rule_named(name: str) -> UpdateRule:
    if name not in UPDATE_RULES:
        raise ValueError(f"Unknown optimizer {name!r}; choose from {', '.join(UPDATE_RULES)}.")
    return UPDATE_RULES[name]


def rule_for(tensor: ScaledTensor, optimizer: str) -> str:
    """The rule that trains this tensor, as Muon leaves all but the hidden matrices to AdamW."""
    rule = rule_named(optimizer)
    return rule.rest if rule.rest and not rule.takes(tensor) else optimizer


def setting_factors(
    tensor: ScaledTensor, rule: str, decay: str, settings: Settings
) -> SettingFactors:
    factors = rule_named(rule).factors(tensor, settings)
    if decay == "product":
        weight_decay = 1 / factors["lr"]
    else:
        weight_decay = 1 / tensor.factors.folded ** rule_named(rule).lr_power
    return factors | {
        "lr": factors["lr"] * tensor.lr_factor,
        "weight_decay": weight_decay if tensor.decays else 0.0,
    }


def warn_of_drift(tensors: list[ScaledTensor], rule: str, settings: Settings) -> None:
    """Where a rule is known not to hold a tuned setting in place."""
    is_scaled = any(tensor.scales_lr and _growth(tensor) != 1 for tensor in tensors)
    if is_scaled and (caveat := rule_named(rule).caveat(settings)):
        warnings.warn(caveat, stacklevel=4)


def _coupled_decay(settings: Settings) -> str:
    if not settings.get("weight_decay") or settings.get("decoupled_weight_decay"):
        return ""
    return (
        "Adam adds weight decay to gradients that shrink with width, so no setting of it "
        'transfers. Use "adamw".'
    )


def _outside_the_span(settings: Settings) -> str:
    return (
        'The rule "soap" holds while gradients stay in the span of the earlier ones. Outside '
        'it, updates grow as the square root of the width; "soap_full_rank" holds those.'
    )


def _is_hidden_matrix(tensor: ScaledTensor) -> bool:
    is_matrix = len(tensor.shape) > 1 and tensor.parameter.is_floating_point()
    return is_matrix and tensor.base.role == "hidden"


def _has_radius(tensor: ScaledTensor) -> bool:
    """At a fixed norm, a matrix that starts at zero would stay there."""
    return _is_hidden_matrix(tensor) and tensor.init.size > 0


def _sgd(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    return {"lr": tensor.factors.sgd_lr}


def _adam(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """microsoft/dion's AdamW groups call it epsilon."""
    return {"lr": tensor.factors.adam_lr, "eps": tensor.factors.eps, "epsilon": tensor.factors.eps}


def _lion(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    return {"lr": tensor.factors.adam_lr}


def _muon(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    return {"lr": _spectral_lr(tensor, settings, shape_factor_in(settings))}


def _dion(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step has singular values near 1 at any rank, times sqrt(rows / columns)."""
    return {"lr": _spectral_lr(tensor, settings, shape_factor_in(settings, "spectral_unclamped"))}


def _muonh(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step's entries are a share of the weight's, and at full rank its singular values equal."""
    return {"lr": _spectral_lr(tensor, settings, SHAPE_FACTORS["match_rms_adamw"]) / _size(tensor)}


def _adamh(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step's entries are a share of the weight's, and line up with the input as Adam's do."""
    return {"lr": tensor.factors.adam_lr / _size(tensor), "eps": tensor.factors.eps}


def _spectral_lr(tensor: ScaledTensor, settings: Settings, norm: ShapeFactor) -> float:
    """For a step whose spectral norm in each matrix is ``lr * norm(rows, columns)``."""
    factors, axes = tensor.factors, axes_in(settings, len(tensor.shape))
    if tensor.base.role != "hidden" and tensor.scales_lr:
        wanted = factors.adam_lr * math.sqrt(_growth(tensor))
    elif factors.muon_norm is not None:
        wanted = factors.folded * factors.muon_norm
    else:
        return factors.folded
    base, own = (stack_shape(shape, axes) for shape in (tensor.base.shape, tensor.shape))
    # The matrices of a stack that grows with width share the whole tensor's norm.
    return wanted * math.sqrt(base[0] / own[0]) * (norm(*base[1:]) / norm(*own[1:]))


def _lamb(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step is a share of the weight's size, except that a weight of zeros takes Adam's step."""
    # timm's takes Adam's step in a group without decay, unless it is told otherwise.
    adapts = settings.get("always_adapt", True) or (settings["weight_decay"] and tensor.decays)
    size = _size(tensor) if tensor.init.size and adapts else 1.0
    return {"lr": tensor.factors.adam_lr / size, "eps": tensor.factors.eps}


def _adafactor(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step is a share of the weight's size, or of the second epsilon if that is larger.

    The first epsilon meets squared gradients, except in torch's version for a vector.
    """
    is_torch = "scale_parameter" not in settings
    # timm's has an eps_scale, and its step is absolute once it is given a learning rate.
    is_relative = settings.get("scale_parameter", True) and "eps_scale" not in settings
    size = _size(tensor) if is_relative else 1.0
    power = 1 if is_torch and len(tensor.shape) < 2 else 2
    first, lr = tensor.factors.eps**power, tensor.factors.adam_lr / size
    if isinstance(settings.get("eps", ()), tuple | list) and "eps1" not in settings:
        return {"lr": lr, "eps": (first, size)}
    return {"lr": lr, "eps": first, "eps1": first, "eps2": size}


def _shampoo(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A step has singular values near 1, so its entries shrink as the tensor grows."""
    growth = _growth(tensor)
    return {
        "lr": tensor.factors.adam_lr * math.sqrt(growth),
        "matrix_eps": tensor.factors.eps**2 * growth,
    }


def _soap(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """Adam in the gradient's eigenbasis: as Shampoo along each axis that is rotated."""
    limit = settings.get("max_precondition_dim", 10000)
    if settings.get("merge_dims"):
        raise ValueError("There is no rule for SOAP with merge_dims, which reshapes by size.")
    growth = 1.0
    if tensor.scales_lr and (len(tensor.shape) > 1 or settings.get("precondition_1d")):
        for base, own in zip(tensor.base.shape, tensor.shape, strict=True):
            if (base <= limit) != (own <= limit):
                raise ValueError(
                    f"SOAP would rotate an axis of {tensor.name} at only one of the sizes {base} "
                    f"and {own}, so no setting transfers. Set max_precondition_dim to at least "
                    f"{max(base, own)}."
                )
            growth *= own / base if own <= limit else 1.0
    root = math.sqrt(growth)
    return {"lr": tensor.factors.adam_lr * root, "eps": tensor.factors.eps * root}


def _soap_full_rank(tensor: ScaledTensor, settings: Settings) -> SettingFactors:
    """A whitened step with entries of unit size moves an activation by the root of the fan-in."""
    fan_in = tensor.base.ratios(tensor.shape)[0] if tensor.scales_lr else 1.0
    return {"lr": tensor.factors.adam_lr * math.sqrt(fan_in), "eps": tensor.factors.eps}


def _size(tensor: ScaledTensor) -> float:
    """The factor that width gives the weight's size. A tuned init scale is part of the base."""
    factors = tensor.factors
    if not tensor.scales_lr or factors.init is None or not tensor.init.is_noise:
        return factors.folded
    return factors.init / tensor.init_scale


def _growth(tensor: ScaledTensor) -> float:
    return math.prod(tensor.shape) / math.prod(tensor.base.shape) if tensor.scales_lr else 1.0


_BUILT_IN = (
    UpdateRule(name="sgd", factors=_sgd, optimizer=SGD, lr_power=2),
    UpdateRule(
        name="adam",
        factors=_adam,
        optimizer=Adam,
        also_for=("nadam", "radam", "adamax", "rmsprop"),
        caveat=_coupled_decay,
    ),
    UpdateRule(name="adamw", factors=_adam, optimizer=AdamW, also_for=("adamwschedulefree",)),
    UpdateRule(name="muon", factors=_muon, optimizer=Muon, takes=_is_hidden_matrix, rest="adamw"),
    UpdateRule(
        name="normuon", factors=_muon, optimizer=NorMuon, takes=_is_hidden_matrix, rest="adamw"
    ),
    UpdateRule(name="dion", factors=_dion, optimizer=Dion, takes=_is_hidden_matrix, rest="adamw"),
    UpdateRule(
        name="muonh",
        factors=_muonh,
        optimizer=MuonH,
        also_for=("muonhyperball",),
        takes=_has_radius,
        rest="adamw",
        lr_power=0,
    ),
    UpdateRule(
        name="adamh",
        factors=_adamh,
        optimizer=AdamH,
        also_for=("hyperballadamw",),
        takes=_has_radius,
        rest="adamw",
        lr_power=0,
    ),
    UpdateRule(name="lion", factors=_lion, optimizer="pytorch_optimizer:Lion"),
    UpdateRule(name="adafactor", factors=_adafactor, optimizer=Adafactor, lr_power=0),
    UpdateRule(
        name="lamb",
        factors=_lamb,
        optimizer="pytorch_optimizer:Lamb",
        lr_power=0,
        attributes={"clamp": math.inf},  # It caps a weight's norm at 10, which wide ones pass.
    ),
    UpdateRule(
        name="shampoo",
        factors=_shampoo,
        optimizer="pytorch_optimizer:Shampoo",
        options={"weight_decouple": True},
    ),
    UpdateRule(
        name="soap", factors=_soap, optimizer="pytorch_optimizer:SOAP", caveat=_outside_the_span
    ),
    UpdateRule(name="soap_full_rank", factors=_soap_full_rank, optimizer="pytorch_optimizer:SOAP"),
)
UPDATE_RULES: dict[str, UpdateRule] = {rule.name: rule for rule in _BUILT_IN}
"""Every known rule, by name."""
