import errno
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import power_laws
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small_checks import adam, run

from mupcheck._base.storage.fingerprints import fingerprint, imported_sources
from mupcheck._base.storage.folders import claim, locked
from mupcheck.coord_check import Comparison, Finding, compare, judge, load
from mupcheck.coord_check import report as reports


def test_a_report_loads_back_whole(tmp_path):
    report = run(optimizer=lambda model: adam(model, hidden=0, weight_decay=0.1), config={"a": [1]})
    loaded = load(report.save(tmp_path, figures=()))
    pd.testing.assert_frame_equal(loaded.data, report.data, check_exact=True)
    assert loaded.to_dict() == report.to_dict()
    assert loaded.findings == report.findings
    document = json.loads((tmp_path / "report.json").read_text())
    assert (document["format_version"], document["config"]["a"]) == (2, [1])
    assert {"torch", "mupcheck"} <= set(document["versions"])


HOSTILE = ["=1+1", "'=1", "<script>", "$x$", " a ", "NaN", "007", 'a,"b"\n', "@x", "-1", ""]
NAMES = st.sampled_from(HOSTILE) | st.text(st.characters(exclude_categories=["Cs"]), max_size=8)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.dictionaries(NAMES, st.floats(), min_size=1, max_size=4))
def test_any_names_and_numbers_load_back_unchanged(values):
    data = power_laws.frame(dict.fromkeys(values, 0.0), steps=(1,), widths=(8,))
    data["l1"] = [values[name] for name in data.module]
    number = next(iter(values.values()))
    finding = Finding(kind="k", summary="", advice="", names=tuple(values), exponent=number)
    with tempfile.TemporaryDirectory() as folder:
        loaded = load(power_laws.report(data=data, findings=[finding]).save(folder, figures=()))
    pd.testing.assert_frame_equal(loaded.data, data, check_exact=True)
    assert loaded.findings[0].names == tuple(values)
    assert loaded.findings[0].exponent == number or math.isnan(number)


def test_a_folder_that_is_not_ours_is_never_written_to(tmp_path):
    (tmp_path / "data.csv").write_text("precious")
    with pytest.raises(FileExistsError, match="holds no mupcheck results"):
        power_laws.report().save(tmp_path, figures=())
    assert [path.read_text() for path in tmp_path.iterdir()] == ["precious"]


def test_a_sweeps_folder_is_not_taken_for_a_check(tmp_path):
    (claim(tmp_path) / "sweep.csv").touch()
    with pytest.raises(FileExistsError, match="holds a sweep"):
        power_laws.report().save(tmp_path, figures=())
    assert not (tmp_path / "report.json").exists()


def test_a_full_disk_leaves_the_earlier_result_as_it_was(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    power_laws.report().save(tmp_path, figures=())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(reports, "write_document", full)
    with pytest.raises(OSError, match="No space"):
        power_laws.report(faults={"first.weight": 1.0}).save(tmp_path, figures=())
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"format_version": 2', '"format_version": 3'), "upgrade"),
        (lambda text: text.replace('"pass"', '"fine"'), "is damaged"),
        (lambda text: text[:40], "not valid JSON"),
        (lambda text: "[" * 10**5, "not valid JSON"),
    ],
)
def test_a_report_that_cannot_be_read_says_why(tmp_path, change, message):
    path = power_laws.report().save(tmp_path, figures=()) / "report.json"
    path.write_text(change(path.read_text()))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_loading_and_judging_do_not_import_torch(tmp_path):
    judge(power_laws.frame({"a": 1.0})).save(tmp_path, figures=())
    code = (
        "import sys; from mupcheck.coord_check import judge, load;"
        "judge(load(sys.argv[1]).data); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], timeout=120).returncode == 0


def test_nothing_of_an_earlier_result_survives(tmp_path):
    passed, failed = (judge(power_laws.frame({"a": power})) for power in (0.0, 1.0))
    compare(passed, failed).save(tmp_path, figures=())
    for name in ("report.html", "compare.svg", "mup/report.html", "notes.png"):
        (tmp_path / name).write_text("PASS")
    with pytest.raises(FileExistsError, match="half of a comparison"):
        failed.save(tmp_path / "mup", figures=())
    failed.save(tmp_path, figures=())
    left = {path.name for path in tmp_path.rglob("[!.]*")}
    assert left == {"data.csv", "report.json", "notes.png"}


def test_only_the_holder_of_a_folders_lock_saves_there(tmp_path):
    report = power_laws.report()
    with locked(tmp_path, "check"), ThreadPoolExecutor() as other:
        with pytest.raises(BlockingIOError, match="Another check is writing"):
            other.submit(report.save, tmp_path, figures=()).result()
        report.save(tmp_path, figures=())
    assert load(tmp_path).verdict == report.verdict


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("pass fail", "pass"),
        ("pass pass", "inconclusive"),
        ("pass inconclusive", "inconclusive"),
        ("fail fail", "fail"),
    ],
)
def test_a_comparison_passes_only_beside_a_failing_control(verdicts, expected, tmp_path):
    reports = [power_laws.report() for _ in range(2)]
    reports[0].verdict, reports[1].verdict = verdicts.split()
    saved = compare(*reports).save(tmp_path, figures=())
    assert json.loads((saved / "comparison.json").read_text())["verdict"] == expected
    assert Comparison.load(saved).verdict == expected


def test_a_fingerprint_follows_a_files_content_to_its_end(tmp_path):
    with (path := tmp_path / "tokens.bin").open("wb") as file:
        file.truncate(3 * 2**20)
    before = fingerprint(path)
    path.touch()
    assert fingerprint(path) == before
    path.write_bytes(path.read_bytes()[:-1] + b"1")
    assert fingerprint(path) != before


def test_packages_of_another_environment_are_not_the_users_code(tmp_path, monkeypatch):
    files = {"theirs": tmp_path / "site-packages/theirs.py", "mine": tmp_path / "project/mine.py"}
    for name, file in files.items():
        file.parent.mkdir()
        file.touch()
        monkeypatch.syspath_prepend(file.parent)
        spec = importlib.util.find_spec(name)
        monkeypatch.setitem(sys.modules, name, importlib.util.module_from_spec(spec))
    assert imported_sources(files) == {files["mine"]: tmp_path / "project"}
