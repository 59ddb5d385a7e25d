"""A sample of the generated cases. `python -m benchmarks.generated` runs a thousand."""

from types import SimpleNamespace

import pytest
from generated import Outcome, draw, score

from mupcheck.coord_check import Fix


@pytest.mark.parametrize("seed", range(8))
def test_a_generated_case_is_judged_rightly(seed):
    case = draw(seed)
    report = case.check()
    expected = Outcome.CAUGHT if case.has_wrong_code else Outcome.MENDED
    assert score(case, report) is (Outcome.PASSED if case.is_mup else expected), report


def test_a_case_is_in_mup_unless_a_fault_was_planted():
    cases = [draw(seed) for seed in range(40)]
    assert [case.is_mup for case in cases] == [not case.faults for case in cases]


def test_the_score_tells_a_right_fix_from_a_wrong_one():
    case = next(own for own in map(draw, range(99)) if own.faults == ("one_lr",))
    ((name, _, power),) = case.changes

    def outcome(verdict, *exponents):
        fixes = [Fix(names=(name,), setting="lr", exponent=own) for own in exponents]
        return score(
            case, SimpleNamespace(verdict=verdict, findings=[SimpleNamespace(fixes=fixes)])
        )

    assert outcome("fail", -power) is Outcome.MENDED
    assert outcome("fail", 0.5 - power) is Outcome.WRONG_FIX
    assert outcome("fail") is Outcome.CAUGHT
    assert outcome("pass") is Outcome.FALSE_PASS
