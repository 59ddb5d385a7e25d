"""The commands of the README and the tutorial, as they are typed there."""

import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner
from warm_launcher import serving

from mupcheck.cli.app import app

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ((ROOT / name).read_text() for name in ("README.md", "docs/tutorial.md"))


def commands(page):
    """Each block that is one command of mupcheck's or of Python's, as its arguments."""
    blocks = re.findall(r"```bash\n((?:mupcheck|python) .*?)```", page, re.DOTALL)
    return [shlex.split(block.replace("\\\n", "")) for block in blocks]


def invoke(arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_the_readmes_first_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = invoke(re.search(r"pip install \. && mupcheck ([\w ]+)#", README)[1].split())
    assert result.exit_code == 0, result.output
    assert {"report.html", "compare.png"} <= {path.name for path in tmp_path.glob("*/gpt/*")}


def test_the_readme_tells_the_tutorials_story():
    assert commands(README) == commands(TUTORIAL)[:3]


@pytest.fixture
def python():
    """The word `python` of a command, for launches that find torch imported."""
    with serving("torch._dynamo", "mupcheck.coord_check.capture.proxy") as launcher:
        yield [*launcher, "1"]


def test_from_the_script_to_its_large_run(python, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = shutil.copy(ROOT / "examples/train.py", tmp_path)
    check, sweep, forecast, launch = commands(TUTORIAL)

    def launched(command):
        at = command.index("python")
        return invoke([*command[1:at], *python, script, *command[at + 2 :]])

    checked = launched(check)
    assert checked.exit_code == 1, checked.output
    for line in re.findall(r"Divide the .*", TUTORIAL)[:3]:
        assert line in checked.stdout

    swept = launched(sweep)
    printed = re.search(r"--width=512 --lr=([\d.]+)", swept.stdout)
    assert printed, swept.output
    assert 1 / 2 < float(printed[1]) / float(launch[-1].removeprefix("--lr=")) < 2
    assert {path.name for path in tmp_path.iterdir()} == {"train.py", "mupcheck-out"}

    low, high = re.search(r"95%: ([\d.]+) to ([\d.]+)", invoke(forecast[1:]).stdout).groups()
    monkeypatch.setattr(sys, "argv", launch[1:])
    runpy.run_path(script)
    assert float(low) < float(capsys.readouterr().out.split()[-1]) < float(high)
