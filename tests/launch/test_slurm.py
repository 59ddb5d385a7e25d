"""On a real Slurm: job arrays, a cancelled job, a killed mupcheck, and launches under srun."""

import os
import pty
import select
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import slurm_cluster
from slurm_cluster import ask, queued
from toy_runs import METRIC, entries, loss_at, mupcheck_process, pids, starts, toy, wait_until

from mupcheck.launch.executor import Executor, Resources
from mupcheck.launch.launching import Request
from mupcheck.transfer import CheckNotPassedError, Command, sweep_command

pytestmark = pytest.mark.skipif(not slurm_cluster.IS_INSTALLED, reason="needs Slurm and munge")


@pytest.fixture(scope="module", autouse=True)
def cluster():
    with pytest.MonkeyPatch.context() as monkeypatch, slurm_cluster.running(monkeypatch):
        yield


def job_of(journal, lr):
    [own] = [entry["variables"] for entry in entries(journal) if entry["arguments"][1] == str(lr)]
    return f"{own['SLURM_ARRAY_JOB_ID']}_{own['SLURM_ARRAY_TASK_ID']}"


def test_a_sweep_survives_a_cancelled_job_a_requeued_one_and_its_own_death(journal):
    cancelled, requeued, _, running, _ = values = [2.0**power for power in range(-9, -4)]
    flags = ["--widths=32", "--values=2^-9..2^-5", "--seeds=1", "--metric", METRIC, "--no-check"]
    flags += ["--slurm", "partition=main", "--slurm", "time=2", "--out=out", f"--allow={journal}"]
    arguments = toy(journal, "does=wait-once", f"at={cancelled},{requeued},{running}")
    with mupcheck_process("sweep", *flags, "--", *arguments) as process:
        wait_until(lambda: len(starts(journal)) == 5 and len(list(Path().glob("out/runs/*"))) == 2)
        ask("scancel", job_of(journal, cancelled))
        wait_until(lambda: len(list(Path().glob("out/runs/*"))) == 3)
        process.kill()
    ask("scontrol", "requeue", job_of(journal, requeued))
    assert len(queued()) >= 2

    def release():
        wait_until(lambda: len(list(Path().glob("out/runs/*"))) == 4)
        (journal / "go").touch()

    threading.Thread(target=release, daemon=True).start()
    resources = Resources(slurm={"partition": "main"}, allow=[journal])
    options = {"seeds": 1, "check": False, "figures": (), "resources": resources}
    report = sweep_command(Command(arguments, METRIC), [32], values, out="out", **options)
    assert report.data["loss"].tolist() == pytest.approx([loss_at(32, lr) for lr in values])
    assert [starts(journal)[32, lr] for lr in values] == [2, 2, 1, 1, 1]
    assert sum("SLURM_ARRAY_JOB_ID" in entry["variables"] for entry in entries(journal)) == 5
    wait_until(lambda: not queued(), 20)


def test_a_job_and_the_tasks_of_its_srun_change_no_file(journal, tmp_path):
    Path("weights.pt").write_text("a week of training")
    command, values = toy(journal, "does=overwrite"), {"width": 32, "lr": 1.0}
    jobs = {"plain": Request(command=command, values=values)}
    jobs["srun"] = Request(command=["srun", *command], values=values)
    resources = Resources(slurm={"ntasks": 2}, retries=0, allow=[journal])
    with Executor(tmp_path / "my runs", resources) as executor:
        executor.submit(jobs)
        endings = {attempt.name: attempt.ending for attempt in executor.as_completed(jobs)}
    assert Path("weights.pt").read_text() == "a week of training"
    assert starts(journal).total() == 3
    assert endings["srun"].protection.is_late
    assert str(Path("weights.pt").resolve()) in endings["srun"].problem


def test_an_option_that_slurm_refuses_is_named(journal, tmp_path):
    resources = Resources(slurm={"partition": "gpus"})
    refusal = pytest.raises(ChildProcessError, match="invalid partition")
    with Executor(tmp_path / "runs", resources) as executor, refusal:
        executor.run("job", Request(command=["true"], values={"width": 32}))


def test_a_stopped_launch_frees_the_allocation_of_its_srun(journal, tmp_path):
    job = Request(command=["srun", *toy(journal, "does=wait")], values={"width": 32, "lr": 1.0})
    with Executor(tmp_path / "runs", Resources(allow=[journal])) as executor:
        executor.submit({"job": job})
        wait_until(lambda: executor.poll() or pids(journal))
    wait_until(lambda: not queued() and not any(map(psutil.pid_exists, pids(journal))), 20)


def test_a_check_in_a_job_launches_through_srun(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    script = Path(__file__).parents[1] / "train_mlp.py"
    arguments = ["srun", sys.executable, str(script), "--width={width}", "--hidden={lr-1}"]
    resources = Resources(slurm={"ntasks": 1}, retries=0, timeout=120)
    options = {"check": {"method": "exact"}, "figures": (), "resources": resources}
    with pytest.raises(CheckNotPassedError) as raised:
        sweep_command(Command(arguments, METRIC), [32, 128], [0.5, 1, 2], out="out", **options)
    report = raised.value.report
    assert (report.verdict, report.protection.is_late) == ("fail", True)
    assert "hidden" in str(report.findings[0])


def test_a_sweep_typed_in_the_shell_of_a_step_has_one_rank():
    code = (
        "from mupcheck.launch.slurm import is_typed_in_step;"
        "print('alone' if is_typed_in_step() else 'rank', 1 + 1)"
    )
    typed = f'{sys.executable} -c "{code}"'
    terminal, its_end = pty.openpty()
    command, shown = ["srun", "-n2", "--pty", "bash", "--norc"], ""
    with subprocess.Popen(command, stdin=its_end, stdout=its_end, stderr=its_end) as shell:
        select.select([terminal], [], [], 20)  # The prompt. What is typed before it is lost.
        os.write(terminal, f"{typed}; srun --overlap -n1 {typed} < /dev/null; exit\n".encode())
        while "rank 2" not in shown and select.select([terminal], [], [], 20)[0]:
            shown += os.read(terminal, 1000).decode()
        shell.terminate()
    os.close(terminal), os.close(its_end)
    assert shown.index("alone 2") < shown.index("rank 2")
