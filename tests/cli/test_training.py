"""What happens to the output folder when a check is cut short."""

import sys
from pathlib import Path

import pytest
from pandas.testing import assert_frame_equal

from mupcheck._base.storage.results import Result
from mupcheck.coord_check import load

pytestmark = pytest.mark.usefixtures("no_figures")

FRAGILE = """
from pathlib import Path

def build(width):
    def watch(module, inputs):
        if not inputs[0].is_meta and len(inputs[0]) == 32:
            Path(f"trained-{width}").touch()
            if width == 256 and Path("trouble").exists():
                raise ERROR
    model = plain(width)
    model.register_forward_pre_hook(watch)
    return model
"""


def trained_since_last_asked():
    marks = list(Path().glob("trained-*"))
    for mark in marks:
        mark.unlink()
    return sorted(int(mark.name.partition("-")[2]) for mark in marks)


@pytest.fixture
def interrupt(mupcheck, net):
    def interrupt(error="RuntimeError('broken')"):
        command = ["run", *net(FRAGILE.replace("ERROR", error)), "--out", "out"]
        command.insert(2, "method=statistical")  # A twin is never kept, and would train again.
        Path("trouble").touch()
        result = mupcheck(*command, status=2)
        Path("trouble").unlink()
        assert trained_since_last_asked() == [32, 64, 128, 256]
        return command, result

    return interrupt


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "SystemExit(0)"])
def test_the_same_command_goes_on_from_the_finished_widths(mupcheck, interrupt, error):
    command, result = interrupt(error)
    assert "The same command goes on" in result.stderr
    mupcheck(*command)
    assert trained_since_last_asked() == [256]
    assert not Path("out/unfinished").exists()

    resumed = load("out").data
    mupcheck(*command)
    assert trained_since_last_asked() == [32, 64, 128, 256]
    assert_frame_equal(resumed, load("out").data)


def test_an_error_in_the_model_points_to_its_line(interrupt):
    _, result = interrupt()
    assert "RuntimeError: broken" in result.stderr
    assert "raise RuntimeError('broken')" in result.stderr


def test_a_width_that_did_not_fit_can_be_replaced(mupcheck, interrupt):
    command, _ = interrupt()
    mupcheck(*command, "widths=[32,64,128,255,300]")
    assert trained_since_last_asked() == [255, 300]


@pytest.mark.parametrize("change", ["code", "optimizer.lr=0.002", "widths=[16,32,64,128,256]"])
def test_runs_of_another_model_or_base_width_are_not_reused(mupcheck, interrupt, change):
    command, _ = interrupt()
    if change == "code":
        Path("net.py").write_text(Path("net.py").read_text().replace("ReLU", "GELU"))
    result = mupcheck(*command, *[change] * (change != "code"))
    assert {32, 64, 128} < set(trained_since_last_asked())
    assert "not used" in result.stderr


def test_a_full_disk_loses_neither_the_last_result_nor_the_runs(mupcheck, net, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    command = ["run", *net(FRAGILE), "method=statistical", "--out", "out"]
    mupcheck(*command, "parametrization=sp", status=1)
    with monkeypatch.context() as patch:
        patch.setattr(Result, "_draw", full)
        assert "No space left" in mupcheck(*command, status=2).stderr
    assert load("out").verdict == "fail"
    trained_since_last_asked()
    mupcheck(*command)
    assert trained_since_last_asked() == []


def test_a_strangers_folder_is_refused_before_training(mupcheck, net):
    Path("out").mkdir()
    Path("out/data.csv").write_text("mine")
    assert "not empty" in mupcheck("run", *net(FRAGILE), "--out", "out", status=2).stderr
    assert trained_since_last_asked() == []
    assert {path.name: path.read_text() for path in Path("out").iterdir()} == {"data.csv": "mine"}


def test_a_helper_that_only_a_run_imports_is_part_of_the_model(mupcheck, net, monkeypatch):
    late = FRAGILE.replace("ERROR", "KeyboardInterrupt").replace(
        "Path(f", "import late_part; Path(f"
    )
    command = ["run", *net(late), "--out", "out"]
    monkeypatch.delitem(sys.modules, "late_part", raising=False)
    for name in ("trouble", "late_part.py"):
        Path(name).touch()
    mupcheck(*command, status=2)
    del sys.modules["late_part"]
    Path("trouble").unlink()
    Path("late_part.py").write_text("EDITED = True")
    trained_since_last_asked()
    mupcheck(*command)
    assert trained_since_last_asked() == [32, 64, 128, 256]
