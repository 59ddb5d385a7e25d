import json
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mupcheck._base.storage.results import Result
from mupcheck.cli.app import app


@pytest.fixture
def mupcheck(tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def invoke(*arguments, status=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        if "--json" in arguments and status != 2:
            result.json = json.loads(result.stdout)
        return result

    return invoke


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing takes longer than these small checks do, and has tests of its own."""
    monkeypatch.setattr(Result, "_draw", lambda *_: None)


@pytest.fixture
def net(mupcheck):
    """Writes a user's model file: a plain MLP, and then the given lines."""

    def write(more=""):
        Path("net.py").write_text(PLAIN + more)
        return ["mlp", "widths=[32,64,128,256]", "steps=3", "model.factory=net.py:build"]

    return write


PLAIN = """
import torch
from torch import nn

def plain(width):
    hidden = nn.Linear(width, width)
    return nn.Sequential(nn.Linear(32, width), nn.ReLU(), hidden, nn.ReLU(), nn.Linear(width, 10))

build = plain
"""
