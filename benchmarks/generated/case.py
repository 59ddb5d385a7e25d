"""One case: how it is built and checked, and what is wrong with it."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch

from mupcheck.coord_check import check

from .blocks import Heads
from .layers import Layer
from .loops import LATE_STEP, SCHEDULES, Loop
from .network import Network, Style, batches
from .optimizers import OPTIMIZERS, Container
from .scaling import Size, errors, right_settings

TABLE, TIED_READOUT = "stem.weight", "head.weight"
LARGE_EPS = 0.03
TOLERANCE = 0.22
"""Every planted error is half a power or more. Rounded sizes move an exponent by up to 0.21."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """
    Attributes:
        decay: At the base width.
        changes: Names, settings and the powers of m that they are multiplied by: faults and fixes.
        is_decay_coupled: Adam adds the decay to the gradient.
        faults: The names of those that were planted.
    """

    style: Style
    widths: tuple[int, ...]
    form: str
    optimizer: str
    is_contained: bool
    loop: Loop | None
    schedule: str
    method: str
    eps: float
    scales_eps: bool
    decay: float
    scales_decay: bool
    is_decay_coupled: bool = False
    changes: tuple[tuple[str, str, float], ...] = ()
    faults: tuple[str, ...] = ()

    def changed(self, changes):
        return replace(self, changes=(*self.changes, *changes))

    def skeleton(self, width):
        return Network(self.style, Size(width, width / self.widths[0]))

    @cached_property
    def widest(self):
        return self.skeleton(self.widths[-1])

    def rule(self, weight):
        for_matrices, for_others = OPTIMIZERS[self.optimizer]
        return for_matrices if weight.is_matrix and weight.role == "hidden" else for_others

    def powers(self, name):
        found = defaultdict(float)
        for _, setting, power in (change for change in self.changes if change[0] == name):
            found[setting] += power
        return found

    def settings(self, name, weight, m, is_written=False):
        """As the groups are built, or with the one learning rate that a faulty loop writes."""
        settings = right_settings(weight, self.rule(weight), self.form, m)
        if not self.scales_eps:
            settings = replace(settings, eps=1.0)
        if not self.scales_decay:  # The usual convention, where it does not grow the shrinkage.
            settings = replace(settings, weight_decay=min(settings.weight_decay, 1.0))
        if is_written:
            settings = replace(settings, lr=1.0)
        return settings.times(self.powers(name), m)

    def tied_multiplier(self, model):
        """A table that starts at 1 is a readout once it is divided by m."""
        table = model.stem.declared["weight"]
        right = right_settings(table, self.rule(table), self.form, model.m).multiplier / model.m
        return right * model.m ** self.powers(TIED_READOUT)["multiplier"]

    def model(self, width):
        model = self.skeleton(width)
        for name, layer, weight in declared(model):
            settings = self.settings(name, weight, model.m)
            with torch.no_grad():
                model.get_parameter(name).normal_().mul_(weight.std).add_(weight.mean)
                model.get_parameter(name).mul_(settings.init)
            if weight.takes_multiplier:
                layer.multiplier = settings.multiplier
        for name, module in attentions(model):
            module.scale *= model.m ** self.powers(name)["attention_scale"]
        if self.style.is_tied:
            model.tied_multiplier = self.tied_multiplier(model) * self.widths[0] ** -0.5 / 2
        if self.style.head == "tied":
            model.head.multiplier = model.tied_multiplier
        return model

    def optimizers(self, model):
        groups = defaultdict(dict)
        for name, _, weight in declared(model):
            rule, settings = self.rule(weight), self.settings(name, weight, model.m)
            written = self.settings(name, weight, model.m, is_written=True)
            group = {"lr": rule.lr * settings.lr, "written_lr": rule.lr * written.lr}
            if rule.has_eps:
                group["eps"] = self.eps * settings.eps
            if rule.has_decay or self.is_decay_coupled:
                group["weight_decay"] = self.decay * settings.weight_decay
            group = groups[rule].setdefault(tuple(group.values()), group | {"params": []})
            group["params"].append(model.get_parameter(name))
        optimizers = [rule.build(list(own.values())) for rule, own in groups.items()]
        schedule = SCHEDULES[self.schedule]
        schedulers = [schedule(own) for own in optimizers] if schedule else []
        return [*([Container(optimizers)] if self.is_contained else optimizers), *schedulers]

    def check(self, **options):
        data = batches(self.style)
        if self.loop:
            options["step"] = self.loop
        elif self.style.returns_loss:
            data = [{"x": x, "targets": targets} for x, targets in data]
        else:
            options["loss"] = self.widest.loss
        models = {width: partial(self.model, width) for width in self.widths}
        options = {"optimizer": self.optimizers, "method": self.method, **options}
        return check(models, data, progress=False, device="cpu", **options)

    def wrong_settings(self):
        """By name, the errors that a fix in numbers could mend."""
        model, found = self.widest, {}
        is_written = self.loop is not None and self.loop.writes_from == 1
        for name, _, weight in declared(model):
            rule, settings = self.rule(weight), self.settings(name, weight, model.m, is_written)
            found[name] = self._harmful(weight, rule, errors(weight, rule, settings, model.m))
        for name, _ in attentions(model):
            found[name] = dict(self.powers(name))
        if self.style.is_tied:  # The table's step and init are judged as the embedding's.
            powers = [self.powers(name)["multiplier"] for name in (TIED_READOUT, TABLE)]
            found[TIED_READOUT] = {"multiplier": powers[0] - powers[1]}
        found = {
            n: {k: e for k, e in own.items() if abs(e) > TOLERANCE} for n, own in found.items()
        }
        return {name: own for name, own in found.items() if own}

    def _harmful(self, weight, rule, found):
        """Less decay and a smaller epsilon do no harm, nor under Adam does a smaller readout.

        Behind its norm, a latent whose step is half a power larger has a readout's rule. No epsilon
        shortens a step that is scaled to its weight's size.
        """
        feels_eps = rule.has_eps and not rule.follows_weight and self.eps == LARGE_EPS
        is_felt = {
            "step": weight.role != "latent" or abs(found["step"] - 0.5) > TOLERANCE,
            "eps": feels_eps and found["eps"] > 0,
            "shrinkage": rule.has_decay and self.decay > 0 and found["shrinkage"] > 0,
            "init": found["init"] > 0 or weight.role != "readout" or rule.follows_gradient,
        }
        return {key: error for key, error in found.items() if is_felt.get(key, True)}

    @property
    def has_wrong_code(self):
        """Something is wrong that no factor on a setting mends."""
        is_late = self.loop is not None and self.loop.writes_from == LATE_STEP
        misplaced = "before" in (self.style.cap, self.style.z_loss)
        return is_late or misplaced or self.schedule == "shared floor" or self.is_decay_coupled

    @property
    def is_mup(self):
        return not (self.has_wrong_code or self.wrong_settings())


def declared(model):
    """Each parameter's name, its layer, and what that declares of it."""
    for path, layer in model.named_modules():
        if isinstance(layer, Layer):
            for key, weight in layer.declared.items():
                yield f"{path}.{key}", layer, weight


def attentions(model):
    return [(name, own) for name, own in model.named_modules() if isinstance(own, Heads)]
