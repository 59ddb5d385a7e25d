"""How the update of a family of blocks or experts reaches the residual stream.

A branch's multiplier shows in the forward pass. Gates differ from token to token, and are applied
in many ways, so they are read from the backward pass: an expert's output gets the stream's gradient
times its gate.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby, pairwise

from ...._base.axes import DEPTH, EXPERTS, WIDTH
from ...._base.names import is_within, matrix_of, module_of
from ...fitting.curves import Curve
from ...schema.path import Path
from ...tolerances import ALIGNMENT, GROWTH, HALFWAY, SAME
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
        is_gated: ``branch`` was read from ever more experts, and so includes how their gates scale.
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
    ends = {use: _output_scale(use, path) for use in _ends(in_blocks, path)}
    by_experts = {use: simplest(own.branch, GROWTH) for use, own in effects.items()}
    # Experts show a multiplier less plainly than a layer does, and not apart from growing gates.
    if EXPERTS not in path.sizes and min(ends.values(), default=0.0) > -HALFWAY:
        ends |= {use: scale for use, scale in by_experts.items() if effects[use].is_last}
    for use in others:
        if use not in in_blocks:
            effects[use] = Effect(use=use, curve=_update(use, path))
        elif ends or by_experts or not path.experts:
            branch = _branch(use, ends, path) if ends else min(by_experts.values(), default=0.0)
            # Every block adds its update, at the scale of its branch rather than of its own layer.
            power = _blocks(use, branch, path) + branch - _scale(use, path)
            curve = _update(use, path).tilted(power)
            effects[use] = Effect(
                use=use, curve=curve, to_stream=power, branch=branch, is_gated=not ends
            )
    found = [effects[use] for use in judged if use in effects]
    return found, [use for use in judged if use not in effects]


def _ends(in_blocks: list[RecordedUse], path: Path) -> list[RecordedUse]:
    """What may end a branch: a matrix, or the gain of a norm that reads one before any sum."""
    matrices = [use for use in in_blocks if use.is_matrix and not _is_readout(use, path)]
    return matrices + [
        use
        for before, use in pairwise(in_blocks)
        if before.has("reaches_norm") and before.matrix in matrices and use.matrix is None
    ]


def _blocks(use: RecordedUse, branch: float, path: Path) -> float:
    """The power of their number. A branch that only a few have may be scaled as if all had it."""
    is_alone = use.name in path.singles and branch > -GROWTH * path.power(DEPTH)
    return 0.0 if is_alone else path.power(DEPTH)


def _of_experts(
    mixture: list[RecordedUse], judged: list[RecordedUse], path: Path
) -> dict[RecordedUse, Effect]:
    matrices = [use for use in mixture if use.is_matrix and use.factor("fan_in").at_largest > 1]
    signals = {use: _signal(use) for use in matrices}
    stream = _stream_signal(mixture[0], path)
    if stream is None or not matrices or None in signals.values():
        return {}
    first, last = matrices[0], matrices[-1]
    blocks = path.power(DEPTH) if first.name in path.blocks else 0.0
    if blocks:
        stream /= Curve(stream.sizes, first.curves.one.values * path.sizes[DEPTH])
    weights = {use: own / stream for use, own in signals.items() if own}
    size = first.curves.factor("size", (first.name, 0)).exponent - blocks - path.power(EXPERTS)
    is_bottleneck = WIDTH in path.sizes and size - first.use.fan_in < HALFWAY
    if is_bottleneck and _sums_over_experts(last, path):
        return {}  # Its gradient has met no gate.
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
            is_gated=EXPERTS in path.sizes,
            is_last=matrix_of(use.name) == last.name,
        )
    return effects


def _sums_over_experts(last: RecordedUse, path: Path) -> bool:
    """Whether all of a block's last layers are used as one matrix, onto the stream."""
    blocks = path.sizes.get(DEPTH, (1,))[-1] if last.name in path.blocks else 1
    entries = last.curves.factor("size", (last.name, 0)).at_largest / blocks
    return entries <= last.factor("fan_in").at_largest * path.sizes[WIDTH][-1]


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


def _stream_signal(expert: RecordedUse, path: Path) -> Curve | None:
    """The same at the output of its block, or else of its mixture and the multiplier behind it."""
    curves = expert.curves
    around = [
        place for place in curves.places("output_gradient") if is_within(expert.name, place[0])
    ]
    around.sort(key=lambda place: len(place[0]))
    place = next((own for own in around if own[0] in path.blocks), around[-1] if around else None)
    if place is None or (found := curves.first_positive("output_gradient", place)) is None:
        return None
    outputs = (own for own in curves.places("multiplier") if module_of(own[0]) == place[0])
    multiplier = curves.factor("multiplier", next(outputs, place)) if place[0] else curves.one
    return found[1] * curves.factor("output_size", place) / multiplier


def _update(use: RecordedUse, path: Path) -> Curve:
    # At one width, how well an update aligns with its input is noise.
    update = use.aligned_update or full_rank_update(use) or use.update
    drift = use.input.tilted(-max(_input_scale(use), 0.0))
    if use.name in path.blocks and drift.exponent > 0:
        update /= drift  # That is judged as an output. Often only the first block's is small.
    elif WIDTH in path.sizes and use.is_matrix and use.use.fan_in < HALFWAY:
        # Behind a layer of a fixed size, the input starts small by design.
        update = update.tilted(-min(use.input.exponent, 0.0))
    return update if _is_readout(use, path) and WIDTH in path.sizes else update / use.units


def _is_readout(use: RecordedUse, path: Path) -> bool:
    return use.is_inner or use.name in path.routers


def _branch(use: RecordedUse, ends: dict[RecordedUse, float], path: Path) -> float:
    """How the output of the branch that holds this parameter scales with depth.

    Only a branch's end shows that, and a block may have several branches. A gradient takes its own
    branch's factor, so one that falls more slowly lies on a branch that is scaled less, or is that
    of a norm on the stream itself. An encoder's gradients are compared only with its own.
    """
    in_stack = [end for end in ends if use.name.startswith(end.name.partition("*")[0])]
    scale = ends[last := min(in_stack or ends, key=ends.__getitem__)]
    own, theirs = _sensitivity(use, path), _sensitivity(last, path)
    is_late = use.t > last.t  # Its gradient has passed a zero init, whose update is aligned.
    if scale >= 0 or not (own and theirs) or is_late or use.name in path.routers:
        return scale
    excess = (own / theirs).fit
    if not (excess.exponent > ALIGNMENT and excess.low > SAME):
        return scale
    return min(scale + round(2 * excess.exponent) / 2, 0.0) if use.matrix else 0.0


def _scale(use: RecordedUse, path: Path) -> float:
    """How the layer's own output scales at init. A readout's is taken as training makes it."""
    matrix = use if use.is_matrix else use.matrix or use
    if _is_readout(matrix, path):
        return 0.0
    if matrix.init is None:
        return matrix.factor("inner_multiplier").exponent
    return matrix.factor("init_rms").exponent + matrix.use.fan_in / 2 + _input_scale(matrix)


def _input_scale(matrix: RecordedUse) -> float:
    """A branch's multiplier may come before its last layer."""
    return matrix.factor("input_multiplier").exponent


def _output_scale(use: RecordedUse, path: Path) -> float:
    """The same, with the multipliers that follow the layer."""
    return _scale(use, path) + (use.factor("multiplier") / use.factor("inner_multiplier")).exponent


def _sensitivity(use: RecordedUse, path: Path) -> Curve | None:
    """How the loss responds to a relative change of the parameter."""
    gradient = use.setting("gradient")
    if gradient is None:
        return None
    size = _scale(use, path) - use.factor("inner_multiplier").exponent
    if use.is_matrix:  # Its gradient has met the multipliers on its input already.
        size -= _input_scale(use)
    return (gradient * use.factor("fan_out")).tilted(size)
