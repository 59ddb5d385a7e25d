import json
import math
import subprocess
import sys

import pandas as pd
import pytest
from small_sweeps import bowls

from mupcheck.transfer import build_target, judge, load

OPTIMA = {32: -6.3, 64: -6.2, 128: -6.4}


@pytest.fixture
def saved(tmp_path):
    table = pd.concat([bowls(OPTIMA), bowls(OPTIMA, name="=SP()")])
    table.iloc[-2:, -1] = [math.nan, math.inf]
    report = judge(table, base=64, tolerance=0.3)
    report.config, report.maps = {"steps": 3}, {"edits": {"32": [[0.0, 1.0]]}}
    report.save(tmp_path, figures=())
    return report


def test_a_report_reads_back_as_it_was(saved, tmp_path):
    assert load(tmp_path).to_dict() == json.loads((tmp_path / "report.json").read_text())
    assert load(tmp_path).data.equals(saved.data)
    lines = (tmp_path / "sweep.csv").read_text().splitlines()
    assert (lines[0], lines[-1]) == ("parametrization,width,lr,seed,loss", "'=SP(),128,0.125,1,inf")
    assert lines[-2] == "'=SP(),128,0.125,0,"


def test_a_table_that_a_spreadsheet_saved_gives_the_same_losses(saved, tmp_path):
    text = (tmp_path / "sweep.csv").read_text().replace(",", ";").replace(".", ",")
    text = "My sweep\n\n" + text.replace("width;lr", "Width;LR")
    (tmp_path / "again.csv").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert load(tmp_path / "again.csv").data.equals(saved.data)


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("sweep.csv", "0.125", "O.125", "line 16: lr is 'O.125'"),
        ("report.json", '"format_version": 2', '"format_version": 3', "upgrade mupcheck"),
        ("report.json", '"maps"', '"paths"', "is damaged"),
    ],
)
@pytest.mark.usefixtures("saved")
def test_a_damaged_file_is_named(name, old, new, message, tmp_path):
    (tmp_path / name).write_text((tmp_path / name).read_text().replace(old, new, 1))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


@pytest.mark.usefixtures("saved")
def test_loading_imports_no_torch(tmp_path):
    code = f"import sys, mupcheck.transfer as t; t.load({str(tmp_path)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "mupcheck.transfer.verdict" in modules
    assert "torch" not in modules


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"width": 4', '"width": 4.0', "width must be a whole number, not 4.0"),
        ("1e-08", '"1e-08"', "eps must be 0 or more"),
        ("0.95", "95", "betas must be a list of numbers below 1"),
        ('["*"]', '"*"', "patterns must be a list"),
        ("weight_decay", "weight-decay", "adamw takes no weight-decay"),
        ('"mlp"', '"MLP"', "'MLP', which is not ours"),
    ],
)
def test_a_slip_in_an_edited_target_is_named(old, new, message, tmp_path):
    group = {"patterns": ["*"], "optimizer": "adamw", "init_std": None, "lr": 0.1}
    group |= {"weight_decay": 0.5, "eps": 1e-8, "betas": [0.9, 0.95]}
    size = {"width": 4, "depth": None, "parameters": 33 * 4 + 2 * 5 * 4 + 5 * 10}
    document = {"format_version": 2, "kind": "target", "model": {"name": "mlp"}, "target": size}
    text = json.dumps(document | {"groups": [group], "multipliers": []})
    (tmp_path / "target.json").write_text(text)
    assert build_target(tmp_path)[1].param_groups[0]["weight_decay"] == 0.5
    (tmp_path / "target.json").write_text(text.replace(old, new))
    with pytest.raises(ValueError, match=message):
        build_target(tmp_path)
