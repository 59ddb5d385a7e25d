"""A report beside the truth. Fixes are verified here, not by mupcheck's own trial."""

from dataclasses import replace
from enum import Enum

import torch

from .case import TABLE, TIED_READOUT, attentions, declared
from .loops import Loop
from .network import batches


class Outcome(Enum):
    PASSED = "passed"
    MENDED = "caught and mended"
    CAUGHT = "caught"  # Some of what is wrong has no fix in numbers, or got none.
    INCONCLUSIVE = "inconclusive"
    FALSE_PASS = "false pass"
    FALSE_ALARM = "false alarm"
    WRONG_FIX = "wrong fix"

    @property
    def is_wrong(self):
        return self in (Outcome.FALSE_PASS, Outcome.FALSE_ALARM, Outcome.WRONG_FIX)


def score(case, report):
    """A fix is wrong if anything that it names is not in muP once all fixes are applied."""
    if report.verdict == "inconclusive":
        return Outcome.INCONCLUSIVE
    if report.verdict == "pass":
        # Two faults can cancel, as when both shrink a stream that only norms read.
        is_right = case.is_mup or (not case.has_wrong_code and _trains_as_without_faults(case))
        return Outcome.PASSED if is_right else Outcome.FALSE_PASS
    if case.is_mup:
        return Outcome.FALSE_ALARM
    changes = changes_of(case, report)
    fixed, named = case.changed(changes), {name for name, _, _ in changes}
    known = {name for name, _, _ in declared(case.widest)} | {TIED_READOUT}
    known |= {name for name, _ in attentions(case.widest)}
    if not named <= known:
        return Outcome.WRONG_FIX
    left = set(fixed.wrong_settings())
    if left and _trains_as_without_faults(fixed):
        left = set()
    if left & named or left - case.wrong_settings().keys():
        return Outcome.WRONG_FIX
    return Outcome.CAUGHT if left or fixed.has_wrong_code else Outcome.MENDED


def _trains_as_without_faults(fixed):
    """A factor may be taken out at another place of a product than where it was put in."""
    slow = [n for n, own in fixed.wrong_settings().items() if own.keys() & {"eps", "shrinkage"}]
    if not all(_is_removed(fixed, name) for name in slow):
        return False  # A few steps would not show those.
    plain = replace(fixed, eps=1e-12, decay=0.0, schedule="constant")
    own, right = _effects(plain), _effects(replace(plain, changes=(), loop=None))
    allowed = 0.1 * right.abs().amax(0) + 1e-5 * right.abs().max()
    return bool(((own - right).abs() <= allowed).all())


def _is_removed(case, name):
    """Whether this tensor has no effect on the loss, as a bias that batch norm removes has none."""
    torch.manual_seed(0)
    model = case.model(case.widths[0])
    for tensor in model.parameters():
        tensor.data.normal_(std=0.3)  # Or a zero init would hide it.
    model(*batches(case.style, 1)[0]).backward()
    largest = max(own.grad.abs().max() for own in model.parameters())
    return bool(model.get_parameter(name).grad.abs().max() < 1e-6 * largest)


def _effects(case):
    """What each tensor's first steps take off the loss, which no rescaling of a tensor changes."""
    torch.manual_seed(0)
    model = case.model(case.widths[-1])
    optimizers, found = case.optimizers(model), []
    loop = Loop(writes_from=case.loop and case.loop.writes_from)
    for batch in batches(case.style, 3):
        before = [own.detach().clone() for own in model.parameters()]
        gradients = torch.autograd.grad(model(*batch), list(model.parameters()))
        loop(model, optimizers, batch)
        steps = zip(gradients, before, model.parameters(), strict=True)
        found.append([float((own * (old - new.detach())).sum()) for own, old, new in steps])
    return torch.tensor(found)


def changes_of(case, report):
    """The report's fixes, followed to the letter."""
    fixes = [fix for finding in report.findings for fix in finding.fixes]
    return [
        (own, fix.setting, fix.exponent)
        for fix in fixes
        for name in fix.names
        for own in _meant(case, name, fix)
    ]


def _meant(case, name, fix):
    """A tied table has one init and one group, but a multiplier for each use."""
    if fix.setting == "multiplier" and name in dict(attentions(case.widest)):
        return [f"{name}.out.weight"]
    if not case.style.is_tied or name not in (TABLE, TIED_READOUT):
        return [name]
    if fix.setting != "multiplier":
        return [TABLE]
    if case.style.head == "tied":
        return [name]
    return {"embedding": [TABLE], "readout": [TIED_READOUT], "": [TABLE, TIED_READOUT]}[fix.use]
