"""The quick part of the fault zoo: every cause and every family. `benchmarks/` runs all of it."""

import pytest
from zoo import CASES, fixed, is_fixable

from mupcheck.coord_check.schema.quantities import MEASURED, SUPPORTING

SLOW = ("gpt", "llama", "conv", "gru", "lstm", "torch's", "opaque", "state space", "mla", "mlp, l")
QUICK = [name for name in CASES if not name.startswith(SLOW)] + [
    "mlp, large batch",
    "mlp, large epsilon",
    "mlp, loop overwrites rates later",
    "mlp, lamb with adam's rules",
    "conv",
    "conv, norm rate scaled",
    "lstm",
    "lstm, recurrent weight left out",
    "gpt, tied",
    "gpt, zero queries and readout",
    "llama, 1/d folded into queries",
    "torch's encoder layer, growing head",
]


@pytest.mark.parametrize("name", QUICK)
def test_the_verdict_the_culprit_and_the_cause(name):
    case = CASES[name]
    report = case.check(method="statistical")
    quantities = {*report.data.quantity, *(finding.quantity for finding in report.findings)}
    assert quantities <= {*MEASURED, *SUPPORTING}
    if case.culprit is None:
        assert report.verdict == "pass", report
    else:
        assert report.verdict == "fail", report
        assert case.names_culprit(report), report
        assert [finding.kind for finding in report.findings] == [case.kind], report
        if is_fixable(case):  # The exact method is the quicker, and independent of this one.
            after = fixed(case, report).check(method="exact", widths=(32, 64))
            if after.verdict == "inconclusive":
                after = fixed(case, report).check(method="statistical")
            assert after.verdict == "pass", f"{report}\n\n{after}"


@pytest.mark.parametrize("name", [n for n in CASES if is_fixable(CASES[n]) and n not in QUICK])
def test_a_fault_is_gone_once_its_fixes_are_applied(name):
    case, options = CASES[name], {"method": "exact", "widths": (32, 64)}
    report = case.check(**options)
    assert (report.verdict, bool(report.findings[0].fixes)) == ("fail", True), report
    after = fixed(case, report).check(**options)
    assert after.verdict == "pass", f"{report}\n\n{after}"
