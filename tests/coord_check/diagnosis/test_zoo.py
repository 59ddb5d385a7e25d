"""The real models on part of the fault zoo: every cause and every family.

The twin meets all of it in `exact/test_stacks.py`, and `benchmarks/` runs all under every method.
"""

import pytest
from zoo import CASES, fixed, is_fixable

from mupcheck.coord_check.schema.quantities import MEASURED, SUPPORTING

CORRECT = [
    *("mlp", "mlp, sgd", "mlp, adamw with warm-up", "mlp, no multiplier", "mlp, large batch"),
    *("mlp, hidden multipliers", "mlp, zero readout, sgd", "mlp, partly frozen", "mlp, muon"),
    *("raw parameters", "conv", "lstm", "gpt, tied", "gpt, zero queries and readout", "experts"),
    *("llama, 1/d folded into queries", "mixer", "mup package", "weight norm"),
]
FAULTY = [
    *("mlp, sp", "mlp, hidden rate half scaled", "mlp, hidden rate scaled twice"),
    *("mlp, no readout multiplier, sgd", "mlp, multiplier doubled after the head"),
    *("mlp, multiplier and readout rate", "mlp, readout init too small, sgd", "mlp, large epsilon"),
    *("mlp, constant hidden init", "mlp, adam's rules under sgd", "mlp, sgd's rules under adam"),
    *("mlp, loop overwrites rates later", "mlp, a quarter power too slow"),
    *("mlp, muon with adam's rules", "mlp, lamb with adam's rules", "conv, norm rate scaled"),
    *("lstm, recurrent weight left out", "torch's encoder layer, growing head"),
    *("mixer, branch scaled by 1/width", "weight norm, rate unscaled"),
]


def judged(case):
    report = case.check(method="statistical")
    quantities = {*report.data.quantity, *(finding.quantity for finding in report.findings)}
    assert quantities <= {*MEASURED, *SUPPORTING}
    return report


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_model_passes(name):
    report = judged(CASES[name])
    assert report.verdict == "pass", report


@pytest.mark.parametrize("name", FAULTY)
def test_the_culprit_the_cause_and_the_fix(name):
    report = judged(case := CASES[name])
    assert report.verdict == "fail", report
    assert case.names_culprit(report), report
    assert [finding.kind for finding in report.findings] == [case.kind], report
    if is_fixable(case):  # The exact method is the quicker, and independent of this one.
        after = fixed(case, report).check(method="exact", widths=(32, 64))
        if after.verdict == "inconclusive":
            after = fixed(case, report).check(method="statistical")
        assert after.verdict == "pass", f"{report}\n\n{after}"
