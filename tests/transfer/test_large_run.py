"""The value and the command line that a sweep of proxies gives its target."""

import shlex

import pandas as pd
import pytest

from mupcheck.coord_check.schema.fixes import Changes
from mupcheck.transfer import judge
from mupcheck.transfer.large_run import LargeRun


def large_run(*arguments, **options):
    return LargeRun(width=512, arguments=arguments, changes=Changes(base=512), **options)


def swept(optima):
    """Parabolas in log2(lr), with their least at these powers by width."""
    rows = [
        {"width": width, "lr": 2.0**power, "loss": 2 + (power - optimum) ** 2}
        for width, optimum in optima.items()
        for power in range(-12, -5)
    ]
    report = judge(pd.DataFrame(rows))
    report.target = large_run("train", "--heads={width/64}", "--lr={lr}")
    return report


@pytest.mark.parametrize(
    ("optima", "verdict", "line"),
    [
        ({16: -9, 64: -9}, "pass", "train --heads=8 --lr=0.00195"),
        ({64: -10}, "inconclusive", "train --heads=8 --lr=0.000977"),
        ({64: -3}, "inconclusive", None),
        ({16: -7, 64: -10}, "fail", None),
    ],
)
def test_there_is_a_command_unless_the_proxies_contradict_it(optima, verdict, line):
    report = swept(optima)
    assert (report.verdict, report.to_dict()["command_line"]) == (verdict, line)
    assert (report.recommended is None) == (line is None)


def test_each_value_stays_one_argument_of_the_kind_that_was_swept():
    run = large_run("train", "{name}", "{batch}", "{scratch}/out", "{seed}", integers=("batch",))
    words = shlex.split(run.command_line({"name": "a; b", "batch": 31.7}))
    assert words == ["env", "MUPCHECK_WIDTH=512", "train", "a; b", "32", "{scratch}/out", "0"]
