"""How the update of a family of blocks or experts reaches the residual stream.

A branch's multiplier shows in the forward pass. Gates differ from token to token, and are applied
in many ways, so they are read from the backward pass: an expert's output gets the stream's gradient
times its gate.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import groupby

from ...._base.axes import DEPTH, EXPERTS, WIDTH
from ...._base.names import is_within, matrix_of, module_of
from ...fitting.curves import Curve
from ...schema.path import Path
from ...tolerances import ALIGNMENT, GROWTH, HALFWAY
from ..residuals import simplest
from .rank import full_rank_update
from .uses import RecordedUse


@dataclass(frozen=True, kw_only=True)
class Effect:
    """What a family's updates together do to the stream. Numbers are powers of the keys.

    Attributes:
        to_stream: What turns the mean update of its members into that.
        branch: How the output of the residual branch that holds it scales.
        gates: For an expert, how its mixture's output would scale if all experts were alike.
        flatness: What was taken out of ``gates``, since only an untrained softmax causes it.
        is_last: It makes an expert's output.
        is_gated: ``branch`` was read from experts, and so includes their gates.
    """

    use: RecordedUse
    curve: Curve
    to_stream: float = 0.0
    branch: float = 0.0
    gates: float = 0.0
    flatness: float = 0.0
    is_last: bool = False
    is_gated: bool = False


def effects_of(
    judged: list[RecordedUse], uses: list[RecordedUse], path: Path
) -> tuple[list[Effect], list[RecordedUse]]:
    """The effects of ``judged``, and the experts among them that have no backward signal."""
    effects: dict[RecordedUse, Effect] = {}
    for is_expert, mixture in groupby(uses, lambda use: use.name in path.experts):
        if is_expert:
            effects |= _of_experts(list(mixture), judged, path)
    others = [use for use in judged if use.name not in path.experts]
    in_blocks = [use for use in others if use.name in path.blocks]
    layers = [use for use in in_blocks if use.is_matrix and not _is_readout(use, path)]
    last_layer = min(layers, key=lambda use: _output_scale(use, path), default=None)
    # Where a block holds only a mixture, the experts show its multiplier.
    by_experts = min((simplest(own.branch, GROWTH) for own in effects.values()), default=0.0)
    if path.experts and not (last_layer or effects):
        others = [use for use in others if use not in in_blocks]
    for use in others:
        branch = _branch(use, last_layer, path) if last_layer else by_experts
        # Every block adds its update, at the scale of its branch rather than of its own layer.
        power = path.power(DEPTH) + branch - _scale(use, path) if use in in_blocks else 0.0
        curve = _update(use, path).tilted(power)
        effects[use] = Effect(
            use=use, curve=curve, to_stream=power, branch=branch, is_gated=not last_layer
        )
    found = [effects[use] for use in judged if use in effects]
    return found, [use for use in judged if use not in effects]


def _of_experts(
    mixture: list[RecordedUse], judged: list[RecordedUse], path: Path
) -> dict[RecordedUse, Effect]:
    matrices = [use for use in mixture if use.is_matrix and use.factor("fan_in").at_largest > 1]
    signals = {use: _signal(use) for use in matrices}
    stream = _stream_signal(mixture[0])
    if stream is None or not matrices or None in signals.values():
        return {}
    first, last = matrices[0], matrices[-1]
    blocks = path.power(DEPTH) if first.name in path.blocks else 0.0
    if blocks:
        stream /= Curve(stream.sizes, first.curves.one.values * path.sizes[DEPTH])
    weights = {use: own / stream for use, own in signals.items() if own}
    size = first.curves.factor("size", (first.name, 0)).exponent - blocks - path.power(EXPERTS)
    is_bottleneck = WIDTH in path.sizes and size - first.use.fan_in < HALFWAY
    if is_bottleneck and last.use.fan_in > HALFWAY:
        return {}  # The last layer sums over the experts too, so its gradient has met no gate.
    if is_bottleneck:  # Into experts of a fixed size the gradient sums with random signs.
        share, weights = weights[last].tilted(_scale(last, path)), {last: weights[last]}
    else:
        share = weights[first] * first.factor("layer_output") / first.factor("inner_multiplier")
    flatness = _flatness(share.exponent, path)
    effects = {}
    for use in (use for use in mixture if use in judged):
        if use in weights:
            weight = weights[use] / use.factor("inner_multiplier")
        else:
            weight = share / _own_size(use, path)
        weight = weight.tilted(-flatness * (1 + use.rule.gradient_power))
        # An expert that sees fewer tokens may take a step that is smaller by the root of that.
        step = (_update(use, path) * weight).exponent - (share.exponent - flatness)
        weight = weight.tilted(min(-step, path.sparsity / 2) if step < -HALFWAY else 0.0)
        effects[use] = Effect(
            use=use,
            curve=_update(use, path) * weight,
            to_stream=weight.exponent,
            branch=share.exponent - flatness - blocks,
            gates=share.exponent - flatness,
            flatness=flatness,
            is_gated=True,
            is_last=matrix_of(use.name) == last.name,
        )
    return effects


def _flatness(gates: float, path: Path) -> float:
    """A fixed top-k holds ever less of a softmax, until training has sharpened the router."""
    return max(gates, -path.sparsity) if path.is_softmax and gates < -HALFWAY else 0.0


def _own_size(use: RecordedUse, path: Path) -> Curve:
    """The size against which an update counts. A readout's output starts small by design."""
    if use.use.fan_in > HALFWAY and WIDTH in path.sizes:
        return use.curves.one
    if use.is_matrix and use.init:
        return use.init
    return use.curves.one.tilted(_scale(use, path))


def _signal(use: RecordedUse) -> Curve | None:
    """The loss's gradient at the layer's output, summed over all entries of all its experts."""
    if (found := use.curves.first_positive("layer_gradient", use.place)) is None:
        return None
    return found[1] * use.factor("output_size") * use.factor("repeats").filled(1.0)


def _stream_signal(expert: RecordedUse) -> Curve | None:
    """The same at the output of the expert's mixture, behind any multiplier that follows it."""
    curves = expert.curves
    around = [
        place for place in curves.places("output_gradient") if is_within(expert.name, place[0])
    ]
    place = max(around, key=lambda place: len(place[0]), default=None)
    if place is None or (found := curves.first_positive("output_gradient", place)) is None:
        return None
    outputs = (own for own in curves.places("multiplier") if module_of(own[0]) == place[0])
    multiplier = curves.factor("multiplier", next(outputs, place)) if place[0] else curves.one
    return found[1] * curves.factor("output_size", place) / multiplier


def _update(use: RecordedUse, path: Path) -> Curve:
    # At one width, how well an update aligns with its input is noise.
    update = use.aligned_update or full_rank_update(use) or use.update
    if WIDTH in path.sizes and use.is_matrix and use.use.fan_in < HALFWAY:
        # Behind a layer of a fixed size, the input starts small by design.
        update = update.tilted(-min(use.input.exponent, 0.0))
    return update if _is_readout(use, path) and WIDTH in path.sizes else update / use.units


def _is_readout(use: RecordedUse, path: Path) -> bool:
    return use.is_inner or use.name in path.routers


def _branch(use: RecordedUse, last_layer: RecordedUse, path: Path) -> float:
    """How the output of the branch that holds this parameter scales with depth.

    Only a branch's last layer shows that, and a block may have several branches. A gradient takes
    its own branch's factor, so one that falls more slowly lies on a branch that is scaled less.
    """
    scale = _output_scale(last_layer, path)
    excess = _sensitivity(use, path) - _sensitivity(last_layer, path)
    if scale < 0 and excess > ALIGNMENT and use.name not in path.routers:
        return min(scale + round(2 * excess) / 2, 0.0)
    return scale


def _scale(use: RecordedUse, path: Path) -> float:
    """How the layer's own output scales at init. A readout's is taken as training makes it."""
    matrix = use if use.is_matrix else use.matrix or use
    if _is_readout(matrix, path):
        return 0.0
    if matrix.init is None:
        return matrix.factor("inner_multiplier").exponent
    return matrix.factor("init_rms").exponent + matrix.use.fan_in / 2 + _input_scale(matrix, path)


def _input_scale(matrix: RecordedUse, path: Path) -> float:
    """A branch's multiplier may come before its last layer, and through gates."""
    if WIDTH in path.sizes:
        return matrix.factor("input_multiplier").exponent
    size = matrix.input.exponent
    return simplest(size, GROWTH) if size < -HALFWAY and EXPERTS not in path.sizes else 0.0


def _output_scale(use: RecordedUse, path: Path) -> float:
    """The same, with the multipliers that follow the layer.

    A router's signal has met all those of its mixture, also any that stand on the gates.
    """
    is_router = use.has("reaches_gate") and WIDTH not in path.sizes
    if is_router and (own := _signal(use)) and (stream := _stream_signal(use)):
        return simplest((own / stream).exponent, GROWTH)
    return _scale(use, path) + (use.factor("multiplier") / use.factor("inner_multiplier")).exponent


def _sensitivity(use: RecordedUse, path: Path) -> float:
    """How the loss responds to a relative change of the parameter; NaN with no gradient."""
    gradient = use.setting("gradient")
    if gradient is None:
        return math.nan
    size = _scale(use, path) - use.factor("inner_multiplier").exponent
    if use.is_matrix:  # Its gradient has met the multipliers on its input already.
        size -= _input_scale(use, path)
    return gradient.exponent + use.factor("fan_out").exponent + size
