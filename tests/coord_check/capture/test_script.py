"""`mupcheck script` on a script of our own, through real and warm launchers."""

import json
import multiprocessing
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from shutil import which

import pandas as pd
import psutil
import pytest
import torch
import torch.nn.functional as F
from train_mlp import LR, Net, examples, groups
from typer.testing import CliRunner
from warm_launcher import free_port, serving

from mupcheck._base.storage.results import Result
from mupcheck.cli.app import app
from mupcheck.coord_check import check, load
from mupcheck.coord_check.capture import Script
from mupcheck.coord_check.runs.task import Task

HERE = Path(__file__).parents[2]
SCRIPT, WIDTHS = str(HERE / "train_mlp.py"), (32, 64, 128)
KEYS = ["t", "quantity", "module", "call"]


@pytest.fixture(scope="module")
def warm():
    """``warm(*arguments, ranks=1)`` is a command that runs the script."""
    modules = "torch._dynamo", "torch.distributed.fsdp", "mupcheck.coord_check.capture.inside"
    with serving(*modules) as launcher:
        yield lambda *arguments, ranks=1, script=SCRIPT: [*launcher, str(ranks), script, *arguments]


def recorded(script, size, seed):
    return script.train(size, Task(script.recording(seed, 3))).listener.rows


def checked(widths=WIDTHS, hidden=-1, **options):
    """What `check` makes of the script's model, optimizer and batches."""
    return check(
        {width: partial(Net, width) for width in widths},
        list(zip(*(part.split(32) for part in examples()), strict=True)),
        optimizer=lambda model: torch.optim.Adam(groups(model, hidden), lr=LR),
        loss=F.cross_entropy,
        **{"fix_data": False, "progress": False, "device": "cpu", **options},
    )


@pytest.fixture(scope="module")
def expected():
    return checked([64], seeds=1, steps=4, method="statistical").data


def assert_as_checked(rows, expected):
    chosen = "t < 4 and quantity in ('activation', 'update', 'gradient', 'lr')"
    frames = [frame.query(chosen) for frame in (pd.DataFrame(rows), expected)]
    ours, theirs = (frame.set_index(KEYS)["l1"].sort_index() for frame in frames)
    pd.testing.assert_series_equal(ours, theirs, rtol=2e-3, check_index_type=False)


def record(command, size=64, seed=0, **options):
    return recorded(Script(command=command, **{"timeout": 120, **options}), size, seed)


def invoke(command, *options):
    return CliRunner().invoke(app, ["script", *map(str, options), "--", *command])


@pytest.mark.parametrize(
    ("hidden", "habits", "status"),
    [(-1, ["warmup", "shuffle", "workers"], 0), (0, ["snapshots"], 1)],
)
def test_the_verdict_is_that_of_check(warm, tmp_path, monkeypatch, hidden, habits, status):
    monkeypatch.setattr(Result, "_draw", lambda *_: None)
    command = warm(*habits, "--width={width}", f"--hidden={hidden}")
    result = invoke(command, "--widths=32,64,128", "--seeds=1", "--out", tmp_path, "--json")
    assert result.exit_code == status, result.output
    ours, theirs = load(tmp_path), checked(hidden=hidden)
    assert json.loads(result.stdout)["verdict"] == ours.verdict == theirs.verdict
    assert ours.method == theirs.method == "exact"
    assert [(f.kind, f.names) for f in ours.findings] == [
        (f.kind, f.names) for f in theirs.findings
    ]
    # One for each width and seed, two for the twin, and two more to try a fix.
    assert result.stderr.count("Launching") == len(WIDTHS) + 2 + 2 * len(ours.findings)
    assert not list(tmp_path.glob(".mupcheck-launch*"))
    # The warm launcher's workers are out of reach, as srun's are.
    assert json.loads(result.stdout)["protection"]["kind"] == ours.protection.kind != "overlay"
    assert str(ours.protection) in str(ours)


@pytest.mark.parametrize(
    "habits",
    ["evaluation teacher accumulation optimizers compile", "closure", "scaler", "scaler fused"],
)
def test_habits_leave_the_rows_as_they_are(warm, expected, habits):
    assert_as_checked(record(warm(*habits.split())), expected)


def test_a_step_that_only_makes_the_optimizers_state_is_no_update(warm, expected):
    # Adam counts that step in its bias correction, so only the first forward pass is the same.
    ours, theirs = pd.DataFrame(record(warm("state"))), expected
    chosen = "t == 1 and quantity in ('activation', 'gradient', 'lr')"
    assert_as_checked(ours.query(chosen), theirs.query(chosen))


def test_modules_that_nothing_holds_together_are_one_model(warm, expected):
    chosen = "t == 3 and quantity == 'update'"
    ours = pd.DataFrame(record(warm("parts"))).query(chosen)
    assert ours["l1"].tolist() == pytest.approx(expected.query(chosen)["l1"].tolist(), rel=2e-3)
    assert ours["module"].is_unique


def test_seeds_change_the_init_and_widths_share_their_batches(warm):
    def at_init(rows, quantity):
        first = pd.DataFrame(rows).query("module == 'stem.weight' and quantity == @quantity")
        return first["l1"].tolist()

    narrow, wide, other = (record(warm("shuffle"), *run) for run in [(32, 0), (64, 0), (32, 1)])
    assert at_init(narrow, "layer_input") == at_init(wide, "layer_input")
    assert len(set(at_init(narrow, "layer_input"))) == 3
    assert at_init(narrow, "init_rms") != at_init(other, "init_rms")


@pytest.mark.parametrize("habits", [[], ["fsdp", "evaluation"]])
def test_two_ranks(warm, expected, habits):
    assert_as_checked(record(warm(*habits, ranks=2)), expected)
    command = warm(*habits, "--hidden=-0.5", ranks=2)
    (finding,) = Script(command=command).check([32, 128], method="exact").findings
    assert (finding.names, finding.exponent) == (("hidden.weight",), pytest.approx(0.5, abs=0.01))


def like_a_stack(warm, how, ranks=1):
    command = warm(how, "{width}", ranks=ranks, script=str(HERE / "train_like_stacks.py"))
    return Script(command=command, timeout=120)


def test_a_model_that_is_traced_and_drawn_after_its_optimizer_is_built(warm):
    report = like_a_stack(warm, "traced_and_drawn_late").check([32, 128], method="exact")
    assert report.verdict == "pass", report


def test_updates_are_those_of_the_masters(warm):
    rows = pd.DataFrame(recorded(like_a_stack(warm, "masters"), 64, 0)).query("t == 2")
    lrs, updates = (rows[rows.quantity == own].set_index("module").l1 for own in ("lr", "update"))
    assert lrs["hidden.weight"] == pytest.approx(LR / 2)
    assert updates["stem.bias"] == pytest.approx(LR, rel=1e-3)  # Adam's first step, unrounded.


def test_ranks_that_hold_plain_slices(warm):
    report = like_a_stack(warm, "slices", ranks=2).check([32, 128], method="exact")
    assert report.verdict == "pass", report


@pytest.mark.parametrize(
    ("how", "ranks", "message"),
    [
        ("copies", 1, "set each as its parameter's `main_param`"),
        ("pieces_of_masters", 1, "Leave out --use-distributed-optimizer"),
        ("graph", 1, "CUDA graph"),
        ("stages", 2, "A pipeline's ranks"),
        ("stages_by_hand", 2, "A pipeline's ranks"),
    ],
)
def test_what_cannot_be_read_is_refused_at_the_first_launch(warm, how, ranks, message):
    with pytest.raises(ChildProcessError, match=message):
        like_a_stack(warm, how, ranks).check([32, 128], method="exact")


def test_two_nodes_each_get_all_rows(expected):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [Script(command=[*torchrun, f"--node-rank={n}", SCRIPT], timeout=300) for n in (0, 1)]
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda node: recorded(node, 64, 0), nodes)
    assert_as_checked(first, expected)
    assert first == second
    assert [node.has_rank_zero for node in nodes] == [True, False]


def is_gone(pid):
    return not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_script_has_no_last_words_and_no_process_is_left(tmp_path, expected):
    command = f"cd {HERE} && {sys.executable} -m train_mlp --folder {tmp_path}; touch {tmp_path}/up"
    assert_as_checked(record(["sh", "-c", command], allow=[tmp_path, which("sh")]), expected)
    assert all(is_gone(int(pid)) for pid in (tmp_path / "pids").read_text().split())
    assert {path.name for path in tmp_path.iterdir()} == {"pids", "init.pt"}


def test_processes_and_folders_go_when_ours_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    pid = tmp_path / "pid"
    script = Script(
        command=["sh", "-c", f"(sleep 600 & echo $! > {pid}.new; mv {pid}.new {pid}); sleep 600"],
        allow=[tmp_path, which("sh")],
    )
    ours = multiprocessing.get_context("fork").Process(target=recorded, args=(script, 64, 0))
    ours.start()
    wait_until(pid.exists)
    orphan = int(pid.read_text())
    assert not is_gone(orphan)
    ours.kill()
    wait_until(lambda: is_gone(orphan) and list(tmp_path.iterdir()) == [pid])


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_the_outputs_in_eval_mode_are_recorded_as_check_does(warm):
    rows = pd.DataFrame(record(warm())).query("quantity == 'eval_activation'")
    assert set(rows["t"]) == {3}
    assert set(rows["module"]) == {"", "stem", "hidden", "head"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ["--resume=missing.pt"],
            r"exit status 1\. FileNotFoundError[\s\S]*last output[\s\S]*in main",
        ),
        (["--steps=0"], "ended too early: it built an optimizer, but never ran"),
        (["--steps=2"], "took only 2 optimizer steps"),
        (["--steps=0", "tracker"], "tracking: False"),
        (["eval-mode"], r"Call model\.train\(\)"),
        (["eval-mode", "closure"], r"Call model\.train\(\)"),
        (["--width=48"], "same model as at width 32, so it ignores the width"),
    ],
)
def test_a_script_that_cannot_be_checked_gets_an_error(warm, arguments, message):
    with pytest.raises(ChildProcessError, match=message):
        Script(command=warm(*arguments)).check(WIDTHS, seeds=1)


def test_resuming_is_refused(warm, tmp_path):
    torch.save(Net(64).state_dict(), tmp_path / "model.pt")
    with pytest.raises(ChildProcessError, match=r"resumes from .*model\.pt"):
        record(warm(f"--resume={tmp_path / 'model.pt'}"))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sh", "-c", "echo waiting; sleep 600"], r"timed out after 2 s[\s\S]*waiting"),
        (["no-such-program"], "No such file"),
        ([sys.executable, "-c", "pass"], "never imported torch"),
    ],
)
def test_commands_that_never_train(command, message):
    with pytest.raises(ChildProcessError, match=message):
        record(command, timeout=2 if "timed" in message else 60)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the process's memory map")
def test_a_python_that_drops_our_path_is_stopped():
    with pytest.raises(ChildProcessError, match="instead of replacing it"):
        record(["env", "PYTHONPATH=.", sys.executable, SCRIPT, "hang"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "Give --widths"),
        ("--widths 32,x", "whole numbers"),
        ("--widths 32,64", "at least three"),
        ("--widths 32,32,128", "once"),
        ("--widths 32,64,128 --steps 1", "steps"),
        ("--widths 32,64 --method exact --seeds 2", "no seeds"),
        ("--widths 32,64,128 --allow no-such-folder", "Create it first"),
        ("--widths 32,64,128 --protection none", "one of overlay, landlock, audit"),
        ("--widths 32,64,128", "Cannot fill in {widht}"),
    ],
)
def test_bad_arguments(tmp_path, options, message):
    result = invoke(["true", "{widht}"], *options.split(), "--out", tmp_path)
    assert (result.exit_code, message in result.output) == (2, True), result.output
