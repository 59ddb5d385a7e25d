"""Results of format 1, as releases 6781874 and c1c8e64 stored them, open whole and resume."""

import json
import shutil
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

from mupcheck import coord_check, transfer
from mupcheck.cli.app import app
from mupcheck.models import mlp

SWEEP = "sweep mlp widths=32,64,128 steps=20 seeds=2 sweep.values=2^-8..2^-3 sweep.extend=0"
TUNE = "tune mlp widths=32,64,128 steps=20 tune.trials=8 tune.finalists=2 tune.seeds=2"
REFIT = 1e-8  # A sweep is fitted again as it opens. CPUs and scipy's quantiles differ by this much.


@pytest.fixture
def stored(tmp_path):
    for name in ("format1.zip", "format1_exact.zip"):
        shutil.unpack_archive(Path(__file__).with_name(name), tmp_path)
    return tmp_path


def mupcheck(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def holds(new, old, rounding=0):
    """Whether a document has everything that the old one had. It may have more keys."""
    if isinstance(old, dict):
        return all(holds(new[key], old[key], rounding) for key in old if key != "format_version")
    if isinstance(old, list):
        return len(new) == len(old) and all(map(partial(holds, rounding=rounding), new, old))
    return new == (pytest.approx(old, rel=0, abs=rounding) if isinstance(old, float) else old)


@pytest.mark.parametrize("name", ["run", "compare/mup", "compare/sp", "exact", "auto"])
def test_a_check_opens_whole(stored, name):
    report = coord_check.load(stored / name)
    assert holds(report.to_dict(), json.loads((stored / name / "report.json").read_text()))
    table = pd.read_csv(stored / name / "data.csv", converters={"l1": float})
    assert report.data["l1"].tolist() == table["l1"].tolist()
    assert report.data["module"].tolist() == table["module"].fillna("").tolist()


def test_a_sweep_opens_whole(stored):
    report = transfer.load(stored / "sweep")
    document = json.loads((stored / "sweep/report.json").read_text())
    # Corrected since: SP's loss rises with width, and its drift's interval left out the fit's bias.
    old, new = document["transfers"]["sp"], report.transfers["sp"]
    assert (old.pop("wider_is_better"), new.wider_is_better) == (True, False)
    assert old["drift_interval"].pop() < new.drift_interval[1]
    assert holds([new.drift_interval[0]], old.pop("drift_interval"), REFIT)
    del old["findings"][0]["summary"]
    assert holds(report.to_dict(), document, REFIT)
    assert len(report.data) == len(list(stored.glob("sweep/runs/*.json"))) == 72
    assert len(report.curves) == len(pd.read_csv(stored / "sweep/training.csv"))


@pytest.mark.parametrize(("name", "status"), [("run", 1), ("compare", 0), ("watch", 1)])
def test_a_check_is_judged_as_it_was(stored, name, status):
    assert mupcheck("judge", stored / name).exit_code == status


@pytest.mark.parametrize("name", ["run", "compare", "sweep", "exact", "auto", "tune"])
def test_its_page_is_drawn(stored, name):
    assert mupcheck("plot", stored / name).exit_code == 0
    assert (stored / name / "report.html").is_file()


def test_a_sweep_resumes_with_no_run_repeated(stored):
    def runs():
        return {path.name: path.stat().st_mtime_ns for path in stored.glob("sweep/runs/*")}

    before, table = runs(), pd.read_csv(stored / "sweep/sweep.csv")
    verdict = json.loads((stored / "sweep/report.json").read_text())["verdict"]
    result = mupcheck(*SWEEP.split(), "--out", stored / "sweep", "--json")
    assert json.loads(result.stdout)["verdict"] == verdict
    assert runs() == before
    assert pd.read_csv(stored / "sweep/sweep.csv")[list(table)].equals(table)


@pytest.mark.parametrize("name", ["exact", "auto"])
def test_the_rows_of_a_twin_are_migrated(stored, name, tmp_path):
    def summary(report):
        found = [(own.kind, own.names, own.fixes, own.exponent) for own in report.findings]
        return report.verdict, report.method, [(*own[:3], round(own[3], 9)) for own in found]

    old = coord_check.load(stored / name)
    again = coord_check.judge(old.data)
    saved = coord_check.read_table(again.save(tmp_path / "again", figures=()))
    assert summary(old) == summary(again) == summary(coord_check.judge(saved))


def test_a_watched_run_parts_where_it_did(stored):
    (finding,) = coord_check.judge(coord_check.read_table(stored / "watch")).findings
    assert (finding.kind, finding.t) == ("widths-part", 21)


def test_a_search_opens_and_resumes_with_no_run_repeated(stored):
    document = json.loads((stored / "tune/report.json").read_text())
    assert holds(transfer.load(stored / "tune").to_dict(), document, REFIT)
    runs = {path: path.stat().st_mtime_ns for path in stored.glob("tune/runs/*")}
    result = mupcheck(*TUNE.split(), "--out", stored / "tune", "--json")
    assert json.loads(result.stdout)["verdict"] == document["verdict"]
    assert runs == {path: path.stat().st_mtime_ns for path in stored.glob("tune/runs/*")}


def test_a_target_is_built(stored):
    target = json.loads((stored / "target/target.json").read_text())
    model, optimizer = transfer.build_target(stored / "target", mlp.build)[:2]
    assert sum(p.numel() for p in model.parameters()) == target["target"]["parameters"]
    assert {g["lr"] for g in optimizer.param_groups} == {g["lr"] for g in target["groups"]}


def test_a_model_that_was_pickled_whole_keeps_its_multipliers(stored):
    saved = torch.load(stored / "whole_model.pt", weights_only=False)
    torch.testing.assert_close(saved["model"](saved["inputs"]), saved["outputs"])
