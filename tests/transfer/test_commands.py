"""Sweeps and searches of a command, with real launches of a script whose losses are known."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from optuna.samplers._tpe.sampler import _split_trials
from toy_runs import METRIC, TOY, entries, loss_at, mupcheck_process, pids, starts, toy, wait_until

from mupcheck.launch.launching import ScriptError
from mupcheck.transfer import Command, Range, Resources, load, sweep_command, tune_command
from mupcheck.transfer.commands.progress import Progress
from mupcheck.transfer.tuning.study import Study

RATES = [2**-9, 2**-8, 2**-7]


def sweep(journal, arguments, metric=METRIC, sizes=(32,), values=RATES, retries=0, **options):
    resources = Resources(jobs=2, retries=retries, allow=[journal])
    given = {"seeds": 1, "check": False, "figures": (), "resources": resources, **options}
    return sweep_command(Command(arguments, metric), sizes, values, out="out", **given)


def test_the_optimum_is_found_past_the_edge_and_no_file_changes(journal, capsys):
    Path("weights.pt").write_text("a week of training")
    arguments = toy(journal, "does=overwrite", "file={scratch}/log.csv")
    values = [2**-10, 2**-9, 2**-8]
    report = sweep(journal, arguments, "{scratch}/*.csv:val_loss", [32, 128], values)
    assert Path("weights.pt").read_text() == "a week of training"
    assert (report.verdict, report.recommended) == ("pass", pytest.approx(2**-8))
    for run in report.data.itertuples():
        assert run.loss == pytest.approx(loss_at(run.width, run.lr))
    assert list(starts(journal).values()) == [1] * 8
    assert sorted({*report.curves["step"]}) == list(range(10, 101, 10))
    assert load("out").to_dict() == report.to_dict()
    assert "1 of 6 runs, about" in capsys.readouterr().err


def test_a_crash_is_missing_and_only_a_loss_that_is_not_finite_diverges(journal):
    arguments, values = toy(journal, "does=crash", "at=0.5"), [*RATES, 0.5]
    report = sweep(journal, arguments, values=values, retries=1)
    assert (report.missing["lr"].tolist(), len(report.diverged)) == ([0.5], 0)
    assert "launches" in report.warnings[0].advice
    logs = [log.read_text() for log in Path("out/launches").glob("*0_5-*/*/output")]
    assert ["out of memory" in log for log in logs] == [True, True]
    for retries in (1, 2):
        sweep(journal, arguments, values=values, retries=retries)
        assert starts(journal) == {(32, lr): 1 for lr in RATES} | {(32, 0.5): 1 + retries}


def test_a_script_that_exits_on_nan_has_diverged(journal):
    report = sweep(journal, toy(journal, "does=nan-and-exit", f"at={RATES[2]}"), retries=2)
    assert report.diverged["lr"].tolist() == RATES[2:]
    assert starts(journal).total() == 3


def test_a_wrong_metric_is_an_error_after_the_first_runs_which_are_kept(journal):
    many = [2.0**power for power in range(-20, 5)]
    with pytest.raises(ScriptError, match=r"(?s)matches nothing.*val loss 2\.25"):
        sweep(journal, toy(journal), "eval loss ([0-9.]+)", values=many, resources=alone(journal))
    assert starts(journal).total() <= 3
    sweep(journal, toy(journal))
    assert starts(journal)[32, 2**-8] == 1


def alone(journal):
    return Resources(allow=[journal])


@pytest.mark.parametrize(("name", "fixed"), [("lr", "0.01"), ("width", "32")])
def test_an_ignored_value_is_an_error_after_the_first_runs(journal, name, fixed):
    arguments = toy(journal, "unused={lr}", **{name: fixed})
    with pytest.raises(ScriptError, match=f"ignores {name}: it has the same losses"):
        sweep(journal, arguments, sizes=[32, 64], seeds=20, resources=alone(journal))
    assert starts(journal).total() <= 6
    assert not list(Path("out").glob("runs/*"))


def test_an_old_file_is_never_taken_for_the_runs_own(journal):
    Path("log.csv").write_text("step,val_loss\n1,7\n")
    with pytest.raises(ScriptError, match=r"wrote no log\.csv"):
        sweep(journal, toy(journal), "log.csv:val_loss")


def test_a_file_is_read_out_of_the_overlay_that_discards_it(journal):
    try:
        report = sweep(journal, toy(journal, "file=log.csv"), "log.csv:val_loss")
    except ScriptError as error:
        if "Refused: " not in str(error):
            raise
        pytest.skip("needs an overlay")
    assert report.data["loss"].tolist() == pytest.approx([loss_at(32, lr) for lr in RATES])
    assert not Path("log.csv").exists()


def test_a_choice_is_one_argument(journal):
    choices = ["a b; touch hit", "$(touch hit) {width}"]
    with pytest.raises(ScriptError, match="ignores name"):
        sweep(journal, toy(journal, "name={name}", lr="1"), values=choices, key="name")
    assert {entry["arguments"][-1] for entry in entries(journal)} == {f"name={c}" for c in choices}


def test_runs_of_edited_code_are_not_mixed(journal):
    shutil.copy(TOY, "train.py")
    Path("model.py").write_text("depth = 2")
    arguments = [sys.executable, "train.py", "{width}", "{lr}", "module=model"]
    sweep(journal, arguments)
    for file in map(Path, ("model.py", "train.py")):
        before = file.read_text()
        file.write_text(before + "\ndepth = 3")
        with pytest.raises(ValueError, match=f"{file} has changed"):
            sweep(journal, arguments)
        file.write_text(before)
    with pytest.raises(ValueError, match="other settings"):
        sweep(journal, [*arguments, "drift=1"])


def test_an_edit_in_mid_sweep_stops_it(journal):
    script = Path(shutil.copy(TOY, journal / "train.py"))
    arguments = ["sh", "-c", f'"$@"; echo >> {script}', "sh", *toy(journal)]
    resources = Resources(allow=[journal, shutil.which("sh")])
    with pytest.raises(ValueError, match=r"train\.py was changed while"):
        sweep(journal, arguments, files=[script], resources=resources)


def test_after_sigkill_the_same_command_repeats_no_run(journal):
    flags = ["sweep", "--widths=32", "--values=2^-9..2^-6", "--seeds=1", "--metric", METRIC]
    flags += ["--no-check", "--jobs=2", "--out=out", f"--allow={journal}"]
    arguments = toy(journal, "does=wait", f"at={2**-9}")
    with mupcheck_process(*flags, "--", *arguments) as process:
        wait_until(lambda: len(list(Path("out").glob("runs/*"))) == 3 and len(pids(journal)) == 4)
        process.kill()
    assert sum(map(psutil.pid_exists, pids(journal))) == 1
    with subprocess.Popen(["sh", "-c", f"sleep 1; touch {journal}/go"]):
        report = sweep(journal, arguments, values=[*RATES, 2**-6])
    assert list(starts(journal).values()) == [1] * 4
    assert report.data["loss"].tolist() == pytest.approx([loss_at(32, v) for v in [*RATES, 2**-6]])


def tune(journal, arguments, space, **options):
    given = {"finalists": 1, "seeds": 1, "check": False, "figures": (), **options}
    resources = Resources(jobs=2, retries=0, allow=[journal])
    return tune_command(
        Command(arguments, METRIC), 32, space, out="out", resources=resources, **given
    )


@pytest.fixture
def next_trials(monkeypatch):
    """Puts these learning rates in the place of the sampler's, from the second trial on."""

    def plan(*rates):
        ask, waiting = Study.ask, list(rates)

        def planned(study, budget):
            if waiting and 0 < study.begun() < budget:
                study._study.enqueue_trial({"lr": waiting.pop(0)})
            return ask(study, budget)

        monkeypatch.setattr(Study, "ask", planned)

    return plan


def test_a_search_stops_a_poor_trial_at_half_time(journal, monkeypatch, next_trials):
    monkeypatch.setattr("mupcheck.transfer.tuning.study._RANDOM_TRIALS", 1)
    next_trials(2**-8, 0.5)
    arguments, space = toy(journal, "seed={seed}", "does=wait", "at=0.5"), {"lr": (2**-10, 1)}
    report = tune(journal, arguments, space, trials=3, start={"lr": 2**-6})
    assert report.trials["state"].tolist() == ["complete", "complete", "pruned"]
    assert report.trials["steps"][2] in (4, 5)
    assert (report.best, report.loss) == ({"lr": 2**-8}, pytest.approx(loss_at(32, 2**-8, 1)))
    assert report.importances == {"lr": pytest.approx(0.2)}
    assert not any(map(psutil.pid_exists, pids(journal)))
    before = starts(journal)
    again = tune(journal, arguments, space, trials=3, start={"lr": 2**-6})
    assert again.to_dict() == report.to_dict()
    assert starts(journal) == before


def test_a_search_leaves_out_what_is_missing(journal):
    arguments = toy(journal, "does=crash", "at=0.5")
    report = tune(journal, arguments, {"lr": [2**-8, 0.5]}, trials=4)
    assert set(report.trials["state"]) == {"complete", "missing"}
    assert report.best == {"lr": 2**-8}
    assert "missing-runs" in [warning.kind for warning in load("out").warnings]


def test_the_trials_of_a_killed_search_keep_their_values(tmp_path):
    def study():
        return Study(tmp_path, {"lr": Range(0.001, 1)}, {"lr": 0.1}, 0, True)

    first = study()
    begun = [first.ask(20) for _ in range(16)]
    for trial in begun[1:14]:  # With these, the sampler would choose otherwise.
        first.tell(trial, 1, trial.params["lr"])
    second = study()
    second.release_unfinished(repeat=True)
    again = [second.ask(16) for _ in range(3)]
    assert [(t.user_attrs["index"], t.params) for t in again] == [
        (index, begun[index].params) for index in (0, 14, 15)
    ]


def test_the_sampler_ranks_a_trial_that_diverged_late_below_a_pruned_one():
    study = Study(None, {"lr": Range(0.001, 1)}, {"lr": 0.1}, 0, True)
    diverged, pruned = study.ask(2), study.ask(2)
    diverged.report(1.0, 80), pruned.report(5.0, 40)
    study.tell(diverged, 90, math.inf), study.prune(pruned, 40)
    [better], _ = _split_trials(study._study, list(study.finished().values()), 1)
    assert better.user_attrs["result"]["state"] == "pruned"


def test_the_time_left_goes_by_each_width():
    progress = Progress()
    progress.add(64, 60), progress.add(256, 600)
    assert progress.line(2, [64, 64, 256, 256, 512], 2, "runs") == "2 of 7 runs, about 16 min left"
    assert progress.line(6, [256], 2, "runs") == "6 of 7 runs, about 10 min left"
