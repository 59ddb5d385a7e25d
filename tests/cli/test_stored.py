import os
import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import typer

from mupcheck.cli.judge_and_plot import judge

SMALL = ["mlp", "widths=[32,64,128,256]", "steps=2", "model.options.depth=1"]


def write_mup_csv(path, exponent):
    """A table as mup writes it, in which the second layer's output goes as width ** exponent."""
    noise = random.Random(0).uniform
    rows = [
        {"width": width, "module": module, "t": t, "l1": noise(0.99, 1.01) * width**power}
        for _seed in range(3)
        for width in (64, 128, 256, 512, 1024)
        for t in (1, 2, 3)
        for module, power in [("first", 0), ("second", exponent), ("third", 0)]
    ]
    pd.DataFrame(rows).to_csv(path)


def files(folder):
    return {str(path.relative_to(folder)) for path in Path(folder).rglob("[!.]*.*")}


def test_judge_a_table_of_mups(mupcheck):
    write_mup_csv("flat.csv", 0)
    write_mup_csv("steep.csv", 1)
    mupcheck("judge", "flat.csv")
    finding = mupcheck("judge", "steep.csv", "--json", status=1).json["findings"][0]
    assert (finding["names"], finding["exponent"]) == (["second"], pytest.approx(1, abs=0.01))
    assert files(".") == {"flat.csv", "steep.csv"}


def test_plot_a_table_of_mups(mupcheck):
    write_mup_csv("steep.csv", 1)
    mupcheck("plot", "steep.csv", "--format", "pdf")
    assert Path("mupcheck-out/steep/coordinates.pdf").read_bytes().startswith(b"%PDF")


def test_a_folder_holds_one_result_and_its_figures(mupcheck):
    stored = {"data.csv", "report.json", "supplement.json"}
    pair = {f"{part}/{name}" for part in ("mup", "sp") for name in stored}
    comparison = {"comparison.json", "report.html", "compare.png", "coordinates.png"}
    mupcheck("compare", *SMALL, "--out", "out")
    assert files("out") == pair | comparison
    mupcheck("plot", "out", "--format", "svg")
    assert files("out") == pair | comparison | {"compare.svg", "coordinates.svg"}

    Path("out/notes.txt").touch()
    mupcheck("judge", "out/sp", "--out", "out", status=1)
    single = stored | {"report.html", "coordinates.png", "exponents.png"}
    assert files("out") == single | {"errors.png", "notes.txt"}


@pytest.mark.parametrize("arguments", [["--help"], ["judge", "flat.csv"]])
def test_torch_is_not_imported(tmp_path, arguments):
    write_mup_csv(tmp_path / "flat.csv", 0)
    command = [sys.executable, "-X", "importtime", "-m", "mupcheck.cli", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported
    assert not {"torch", "matplotlib"} & imported


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(("exponent", "status"), [(0, 0), (1, 1)])
def test_a_closed_pipe_is_no_error(tmp_path, monkeypatch, capsys, exponent, status, as_json):
    write_mup_csv(tmp_path / "table.csv", exponent)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        with pytest.raises(typer.Exit) as end:
            judge(tmp_path / "table.csv", as_json=as_json)
    assert (end.value.exit_code, capsys.readouterr().err) == (status, "")


@pytest.mark.usefixtures("no_figures")
def test_a_result_is_found_by_its_report_and_from_home(mupcheck, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_mup_csv("steep.csv", 1)
    mupcheck("judge", "steep.csv", "--waive", "second", "--out=~/kept")
    assert mupcheck("judge", "~/kept/report.json", "--json").json["config"] == {"waive": ["second"]}
    assert not Path("~").exists()
