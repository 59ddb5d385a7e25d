"""`sweep` and `tune` with a command: the flags, the check before the runs, and real torch."""

import sys
from pathlib import Path

import pandas as pd
import pytest
from toy_runs import METRIC, starts, toy
from train_sp import SCRIPT, loss_of_copies
from warm_launcher import serving

from mupcheck.launch.executor import Executor, Resources
from mupcheck.transfer import Command, load

SWEEP = ["sweep", "--widths=32,128", "--values=2^-9..2^-7", "--metric", METRIC]
TUNE = ["tune", "--width=32", "--space=lr=2^-10..2^-6", "--metric", METRIC]
TRAINER = """
import sys, time, torch
width, lr, power = int(sys.argv[1]), float(sys.argv[2]), float(sys.argv[3])
torch.manual_seed(0)
x, m = torch.randn(64, 8), width / 32
layers = [torch.nn.Linear(*size, bias=False) for size in ((8, width), (width, width), (width, 4))]
model = torch.nn.Sequential(layers[0], torch.nn.Tanh(), layers[1], torch.nn.Tanh(), layers[2])
layers[2].weight.data /= m**0.5
rates = [lr, lr * m**power, lr / m]
optimizer = torch.optim.Adam([{"params": l.parameters(), "lr": r} for l, r in zip(layers, rates)])
for step in range(10):
    loss = torch.nn.functional.cross_entropy(model(x), x[:, :4].argmax(1))
    optimizer.zero_grad(), loss.backward(), optimizer.step()
print("val loss", loss.item() + (time.time() % 1 if "noisy" in sys.argv else 0))
sys.exit()
"""


@pytest.fixture(scope="module")
def launcher():
    modules = "torch._dynamo", "torch.distributed.fsdp", "mupcheck.coord_check.capture.proxy"
    with serving(*modules) as command:
        yield command


@pytest.fixture
def trainer(launcher, mupcheck):
    Path("train.py").write_text(TRAINER)
    return [*launcher, "1", str(Path("train.py").resolve()), "{width}"]


@pytest.mark.usefixtures("no_figures")
def test_a_script_is_checked_once_and_swept_with_seeds_that_differ(mupcheck, trainer):
    flags = [*SWEEP, "--widths=32", "--extend=0", "--method=exact", "--jobs=2", "--json"]
    first = mupcheck(*flags, "--", *trainer, "{lr}", "-1", status=3)
    assert first.json["config"]["check"].startswith("PASS")
    assert "Launching" in first.stderr
    runs = pd.read_csv("mupcheck-out/script-sweep/sweep.csv")
    assert (len(runs), runs["loss"].nunique()) == (6, 6)
    again = mupcheck(*flags, "--", *trainer, "{lr}", "-1", status=3)
    assert (again.json, "Launching" in again.stderr) == (first.json, False)
    assert (
        "your own command"
        in mupcheck("transfer", "mupcheck-out/script-sweep", "--width=512", status=2).stderr
    )


@pytest.mark.usefixtures("no_figures")
def test_a_script_that_fails_its_check_is_not_tuned(mupcheck, trainer):
    result = mupcheck(*TUNE, "--method=exact", "--json", "--", *trainer, "{lr}", "0", status=1)
    assert result.json["findings"]
    assert Path("mupcheck-out/script-tune/check/report.json").is_file()
    assert not Path("mupcheck-out/script-tune/launches").exists()


@pytest.mark.usefixtures("no_figures")
def test_proxies_train_as_the_unchanged_script_does_at_the_targets_width(mupcheck, launcher):
    habits = ["adamw", "tied", "compile", "average", "reload"]
    command = [SCRIPT, "{width}", "{lr}", "{scratch}"]
    flags = ["--widths=16", "--target-width=128", "--values=2^-9,2^-7,2^-3", "--metric", METRIC]
    flags += ["--seeds=1", "--extend=0", "--method=exact", "--", *launcher, "1", *command, *habits]
    shown = mupcheck("sweep", *flags, status=3).stdout
    report = load("mupcheck-out/script-sweep")
    for run in report.data.head(2).itertuples():
        assert run.loss == pytest.approx(loss_of_copies(16, 128, run.lr, habits), rel=1e-4)
    assert "Divide the learning rate of q.weight" in shown
    assert f"{SCRIPT} 128 {report.recommended:.3g} '{{scratch}}' adamw" in report.command_line
    assert report.command_line in shown
    assert (
        report.command_line
        in mupcheck("transfer", "mupcheck-out/script-sweep", "--width=128", status=2).stderr
    )
    assert (
        "target_width: 128 -> 256"
        in mupcheck("sweep", *flags[:2], "--target-width=256", *flags[2:], status=2).stderr
    )

    with Executor(Path("ranks"), Resources(retries=0, timeout=100)) as executor:
        for wrapper in ("ddp", "fsdp"):
            ranks = Command([*launcher, "2", *command, *habits[:2], wrapper], METRIC)
            request = ranks.request({"width": 16, "lr": 2**-7}, 0, "", report.target.changes)
            loss = float(executor.run(wrapper, request).read("output").split()[-1])
            assert loss == pytest.approx(loss_of_copies(16, 128, 2**-7, habits[:2]), rel=1e-4)

        def run_with(habit):
            script = Command([*launcher, "1", *command, *habits[:2], habit], METRIC)
            place = {"width": 16, "lr": 2**-7}
            return executor.run(habit, script.request(place, 0, "", report.target.changes))

        loss = float(run_with("warm-up").read("output").split()[-1])
        assert loss == pytest.approx(loss_of_copies(16, 128, 2**-7, habits[:2]), rel=1e-4)
        assert "second model" in run_with("trial").ending.problem


@pytest.mark.usefixtures("no_figures")
def test_proxies_that_do_not_pass_are_not_tuned(mupcheck, launcher):
    command = [*launcher, "1", SCRIPT, "{width}", "{lr}", "{scratch}", "sgd", "own-clipping"]
    flags = [
        "--width=16",
        "--start=lr=0.5",
        "--space=lr=0.1..1",
        "--target-width=128",
        "--method=exact",
        "--json",
    ]
    result = mupcheck("tune", "--metric", METRIC, *flags, "--", *command, status=3)
    assert result.json["config"]["target_width"] == 128
    assert "do not pass with these changes" in result.stderr
    assert not Path("mupcheck-out/script-tune/launches").exists()


@pytest.mark.usefixtures("no_figures")
def test_fixes_are_not_carried_to_another_optimizer(mupcheck, launcher):
    command = [*launcher, "1", SCRIPT, "{width}", "0.002", "{scratch}", "{optimizer}"]
    flags = ["--width=16", "--target-width=128", "--space=optimizer=adamw,sgd", "--method=exact"]
    result = mupcheck("tune", "--metric", METRIC, *flags, "--", *command, status=2)
    assert "other parameters or optimizers" in result.stderr


def test_an_ignored_rate_is_noticed_although_no_two_runs_are_alike(mupcheck, trainer):
    arguments = ["--no-check", "--", *trainer, "0.01", "-1", "noisy", "{lr}"]
    assert "same learning rates in its optimizer" in mupcheck(*SWEEP, *arguments, status=2).stderr


def test_a_search_takes_ranges_choices_and_a_start(journal, mupcheck, no_figures):
    flags = ["--space=decay=0.1,1", "--start=lr=2^-8", "--trials=1", "--seeds=1", "--no-check"]
    arguments = ["--jobs=2", f"--allow={journal}", "--json", "--", *toy(journal, "decay={decay}")]
    found = mupcheck(*TUNE, *flags, *arguments).json
    assert found["best"] == {"lr": 2**-8, "decay": 0.1}
    assert found["importances"] == pytest.approx({"lr": 0.2, "decay": 0.01})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--key=decay", "The command has no {decay}"),
        ("--key=seed", "cannot be 'seed'"),
        ("--values=1,2", "three or more numbers"),
        ("--values=1e-4..1e-2", "Write a range as"),
        ("--values=0.1,,1", "an empty value"),
        ("--widths=32,32", "lists one twice"),
        ("--jobs=0", "`jobs` must be"),
        ("--metric=loss", "needs one group"),
        ("--no-check --method=exact", "no effect with --no-check"),
        ("--no-check --target-width=256", "needs the check"),
        ("--target-width=64", "wider than its target"),
        ("--slurm=gpu", "NAME=VALUE"),
        ("--slurm=array=0-3", "decides Slurm's array itself"),
        ("--slurm=partition=a\nreboot", "Slurm cannot take"),
        ("--jobs=2 --allow=. --metric=log.csv:loss", "at the same time"),
    ],
)
def test_a_mistake_is_named_before_any_launch(journal, mupcheck, flags, message):
    result = mupcheck(*SWEEP, *flags.split(" "), "--", *toy(journal), status=2)
    assert message in result.stderr
    assert not starts(journal)
    assert not Path("mupcheck-out").exists()


def test_a_config_takes_no_flag_of_a_command(mupcheck):
    assert "--jobs is for a command" in mupcheck("sweep", "gpt", "--jobs=2", status=2).stderr
    assert "--metric" in mupcheck(*SWEEP[:3], "--", sys.executable, status=2).stderr
