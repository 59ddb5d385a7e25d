import json
import subprocess
import sys
from pathlib import Path

import pytest
from ladders import TARGET, WIDTHS, curve, grid, law, logs, stored_sweep, widths


def test_a_forecast_is_stored_with_its_figures_and_never_imports_torch(tmp_path):
    grid().rename(columns={"params": "N"}).to_csv(tmp_path / "runs.csv", index=False)
    code = "import sys; sys.modules['torch'] = None; from mupcheck.cli import main; main()"
    flags = "forecast runs.csv --column params=N --at params=7B,tokens=1.4e11 --json --format svg"
    command = [sys.executable, "-c", code, *flags.split()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=True)
    document, folder = json.loads(done.stdout), tmp_path / "mupcheck-out/runs-forecast"
    (one,) = document["forecasts"]
    assert one["at"] == TARGET
    assert one["interval"][0] < law(**TARGET) < one["interval"][1]
    assert json.loads((folder / "report.json").read_text()) == document
    files = {"report.json", "report.html", "loss.svg", "ladder.csv", "back_tests.csv"}
    assert {file.name for file in folder.glob("[!.]*")} == files


def test_the_status_follows_the_verdict(mupcheck, no_figures):
    logs(WIDTHS).to_csv("runs.csv")
    logs([4096]).assign(loss=5.0).to_csv("log.csv")
    widths().head(3).to_csv("few.csv")
    assert f"{curve(4096):.3f}" in mupcheck("forecast", "runs.csv", "--at", "width=4096").stdout
    failed = mupcheck("forecast", "runs.csv", "--at", "width=4096", "--log", "log.csv", status=1)
    assert "left its band at 5%" in failed.stdout
    assert "too few" in mupcheck("forecast", "few.csv", "--at", "width=4096", status=3).stdout
    assert "holds a forecast" in mupcheck("judge", "mupcheck-out/few-forecast", status=2).stderr


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("runs.csv --at 4096", "NAME=VALUE"),
        ("runs.csv --at width=4.096", "takes a count"),
        ("runs.csv --at width=1,width=2", "twice"),
        ("absent.csv --at width=4096", "no file"),
        (". --at width=4096", "holds no sweep"),
        ("runs.csv --at width=4096 --out .", "another --out"),
    ],
)
def test_bad_input_writes_nothing(mupcheck, flags, message):
    widths().to_csv("runs.csv")
    assert message in mupcheck("forecast", *flags.split(), status=2).stderr
    assert [path.name for path in Path().iterdir()] == ["runs.csv"]


def test_transfer_shows_the_forecast_from_the_runs_that_it_is_given(mupcheck):
    grid().to_csv("runs.csv")
    flags = ["gpt", "--width", 1024, "--tokens", "20B"]
    target = mupcheck("transfer", *flags, "--runs", "runs.csv", "--json").json
    expected = law(target["target"]["parameters"], 2e10)
    assert target["forecast"]["loss"] == pytest.approx(expected, rel=1e-4)
    assert mupcheck("transfer", *flags, "--json").json["forecast"] is None
    assert "--runs" in mupcheck("transfer", *flags, "--where", "a=b", status=2).stderr


def test_transfer_finds_the_sweep_of_its_own_config(mupcheck, no_figures):
    keys = ["steps=2", "seeds=1", "widths=[8,16]", "base_width=8", "data.batch_size=8"]
    mupcheck("sweep", "mlp", *keys, "sweep.values=[0.01,0.02,0.04]", "sweep.extend=0", status=3)
    folder = Path("mupcheck-out/mlp-sweep")
    config = json.loads((folder / "report.json").read_text())["config"]
    del config["steps"]
    stored_sweep(folder, 100, **config)
    flags = ["mlp", "steps=100", "data.batch_size=8", "--width", 4096]
    assert f"loss of {curve(4096) + 0.1:.3f}" in mupcheck("transfer", *flags).stdout
    longer = mupcheck("transfer", *flags, "--tokens", 8000, "--json").json
    assert longer["forecast"]["loss"] is None
    other = mupcheck("transfer", *flags, "optimizer.name=sgd", "--json")
    assert other.json["forecast"] is None
    assert "another `optimizer.name`" in other.stderr
