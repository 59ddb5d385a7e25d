import re
from pathlib import Path

import pytest

MANUAL = (Path(__file__).parents[2] / "docs/cli.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("run", "out json waive format"),
        ("compare", "out json waive format"),
        ("explain", "width depth experts json"),
        ("judge", "out json waive format column where"),
        ("plot", "out format column where"),
        ("forecast", "at log steps column where out json format"),
    ],
)
def test_flags(mupcheck, command, flags):
    listed = re.findall(r"^  --(\w+)", mupcheck(command, "--help").stdout, re.MULTILINE)
    assert listed == [*flags.split(), "help"]


def test_no_summary_of_a_command_is_cut_short(mupcheck):
    assert "..." not in mupcheck("--help").stdout.partition("Commands:")[2]


@pytest.mark.usefixtures("no_figures")
def test_the_manuals_own_model_examples(mupcheck):
    for name, content in re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", MANUAL, re.DOTALL):
        Path(name).write_text(content)
    Path("corpus.txt").write_text(MANUAL, encoding="utf-8")
    mupcheck("compare", "mine.yaml")
    mupcheck("run", "by_hand.yaml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain mlp model.options.depth=2.5", "depth must be a whole number, not 2.5"),
        ("explain mlp model.options.depth=-1", "depth must be a whole number, not -1"),
        ("explain gpt model.options.vocabulary=null", "must be a whole number, not None"),
        ("transfer mlp --width 128 --tokens 100.000", "--tokens takes a count"),
        ("transfer mlp --width 128 optimizer.options.betas=0.9", "cannot use optimizer.options"),
        ("transfer mlp --width 128 optimizer.options.eps=-1", "Invalid epsilon"),
    ],
)
def test_a_careless_value_is_named(mupcheck, arguments, message):
    assert message in mupcheck(*arguments.split(), status=2).stderr
    assert not Path("mupcheck-out").exists()


@pytest.mark.parametrize("command", ["explain", "transfer"])
def test_a_key_without_effect_is_named(mupcheck, command):
    keys = ["tune.width=32", "base_width=32", "optimizer={name: sgd}"]
    remarks = mupcheck(command, "mlp", *keys, "--width", 64).stderr
    assert re.findall(r"(\S+) has no effect", remarks) == ["tune.width"]
