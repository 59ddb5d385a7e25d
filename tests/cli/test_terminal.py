import json
import subprocess
import sys

import pytest

from mupcheck.cli import terminal

NAME = "<script>[red]$x\x1b[2J\x9b\r\u202e"
SHOWN = r"<script>[red]$x\x1b[2J\x9b\r\u202e"

ODDLY_NAMED = f"""
def build(width):
    layers = zip(["a", "b", {NAME!r}, "c", "d"], plain(width))
    return nn.Sequential(__import__("collections").OrderedDict(layers))
"""

NOISY = """
import os, subprocess, sys
print("on import")

def build(width):
    print("from Python")
    print("to the original stream", file=sys.__stdout__)
    os.write(1, b"to the descriptor")
    return plain(width)
"""


@pytest.mark.usefixtures("no_figures")
def test_a_modules_name_stays_text(mupcheck, net):
    arguments = [*net(ODDLY_NAMED), "parametrization=sp"]
    results = [
        mupcheck("run", *arguments, status=1),
        mupcheck("explain", *arguments),
        mupcheck("run", "mlp", f"data.path={NAME}x", status=2),
    ]
    for result in results:
        assert SHOWN in result.output
        assert not {"\x1b", "\x9b", "\u202e"} & set(result.output)
    findings = mupcheck("judge", "mupcheck-out/mlp", "--json", status=1).json["findings"]
    assert any(f"{NAME}.weight" in finding["names"] for finding in findings)


def test_escape_codes_stay_text_on_a_colour_terminal(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    terminal.show(NAME, "bold")
    assert capsys.readouterr().out == f"\x1b[1m{SHOWN}\x1b[0m\n"


def test_json_is_alone_on_stdout_whatever_the_model_prints(net):
    command = [sys.executable, "-m", "mupcheck.cli", "run", *net(NOISY), "method=exact", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=300)
    assert json.loads(result.stdout)["verdict"] == "pass"
    for line in ("on import", "from Python", "to the original stream", "to the descriptor"):
        assert line in result.stderr
