"""Optimizers, each with the effect that its step has on a layer's output."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from mupcheck.parametrization.matrix_optimizers import AdamH, Dion, MuonH, NorMuon

from .scaling import gradient


@dataclass(frozen=True, kw_only=True)
class Rule:
    """
    Attributes:
        build: Takes the groups.
        effect: Of a `Weight` and its `Settings`: by what factor a step at the base width's learning
            rate changes the layer's output more than it does there.
        has_eps: It has Adam's epsilon.
        has_decay: It has weight decay that shrinks a weight by lr x decay.
        follows_gradient: Its steps are as large as the gradient, so clipping changes them.
        follows_weight: They are as large as the weight, which therefore cannot start at zero.
        needs_full_rank: Its effect is as stated only if the gradient has it, as no twin's does.
    """

    build: Callable
    effect: Callable
    lr: float
    has_eps: bool = False
    has_decay: bool = False
    follows_gradient: bool = False
    follows_weight: bool = False
    needs_full_rank: bool = False


class Signum(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, beta=0.9, weight_decay=0.0):
        super().__init__(params, {"lr": lr, "beta": beta, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (own for own in group["params"] if own.grad is not None):
                mean = self.state[weight].setdefault("mean", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - group["beta"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * mean.sign())


class Lars(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-2):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (own for own in group["params"] if own.grad is not None):
                weight -= group["lr"] * weight.norm() * weight.grad / (weight.grad.norm() + 1e-30)


def of_unit_entries(weight, settings):
    """An update aligns with the layer's input, so its entries add up in full."""
    return weight.fan_in * settings.multiplier


def of_gradient(weight, settings):
    return of_unit_entries(weight, settings) * gradient(weight, settings)


def of_own_size(weight, settings):
    return of_unit_entries(weight, settings) * settings.init


def of_unit_spectrum(weight, settings):
    return settings.multiplier


def of_unit_spectrum_at_adams_size(weight, settings):
    return settings.multiplier * weight.fan_in**0.5


def of_own_size_at_full_rank(weight, settings):
    return of_unit_spectrum_at_adams_size(weight, settings) * settings.init


_adaptive = partial(Rule, effect=of_unit_entries, lr=3e-3, has_eps=True)
ADAMW = _adaptive(build=partial(torch.optim.AdamW, fused=True), has_decay=True)
ADAM = _adaptive(build=partial(torch.optim.Adam, fused=True))
_sgd = partial(Rule, effect=of_gradient, lr=0.03, has_decay=True, follows_gradient=True)
_muon = partial(Rule, lr=0.01, has_decay=True)
_hyperball = partial(Rule, lr=0.02, follows_weight=True)

OPTIMIZERS = {
    "adamw": (ADAMW, ADAMW),
    "adam": (ADAM, ADAM),
    "adagrad": (_adaptive(build=torch.optim.Adagrad),) * 2,
    "rmsprop": (_adaptive(build=torch.optim.RMSprop, lr=3e-4),) * 2,
    "signum": (Rule(build=Signum, effect=of_unit_entries, lr=1e-3, has_decay=True),) * 2,
    "sgd": (_sgd(build=torch.optim.SGD),) * 2,
    "nesterov": (_sgd(build=partial(torch.optim.SGD, momentum=0.9, nesterov=True), lr=0.01),) * 2,
    "lars": (Rule(build=Lars, effect=of_own_size, lr=0.01, follows_weight=True),) * 2,
    "muon": (_muon(build=torch.optim.Muon, effect=of_unit_spectrum), ADAMW),
    "muon at adam's size": (
        _muon(
            build=partial(torch.optim.Muon, adjust_lr_fn="match_rms_adamw"),
            effect=of_unit_spectrum_at_adams_size,
        ),
        ADAMW,
    ),
    "normuon": (_muon(build=NorMuon, effect=of_unit_spectrum), ADAMW),
    "dion": (_muon(build=Dion, effect=of_unit_spectrum, needs_full_rank=True), ADAMW),
    "muonh": (
        _hyperball(build=MuonH, effect=of_own_size_at_full_rank, needs_full_rank=True),
        ADAMW,
    ),
    "adamh": (_hyperball(build=AdamH, effect=of_own_size, has_eps=True), ADAMW),
}
"""The rule for hidden matrices, and that for all other tensors."""


class Container(torch.optim.Optimizer):
    """Optimizers inside another, as torchtitan keeps them."""

    def __init__(self, optimizers):
        self.optimizers = optimizers
        held = [p for own in optimizers for group in own.param_groups for p in group["params"]]
        super().__init__(held, {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
