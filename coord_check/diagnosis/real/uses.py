"""Each use of a parameter as it was recorded: its units, and the step at which to judge it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ...._base.names import layer_of
from ...._base.roles import Role
from ...fitting.curves import Curve, Curves, Place
from ...schema.quantities import RULE
from ...schema.uses import Use, slack_of, with_ends
from ...tolerances import (
    ALIGNMENT,
    FINEST,
    GROWTH,
    HALFWAY,
    NEAR,
    SAME,
    SUMMED_ROUNDING,
    WHOLE_POWER,
)
from ..readings import read
from ..residuals import Residual, Rule, simplest


@dataclass(eq=False)
class RecordedUse:
    """The curves of one use of a parameter."""

    curves: Curves
    place: Place
    siblings: list[RecordedUse]
    """The uses of the same module's parameters, this one among them."""
    use: Use = field(init=False)
    embedding: RecordedUse | None = None
    """For a tied readout, the same tensor's use as an embedding."""
    previous: RecordedUse | None = None
    following: RecordedUse | None = None
    """The matrix that is applied before this one, and the next after any use."""

    @property
    def name(self) -> str:
        return self.place[0]

    def has(self, quantity: str) -> bool:
        return self.curves.get(quantity, self.place) is not None

    def factor(self, quantity: str) -> Curve:
        return self.curves.factor(quantity, self.place)

    def history(self, quantity: str) -> dict[int, Curve]:
        """A quantity of the parameter itself, by step."""
        return self.curves.series(quantity, (self.name, 0))

    def setting(self, quantity: str) -> Curve | None:
        """The same at the update that is judged, or at the first step if there is none."""
        return self.curves.get(quantity, (self.name, 0), self.t - 1 if self.t else None)

    @cached_property
    def is_matrix(self) -> bool:
        """Not so the gain of a weight-normalised layer, although it is part of a matrix."""
        entries = self.factor("fan_in") * self.factor("fan_out")
        share = self.curves.factor("size", (self.name, 0)) / entries
        return self.has("fan_in") and (
            self.curves.axis.adds_blocks or share.exponent > -2 * HALFWAY
        )

    @property
    def matrix(self) -> RecordedUse | None:
        """The module's first matrix. A bias has one beside it, and a norm's gain has none."""
        return next((sibling for sibling in self.siblings if sibling.is_matrix), None)

    @property
    def role(self) -> Role:
        return self.use.role

    @property
    def is_head(self) -> bool:
        return self.use.is_head

    @property
    def is_inner(self) -> bool:
        return self.use.is_inner

    @property
    def is_bottleneck(self) -> bool:
        """Its output has a fixed size, and does not only steer a gate."""
        return self.is_head or (self.is_inner and not self.has("reaches_gate"))

    @property
    def is_latent(self) -> bool:
        """Its output has a fixed size, and a norm makes that output's scale irrelevant."""
        return self.is_inner and self.has("reaches_norm") and not self.has("reaches_gate")

    @cached_property
    def rule(self) -> Rule:
        found = {quantity: self.setting(quantity) for quantity in RULE}
        return Rule.of({quantity: own.at_largest for quantity, own in found.items() if own})

    @cached_property
    def dwarfed_by(self) -> list[RecordedUse]:
        """The siblings beside whose gradient this one's could be rounding noise."""
        own, found = self.history("gradient"), []
        if own and not self.is_matrix:
            for other in self.siblings:
                theirs = other.history("gradient") or self.curves.series(
                    "layer_gradient", other.place
                )
                ratios = [own[t] / g for t, g in theirs.items() if t in own and g.is_positive]
                upper_quartiles = [np.quantile(ratio.filled(0).values, 3 / 4) for ratio in ratios]
                if ratios and max(upper_quartiles) < SUMMED_ROUNDING:
                    found.append(other)
        return found

    @cached_property
    def t(self) -> int:
        """The step that first shows an update driven by a gradient, not by decay alone; else 0."""
        updates, lrs = self.curves.series("update", self.place), self.history("lr")
        if not (gradients := self.history("gradient")):
            return next((t for t, update in updates.items() if update.is_positive), 0)
        idle = max((own.at_largest for own in self.history("idle_steps").values()), default=0)
        for t, gradient in gradients.items():
            # An expert may go without tokens in some runs, but not in all of one size.
            is_driven = (gradient.values > 0).any(0).all() and (t not in lrs or lrs[t].is_positive)
            if is_driven and t > idle and t + 1 in updates:
                return t + 1
        return 0

    @cached_property
    def units(self) -> Curve:
        """The multiplier, applied outside the layer, that belongs to it."""
        inner = self.factor("inner_multiplier")
        # At the base width a multiplier is 1, which leaves no trace.
        settled = self.factor("settled_multiplier").filled(1.0) / inner
        if self.has("settled_multiplier") and abs(settled.exponent) > SAME:
            return settled
        return self._share_of(self.factor("multiplier") / inner).tilted(self.unfollowed_multiplier)

    @cached_property
    def unfollowed_multiplier(self) -> float:
        """A readout's multiplier that only the backward signal shows, if it is a whole power."""
        if not self.is_head:
            return 0.0
        if self.curves.first_positive("layer_gradient", self.place):
            signal = self.factor("layer_gradient")
        elif gradient := self.curves.first_positive("gradient", (self.name, 0)):
            signal = gradient[1] / self.factor("layer_input")  # A watched run has only these.
        else:
            return 0.0
        exponent = (signal / self.factor("multiplier")).exponent
        return round(2 * exponent) / 2 if exponent < -WHOLE_POWER else 0.0

    def _share_of(self, scalar: Curve) -> Curve:
        """This layer's part of a scalar that stands between it and the next.

        That is all of it if the layer's output has a fixed size, unless it puts the next layer's
        init right. Otherwise it is as much as makes the output the same size at every width.
        """
        if abs(scalar.exponent) < SAME:
            return self.curves.one
        if self.has_fixed_output:
            is_wanted = self.following and self.following.calls_for(scalar.exponent)
            return self.curves.one if is_wanted else scalar
        update = self.curves.get("update", self.place, self.t)
        output = self.curves.get("layer_output", self.place)
        if (output := output if output and output.is_positive else update) is None:
            return self.curves.one
        if self.follows_fixed_output:
            output /= self.input.tilted(-self.input_multiplier)
        if abs((output * scalar).exponent) < min(abs(output.exponent), HALFWAY):
            return scalar
        share = -round(2 * output.exponent) / 2
        fits = update is not None and abs(update.exponent + share) < HALFWAY
        fits = fits and abs(output.exponent + share) < SAME
        is_part = fits and 0 < share / scalar.exponent < 1
        return self.curves.one.tilted(share if is_part else 0.0)

    @property
    def has_fixed_output(self) -> bool:
        return self.factor("output_size").exponent <= HALFWAY and not self.has_growing_head

    @property
    def follows_fixed_output(self) -> bool:
        """Its input may start small by design, since a readout's output does."""
        has_fixed_input = self.use.fan_in < HALFWAY and self.has("layer_input")
        return bool(has_fixed_input and self.previous and self.previous.is_inner)

    def calls_for(self, scalar: float) -> bool:
        """Whether this power is on the layer's input, and its weights start smaller by as much."""
        init = self.curves.get("init_rms", self.place)
        is_on_input = abs(self.factor("input_multiplier").exponent - scalar) < SAME
        if not (is_on_input and init and init.is_positive and self.follows_fixed_output):
            return False
        return abs(init.exponent + scalar) < HALFWAY

    @property
    def input_multiplier(self) -> float:
        """The exponent of the scalars on its input that are not the previous layer's."""
        traced = self.factor("input_multiplier").exponent
        if self.previous and self.follows_fixed_output:
            return 0.0 if abs(traced - self.previous.multiplier) < SAME else traced
        return traced

    @property
    def multiplier(self) -> float:
        """The exponent of all that multiplies the layer's result."""
        return (self.factor("inner_multiplier") * self.units).exponent

    @cached_property
    def input(self) -> Curve:
        """The size of the layer's input before training changes it."""
        return self.factor("layer_input")

    @property
    def output_growth(self) -> float:
        """The exponent of the layer's output at init, with the multiplier that belongs to it."""
        return (self.factor("layer_output") * self.units).exponent

    @property
    def has_growing_head(self) -> bool:
        """It makes queries or keys, and their size grows with width."""
        return self.factor("head_size").exponent > SAME

    @cached_property
    def init(self) -> Curve | None:
        """The size of the entries at init, with their multipliers; None if they are zero."""
        rms = self.curves.get("init_rms", self.place)
        return rms * self.units if rms and rms.is_positive else None

    @cached_property
    def update(self) -> Curve:
        """The effective update, less the part of its growth that earlier layers' updates cause."""
        update = self.curves.series("update", self.place)[self.t] * self._to_units
        current = self.curves.get("layer_input", self.place, self.t)
        return update * self.input / current if current and current.is_positive else update

    @cached_property
    def travel(self) -> Curve | None:
        """A matrix's mean change over the step that the optimizer's rule gives for it."""
        change, lr = self.curves.get("weight_change", self.place, self.t), self.setting("lr")
        if (
            not (change and lr and self.is_matrix and self.rule.is_entrywise)
            or self.rule.weight_power
        ):
            return None
        gradient = (self.setting("gradient") or self.curves.one) ** self.rule.gradient_power
        nominal = lr * gradient * self.factor("inner_multiplier")
        return change * self.gradient_share / nominal.tilted(self.weight_multiplier)

    @property
    def later_alignment(self) -> float:
        """The gain of a weight-normed readout scales a sum whose terms have yet to align."""
        is_gain = self.has("fan_in") and not self.is_matrix
        return (
            self.matrix.use.fan_in / 2 if is_gain and self.matrix and self.matrix.is_head else 0.0
        )

    @property
    def weight_multiplier(self) -> float:
        """The exponent of the scalars on the weight itself, which its recorded sizes include."""
        scalars = self.factor("weight_multiplier").filled(1.0)
        return self.later_alignment + simplest(scalars.exponent, SAME)

    @property
    def defies_rule(self) -> bool:
        """The weight does not move as its optimizer's rule says, as if by a factor out of sight."""
        if self.embedding:  # Few of its rows may move, but the tensor's other use shows its size.
            own, plain = (
                u.factor("init_rms") / u.factor("inner_multiplier") for u in (self, self.embedding)
            )
            scalars = self.weight_multiplier - self.embedding.weight_multiplier
            return abs((own / plain).exponent - scalars) > ALIGNMENT
        change = self.curves.get("weight_change", self.place, self.t)
        if not (change and self.travel) or self.is_in_half_precision or self.epsilon_share > NEAR:
            return False
        size = self.curves.get("init_rms", self.place) or change
        is_rounded = (change.values < SUMMED_ROUNDING * size.values).any()
        return not is_rounded and abs(self.travel.exponent) > ALIGNMENT

    @property
    def is_rewritten(self) -> bool:
        """Its change is not its optimizer's step, and is far from aligned with its input."""
        aligned = self.aligned_update
        is_unaligned = aligned is not None and (aligned / self.update).exponent > ALIGNMENT
        return is_unaligned and self.defies_rule and self.update.exponent < GROWTH

    def lr_gain(self, multiplier: float) -> Curve | None:
        """The learning rate over the one that the rule, the fans and this multiplier call for."""
        lr, rule = self.setting("lr"), self.rule
        if not (rule.is_entrywise and lr and lr.is_positive) or self.defies_rule:
            return None
        scalars = self.multiplier + self.weight_multiplier
        weight = round(2 * (self.init.exponent - scalars)) / 2 if self.init else 0.0
        weight += 2 * self.later_alignment  # A gain is the length of a row, not one of its entries.
        step = rule.gradient_power * (multiplier - self.use.fan_out) + rule.weight_power * weight
        gain = lr.tilted(step + multiplier + self.use.fan_in)
        is_rounding = abs(gain.exponent) < self.use.slack + FINEST
        return gain.tilted(-gain.exponent) if is_rounding else gain

    def as_residual(self) -> Residual:
        """What was observed of this use, with no error yet."""

        def exponent(curve: Curve | None) -> float | None:
            return curve.exponent if curve and curve.is_positive else None

        shrinkage = self.shrinkage
        decay = read(self.name, "shrinkage", self.t - 1, shrinkage, -GROWTH) if shrinkage else None
        return Residual(
            use=self.use,
            rule=self.rule,
            lr=exponent(self.setting("lr")),
            built_lr=exponent(self.curves.get("built_lr", (self.name, 0))),
            weight_decay=exponent(self.setting("weight_decay")),
            coupled_decay=exponent(self.setting("l2_decay")),
            decay_evidence=decay,
        )

    @cached_property
    def aligned_update(self) -> Curve | None:
        """The effective update if the weight's change aligned fully with the input.

        It does once the width exceeds the batch, so this has the exponent that a wide model will
        have. Muon spreads its update over all directions, and never aligns.
        """
        change = self.curves.get("weight_change", self.place, self.t)
        if change is None or not self.is_matrix or not self.rule.is_entrywise:
            return None
        # Dead units hold a narrow layer's entries still, but Adam moves none by more than the lr.
        travel = None if self.rule.is_sgd else self.travel
        if travel and 0 < travel.exponent < ALIGNMENT and not (travel.values > 1 + NEAR).any():
            change /= travel
        return change * self._to_units * self.factor("fan_in") * self.input

    @property
    def _to_units(self) -> Curve:
        return self.units * self.gradient_share

    @cached_property
    def gradient_share(self) -> Curve:
        """The part of the judged update that is not decay, where decay makes a difference."""
        share = self.curves.get("gradient_share", self.place, self.t)
        return share if share and np.nanmean(np.abs(share.values - 1)) > NEAR else self.curves.one

    @property
    def shrinkage(self) -> Curve | None:
        """The share of the weight that decay takes in a step, where there is decay."""
        lr, decay = self.setting("lr"), self.setting("weight_decay")
        if not (lr and decay and decay.is_positive):
            return None
        return lr * decay if self.rule.decay_follows_lr else decay

    @property
    def epsilon_share(self) -> float:
        """Epsilon over the typical gradient entry, in the widest model."""
        eps, gradient = self.setting("eps"), self.setting("gradient")
        return (eps / gradient).at_largest if eps and gradient else 0.0

    @property
    def is_in_half_precision(self) -> bool:
        """The weights that are stepped have no more digits than bf16 or fp16 holds."""
        rest = self.curves.get("beyond_half", self.place, self.t)
        return rest is not None and not (rest.values > 0).any()


def find_uses(curves: Curves, in_blocks: Container[str] = ()) -> list[RecordedUse]:
    """The uses in the order of the forward pass, then the parameters that were not seen in use.

    A family of ``in_blocks`` stands once in that order, but further blocks follow its members.
    """
    places = list(dict.fromkeys(curves.places("fan_out") + curves.places("update")))
    seen = {name for name, _ in places}
    moved = {place for place in places if _has_update(curves, place)}
    trained = {name for name, _ in moved}
    # A recurrence applies its weights to a first state of zeros, too.
    places = [place for place in places if place in moved or place[0] not in trained]
    modules: dict[str, list[RecordedUse]] = defaultdict(list)
    found = []
    for place in [*places, *(place for place in curves.places("size") if place[0] not in seen)]:
        found.append(RecordedUse(curves, place, siblings := modules[layer_of(place[0])]))
        siblings.append(found[-1])
    first_names: dict[object, str] = {}
    uses = [_described(own, first_names.setdefault(_identity(own), own.name)) for own in found]
    reaching = {at for at, own in enumerate(found) if own.has("reaches_output")}
    for own, use in zip(found, with_ends(uses, reaching), strict=True):
        own.use = replace(use, is_last=False) if own.name in in_blocks else use
    for before, after in pairwise(own for own in found if own.is_matrix):
        after.previous = before
    for before, after in reversed(list(pairwise(found))):
        before.following = after if after.is_matrix else after.following
    embeddings = {own.name: own for own in found if own.role is Role.INPUT}
    for own in found:
        own.embedding = embeddings.get(own.use.tied or "")
    return found


def _has_update(curves: Curves, place: Place) -> bool:
    return any(update.coverage for update in curves.series("update", place).values())


def _identity(own: RecordedUse) -> object:
    """A tied tensor may have two names, but it has one gradient."""
    place = (own.name, 0)
    has_gradient = own.curves.first_positive("gradient", place)
    return own.curves.fingerprint("gradient", place) if has_gradient else own.name


def _described(own: RecordedUse, parameter: str) -> Use:
    use = Use(name=own.name, parameter=parameter, is_matrix=own.is_matrix)
    if own.is_matrix:
        fan_in, fan_out = (own.factor(fan).exponent for fan in ("fan_in", "fan_out"))
        return replace(use, fan_in=fan_in, fan_out=fan_out, slack=slack_of([fan_in, fan_out]))
    size = own.curves.factor("size", (own.name, 0)).exponent
    return replace(use, fan_out=size, slack=slack_of([size]), is_added=own.matrix is not None)
