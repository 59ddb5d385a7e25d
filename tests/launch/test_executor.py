"""The executor's local pool. What it does for a sweep is tested with the sweeps."""

import subprocess
import sys

import psutil
import pytest
from toy_runs import entries, pids, starts, toy, wait_until

from mupcheck.launch.executor import Executor, Resources
from mupcheck.launch.launching import Request

DRIVER = """
import sys, pathlib
from mupcheck.launch.executor import Executor, Resources
from mupcheck.launch.launching import Request
request = Request(command=sys.argv[3:], values={"width": 32, "lr": 1.0})
with Executor(pathlib.Path(sys.argv[1]), Resources(allow=[sys.argv[2]]), lasting=False) as executor:
    executor.run("job", request)
"""


def request(journal, lr, *options):
    return Request(command=toy(journal, *options), values={"width": 32, "lr": lr})


def test_no_two_runs_have_the_same_gpu(journal, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5,7")
    jobs = {"slow": request(journal, 1.0, "does=wait")}
    jobs |= {name: request(journal, lr) for name, lr in (("a", 2.0), ("b", 3.0))}
    with Executor(tmp_path / "runs", Resources(jobs=2, allow=[journal])) as executor:
        executor.submit(jobs)
        assert [attempt.name for attempt in executor.as_completed("ab")] == ["a", "b"]
    variables = [entry["variables"] for entry in entries(journal)]
    assert [own["CUDA_VISIBLE_DEVICES"] for own in variables] == ["3", "5", "5"]
    assert variables[0]["PET_MASTER_PORT"] != variables[1]["PET_MASTER_PORT"]
    assert not any(map(psutil.pid_exists, pids(journal)))  # Leaving the block ended the slow one.


def test_gpus_are_shared_out_or_refused(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    assert Resources().slots() == [[]]
    assert Resources(jobs=2, gpus=2).slots() == [["0", "1"], ["2", "3"]]
    assert Resources(jobs=5, gpus=0).slots() == [[]] * 5
    with pytest.raises(ValueError, match="need 5 GPUs, and there are 4"):
        Resources(jobs=5)


def test_a_run_that_times_out_is_tried_again(journal, tmp_path):
    resources = Resources(timeout=0.3, retries=1, allow=[journal])
    with Executor(tmp_path / "runs", resources) as executor:
        last = executor.run("job", request(journal, 1.0, "does=wait"))
    assert (last.folder.name, "timed out" in last.ending.problem) == ("2", True)


def test_a_killed_worker_takes_its_script_along_and_is_replaced(journal, tmp_path):
    with Executor(tmp_path / "runs", Resources(allow=[journal])) as executor:
        executor.submit({"job": request(journal, 1.0, "does=wait-once")})
        wait_until(lambda: executor.poll() or pids(journal))
        [script] = map(psutil.Process, pids(journal))
        worker = script.parent().parent()
        assert psutil.Process() in worker.parents()
        worker.kill()
        assert next(executor.as_completed(["job"])).ending.problem == ""
    wait_until(lambda: not script.is_running())
    assert starts(journal) == {(32, 1.0): 2}


def test_workers_that_are_not_lasting_end_with_their_executor(journal, tmp_path):
    arguments = [tmp_path / "runs", journal, *toy(journal, "does=wait")]
    with subprocess.Popen([sys.executable, "-c", DRIVER, *arguments]) as driver:
        wait_until(lambda: pids(journal))
        driver.kill()
    wait_until(lambda: not any(map(psutil.pid_exists, pids(journal))), 20)


def test_notes_go_in_and_come_out_as_a_check_needs(tmp_path):
    (tmp_path / "question").write_text("ab")
    code = (
        "import pathlib, sys, time; here = pathlib.Path(sys.argv[1]).parent;"
        "(here / 'result').write_text(2 * (here / 'follower').read_text());"
        "(here / 'done').touch(); time.sleep(60)"
    )
    job = Request(
        command=[sys.executable, "-c", code, "{scratch}"],
        values={"width": 8},
        attach="not:reached",
        given={"follower": str(tmp_path / "question")},
        wanted=["result"],
    )
    with Executor(tmp_path / "runs", Resources(retries=0), lasting=False) as executor:
        attempt = executor.run("job", job)
    assert (attempt.ending.problem, attempt.read("result")) == ("", "abab")
    assert attempt.ending.protection.kind
