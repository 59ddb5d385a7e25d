"""A parametrization as exponents of m = width / 32, and the optimizer that goes with it."""

from dataclasses import dataclass, field
from fnmatch import fnmatchcase

import torch

BASE = 32
RATES = {
    "adam": {"input": 0, "hidden": -1, "readout": 0, "vector": 0, "fixed": 0},
    "sgd": {"input": 1, "hidden": 0, "readout": 1, "vector": 1, "fixed": 0},
}
INITS = {"input": 0, "hidden": -0.5, "readout": 0}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are muP. Keys of `rate` and `init` are roles or patterns of names."""

    optimizer: str = "adam"
    lr: float | None = None
    rate: dict = field(default_factory=dict)
    init: dict = field(default_factory=dict)
    readout: float = -1
    attention: float = -1
    eps: float = 1e-12
    decay: float = 0.0
    zero: tuple = ()
    frozen: tuple = ()
    schedule: str | None = None

    def initialise(self, model, width):
        m = width / BASE
        for name, parameter in model.named_parameters():
            role = role_of(name, parameter)
            if role in INITS:
                fan_in = parameter[0].numel() / (1 if role == "input" else m)
                std = 1.0 if "embed" in name else fan_in**-0.5
                std *= m ** _lookup(INITS | self.init, name, role)
                torch.nn.init.normal_(parameter, std=0 if _matches(name, self.zero) else std)
            parameter.requires_grad_(not _matches(name, self.frozen))
        model.m = m
        return model

    def build_optimizer(self, model, factor=1.0):
        rule = "sgd" if self.optimizer == "sgd" else "adam"
        lr = factor * (self.lr or {"sgd": 0.03, "adam": 3e-3}[rule])
        groups = {}
        for name, parameter in model.named_parameters():
            exponent = _lookup(RATES[rule] | self.rate, name, role_of(name, parameter))
            scale = model.m**exponent
            group = {"params": [], "lr": lr * scale, "weight_decay": self.decay / scale}
            groups.setdefault(exponent, group)["params"].append(parameter)
        if rule == "sgd":
            optimizer = torch.optim.SGD(groups.values(), momentum=0.9)
        else:
            kind = torch.optim.AdamW if self.optimizer == "adamw" else torch.optim.Adam
            optimizer = kind(groups.values(), eps=self.eps, fused=True)
        return [optimizer, SCHEDULES[self.schedule](optimizer, lr)] if self.schedule else optimizer


def role_of(name, parameter):
    """The models name their layers so that this is true."""
    if name == "head.bias" or name.startswith(("gate_scalar", "positions")):
        return "fixed"
    if parameter.ndim == 1:
        return "vector"
    if name.startswith("head") or "router" in name:
        return "readout"
    return "input" if name.startswith(("embed", "stem")) else "hidden"


def _matches(name, patterns):
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _lookup(table, name, role):
    return next((value for key, value in table.items() if fnmatchcase(name, key)), table[role])


class OneRate:
    """The loop that writes the scheduled rate into every group, here from the second step on."""

    def __init__(self, optimizer, lr):
        self.optimizer, self.lr = optimizer, lr

    def step(self):
        for group in self.optimizer.param_groups:
            group["lr"] = self.lr


schedulers = torch.optim.lr_scheduler
SCHEDULES = {
    "warm-up": lambda optimizer, lr: schedulers.LambdaLR(optimizer, lambda t: min(t / 2, 1)),
    "one-cycle": lambda optimizer, lr: schedulers.OneCycleLR(optimizer, 10 * lr, total_steps=100),
    "one-rate": OneRate,
}
