"""The table, on residuals worked out by algebra for a stack of linear layers."""

import itertools

import pytest

from mupcheck._base.axes import WIDTH
from mupcheck._base.roles import Role
from mupcheck.coord_check.diagnosis.causes import causes
from mupcheck.coord_check.diagnosis.residuals import Residual, Rule, ScaleResidual
from mupcheck.coord_check.diagnosis.wording import finding_of
from mupcheck.coord_check.schema.uses import Use

# Each layer's role and fans, and muP's exponents of its init and its multiplier.
LAYERS = {
    "embed": (Role.INPUT, 0, 1, 0, 0),
    "blocks.0.up": (Role.HIDDEN, 1, 1, -0.5, 0),
    "blocks.1.up": (Role.HIDDEN, 1, 1, -0.5, 0),
    "norm": (Role.VECTOR, 0, 1, 0, 0),
    "head": (Role.READOUT, 1, 0, 0, -1),
}
LRS = {0: [0, -1, -1, 0, 0], 1: [1, 0, 0, 1, 1]}


def findings(residuals, scales=()):
    return [finding_of(found, WIDTH) for found in causes(residuals, scales)]


def use(name, role, fan_in, fan_out, **more):
    about = {"is_matrix": role is not Role.VECTOR, "is_last": role is Role.READOUT}
    return Use(name=name, parameter=name, fan_in=fan_in, fan_out=fan_out, **about, **more)


def settings(power, changes=()):
    """muP for Adam (power 0) or SGD (1), with other values for some (name, setting)."""
    found = {}
    for (name, (*_, init, multiplier)), lr in zip(LAYERS.items(), LRS[power], strict=True):
        found |= {(name, "init"): init, (name, "multiplier"): multiplier, (name, "lr"): lr}
    return found | dict(changes)


def residuals(power, chosen):
    """The gradient goes as multiplier / fan-out, and a step adds up over the fan-in."""
    found = []
    for name, (role, fan_in, fan_out, *right) in LAYERS.items():
        init, multiplier, lr = (chosen[name, key] for key in ("init", "multiplier", "lr"))
        step = lr + power * (multiplier - fan_out) + multiplier + fan_in
        errors = {"init": init + multiplier - sum(right), "step": step}
        seen = {"multiplier": multiplier, "lr": lr, "rule": Rule(gradient_power=power)}
        found.append(Residual(use=use(name, role, fan_in, fan_out), **errors, **seen))
    return found


def fixed(chosen, found):
    chosen = dict(chosen)
    for fix in (fix for finding in found for fix in finding.fixes):
        for name in fix.names:
            chosen[name, fix.setting] += fix.exponent
    return chosen


@pytest.mark.parametrize("power", [0, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_whatever_is_wrong_with_a_layer_its_fixes_mend_it_at_once(power, name):
    right = settings(power)
    for errors in itertools.product([-1, -0.25, 0, 0.5, 1], repeat=3):
        keys = [(name, setting) for setting in ("init", "multiplier", "lr")]
        wrong = right | {key: right[key] + error for key, error in zip(keys, errors, strict=True)}
        mended = residuals(power, fixed(wrong, findings(residuals(power, wrong))))
        assert {(use.init, use.step) for use in mended} == {(0, 0)}, errors


def both(setting, value):
    return {(name, setting): value for name in ("blocks.0.up", "blocks.1.up")}


@pytest.mark.parametrize(
    ("power", "changes", "kind", "names"),
    [
        (0, both("lr", 0), "hidden-rate-unscaled", ("blocks.0.up", "blocks.1.up")),
        (0, both("lr", -0.5), "hidden-rate-half-scaled", ("blocks.0.up", "blocks.1.up")),
        (0, both("lr", -2), "hidden-rate-scaled-twice", ("blocks.0.up", "blocks.1.up")),
        (0, {("blocks.1.up", "lr"): -0.75}, "hidden-rate", ("blocks.1.up",)),
        (0, {("blocks.1.up", "lr"): 0}, "tensor-left-out", ("blocks.1.up",)),
        (0, {("norm", "lr"): -1}, "vector-rate", ("norm",)),
        (0, {("embed", "init"): -0.5}, "input-init", ("embed",)),
        (1, {("embed", "multiplier"): 0.5}, "stray-multiplier", ("embed",)),
        (1, {("head", "multiplier"): 0}, "readout-multiplier-missing", ("head",)),
        (0, {("head", "multiplier"): -2}, "readout-multiplier-doubled", ("head",)),
        (0, settings(1), "sgd-rules-under-adam", tuple(LAYERS)),
        (1, settings(0), "adam-rules-under-sgd", tuple(LAYERS)),
    ],
)
def test_one_mistake_is_one_finding(power, changes, kind, names):
    (finding,) = findings(residuals(power, settings(power, changes)))
    assert (finding.kind, finding.names) == (kind, names)


def test_standard_parametrization_gets_every_change_in_one_finding():
    changes = both("lr", 0) | both("init", 0) | {("head", "multiplier"): 0, ("head", "init"): -0.5}
    attention = ScaleResidual(module="attn", error=0.5, is_attention=True, evidence=None)
    (finding,) = findings(residuals(0, settings(0, changes)), [attention])
    assert finding.kind == "standard-parametrization"
    assert finding.advice.startswith(
        "Divide the initial values of blocks.*.up (x2) by sqrt(width/base).\n"
        "Divide the learning rate of blocks.*.up (x2) by width/base.\n"
        "Divide the output of head by width/base.\n"
        "Multiply the initial values of head by sqrt(width/base).\n"
        "Divide the attention scale of attn by sqrt(width/base)."
    )


def test_a_tied_readout_is_left_only_what_the_embeddings_fixes_do_not_mend():
    embedding = Residual(use=use("embed", Role.INPUT, 0, 1), init=-0.5, step=-1, lr=-1)
    readout = Residual(use=use("head", Role.READOUT, 1, 0, tied="embed"), init=0.5, step=0, lr=-1)
    fixes = [fix for finding in findings([embedding, readout]) for fix in finding.fixes]
    assert [(*fix.names, fix.setting, fix.exponent) for fix in fixes] == [
        ("embed", "init", 0.5),
        ("head", "multiplier", -1),
        ("embed", "lr", 1),
    ]
