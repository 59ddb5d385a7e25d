import re
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from small_sweeps import bowls
from typer.testing import CliRunner

from mupcheck.cli.app import app
from mupcheck.cli.sweep import configs_of, values_of
from mupcheck.configs.loader import load_config
from mupcheck.plots import sweep_reports

TINY = ["widths=16,32", "steps=3", "seeds=1", "sweep.validation_batches=1", "sweep.extend=0"]
MLP = ["sweep", "mlp", *TINY, "sweep.values=2^-7..2^-5", "--out", "out"]
TEXT = [*TINY, "data.sequence_length=8", "sweep.parametrizations=mup", "--out", "out"]


@pytest.fixture
def _undrawn(monkeypatch):
    monkeypatch.setattr(sweep_reports, "write_sweep", lambda *_, **__: None)


def table(name="sweep.csv"):
    return pd.read_csv(Path("out", name))


def test_mup_transfers_and_sp_does_not(mupcheck):
    grid = ["widths=32,96,256", "steps=8", "sweep.values=2^-8..2^-2", "seeds=3"]
    light = ["model.options.depth=1", "sweep.validation_batches=2", "data.batch_size=128"]
    report = mupcheck("sweep", "mlp", *grid, *light, "--json").json
    assert [one["verdict"] for one in report["transfers"].values()] == ["pass", "fail"]
    folder = Path("mupcheck-out/mlp-sweep")
    assert (folder / "sweep.csv").read_text().startswith("parametrization,width,lr,seed,loss\n")
    assert (folder / "report.html").read_text().count("data:image/png") == 2
    assert (
        f"Use lr={report['recommended']:.3g} with base_width=32."
        in mupcheck("judge", folder).stdout
    )

    by_hand = ["mlp", *grid, *light, f"optimizer.lr={report['recommended']}"]
    targets = [mupcheck("transfer", *s, "--width=1024", "--json").json for s in ([folder], by_hand)]
    for part in ("base", "target", "groups", "multipliers"):
        assert targets[0][part] == targets[1][part]

    sp = pd.read_csv(folder / "sweep.csv").query("parametrization == 'sp'")
    sp.to_csv("sp.csv", index=False)
    assert "does not transfer" in mupcheck("judge", "sp.csv", status=1).stdout
    (folder / "training.csv").unlink()
    mupcheck("plot", folder, "--format", "svg")
    assert [path.name for path in folder.glob("*.svg")] == ["sweep.svg"]


@pytest.mark.usefixtures("_undrawn")
def test_the_same_command_resumes_and_another_is_refused(mupcheck):
    source = "from torch.nn.functional import cross_entropy as loss\n"
    Path("mine.py").write_text(source)
    command = [*MLP, "loss=mine.py:loss"]
    first = mupcheck(*command, status=3).stdout
    stamps = {path: path.stat().st_mtime_ns for path in Path("out/runs").iterdir()}
    assert mupcheck(*command, status=3).stdout == first
    assert "recommends no value" in mupcheck("transfer", "out", "--width=64", status=2).stderr
    mupcheck(*command, "widths=16,32,48", "sweep.checkpoint_every=1", status=3)
    assert stamps == {path: path.stat().st_mtime_ns for path in stamps}
    assert len(table()) == 18
    assert "steps: 3 -> 4" in mupcheck(*command, "steps=4", status=2).stderr
    assert "base_width: 16 -> 8" in mupcheck(*command, "widths=8,16", status=2).stderr
    Path("mine.py").write_text(source.replace("cross_entropy", "multi_margin_loss"))
    assert "digest of your code" in mupcheck(*command, status=2).stderr


@pytest.mark.parametrize(
    ("key", "values"),
    [
        ("optimizer.weight_decay", "0,1,10"),
        ("data.batch_size", "2^1..2^3"),
        ("optimizer.name", "sgd,adamw,muon"),
        ("engine.clip", "[null,1e-9]"),
        ("sweep.schedule", "constant,cosine"),
        ("model.options.bias", "true,false"),
    ],
)
@pytest.mark.usefixtures("_undrawn")
def test_any_key_can_be_swept(key, values, mupcheck):
    changes = [f"sweep.key={key}", f"sweep.values={values}", "sweep.parametrizations=mup"]
    report = mupcheck(*MLP, *changes, "sweep.warmup=2", "--json", status=3).json
    assert table().columns[2] == key
    assert table()["loss"].is_unique
    assert mupcheck("judge", "out", "--json", status=3).json == report


@pytest.mark.usefixtures("_undrawn")
def test_depth_beside_its_control(mupcheck):
    options = ["depths=1,2", "steps=2", "sweep.values=2^-7..2^-5", "sweep.validation_batches=0"]
    mupcheck("sweep", "depth", *options, "sweep.extend=0", "--out", "out", status=3)
    losses = table().pivot(index=["depth", "lr"], columns="parametrization", values="loss")
    assert (losses["completep"] == losses["mup"]).tolist() == [True] * 3 + [False] * 3


@pytest.mark.usefixtures("_undrawn")
def test_an_epoch_takes_each_window_of_a_file_once(mupcheck):
    Path("corpus.txt").write_text("".join(map(chr, range(33, 123))))
    seen = "seen = open('seen', 'a', 1)\ndef loss(output, target):\n"
    seen += "    print(*target.flatten().tolist(), file=seen)\n    return output.square().mean()\n"
    Path("spy.py").write_text(seen)
    changes = ["data.path=corpus.txt", "data.batch_size=5", "loss=spy.py:loss", "sweep.epochs=2"]
    changes += ["sweep.validation_batches=0", "sweep.values=2^-7..2^-5"]
    mupcheck("sweep", "gpt", *(word for word in TEXT if word != "steps=3"), *changes, status=3)
    tokens = list(map(int, Path("seen").read_text().split()))
    assert sorted(tokens[:80]) == sorted(tokens[80:160]) == list(range(34, 114))
    assert tokens[:80] != tokens[80:160]
    assert tokens == tokens[:160] * 6


@pytest.mark.usefixtures("_undrawn")
def test_distilling_from_a_teacher_with_child_tuning(mupcheck):
    Path("teacher.py").write_text("import torch\ndef load(): return torch.nn.Embedding(256, 256)")
    changes = ["loss=kl", "teacher=teacher.py:load", "data.padding=32", "probes=child_tuning"]
    key = ["sweep.key=probe_options.child_tuning.reserve_p", "sweep.values=0.05,0.1,0.2"]
    report = mupcheck(
        "sweep", "gpt", *TEXT, *changes, *key, "base_width=16", "--json", status=3
    ).json
    first = table("training.csv").query("step == 1")
    # From a flat guess, the KL to logits of unit variance is about 1/2.
    assert first["loss"].between(0.4, 0.9).all()
    assert first["perplexity"].between(200, 400).all()
    assert report["kept"]["head.weight"].keys() == {"16", "32"}
    assert table()["loss"].is_unique


def test_the_editor_under_a_sweep(mupcheck):
    small = ["model.options.target_steps=5", "steps=12", "optimizer.lr=0.01", "loss=kl"]
    key = ["sweep.key=model.options.penalty", "sweep.values=0,1,100"]
    report = mupcheck("sweep", "editor", *TEXT, *small, *key, "--json", status=3).json
    last = table("training.csv").query("split == 'validation' and width == 32")
    free, *penalised = last["l1"]
    assert max(penalised) < free / 3
    assert last["l0"].between(0, 1).all()
    edits = pd.DataFrame(report["maps"]["edits"]["32"])
    assert edits.shape == (3, 4)
    assert edits.mean().mean() == pytest.approx(last.loc[last["loss"].idxmin(), "l1"])
    assert Path("out/edits.png").is_file()


@pytest.mark.usefixtures("no_figures")
def test_the_editor_under_a_check(mupcheck):
    small = ["model.options.target_steps=5", "data.sequence_length=16", "widths=16,32,64,128"]
    report = mupcheck("run", "editor", *small, "steps=3", "--json").json
    frozen = [name for exemption in report["exemptions"] for name in exemption["names"]]
    assert frozen
    assert all(name.startswith("target") for name in frozen)


def sweep_into(folder):
    with mock.patch.object(sweep_reports, "write_sweep"):
        return CliRunner().invoke(app, [*MLP[:-1], folder]).stdout


@pytest.mark.usefixtures("_undrawn")
def test_two_ranks_share_out_the_grid(mupcheck, two_ranks):
    alone, folder = mupcheck(*MLP, status=3).stdout, str(Path("shared").resolve())
    first, second = two_ranks(sweep_into, folder)
    assert (first.replace(folder, "out"), second) == (alone, "")
    assert Path("shared/sweep.csv").read_text() == Path("out/sweep.csv").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ("sweep.key=optimiser.lr", "Did you mean optimizer.lr"),
        ("sweep.key=widths", "no setting of a single run"),
        ("sweep.key=engine.clip sweep.values=[]", "Say which values"),
        ("sweep.values=0.1,-1,2", "optimizer.lr=-1 from sweep.values"),
        ("sweep.values=1e-3..1e-1", r"Write a range as 2\^-10"),
        ("sweep.values=0.1,0.2", "three or more"),
        ("optimizer.lr=0.1", "is swept"),
        ("fix_data=false", "no effect on a sweep"),
        ("probes=fisher", "no probe but child_tuning"),
        ("sweep.epochs=1", "steps or sweep.epochs, not both"),
        ("sweep.warmup=3", "below the run's 3"),
        ("sweep.parametrizations=mup,mpu", "Did you mean mup"),
        ("loss=kl", "needs a teacher"),
        ("teacher=a.py:b", "Set loss=kl"),
        ("loss=mse data.padding=0", "needs the loss cross_entropy"),
        ("model.name=editor", "reads text"),
        ("sweep.key=loss sweep.values=mse,l1", "cannot be ranked"),
        ("sweep.key=engine.accumulation sweep.values=1,2,3", "a multiple of 3"),
        ("sweep.parametrizations=mup parametrization=ntk", "ntk would not be trained"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(changes, message, mupcheck):
    assert re.search(message, mupcheck(*MLP, *changes.split(), status=2).stderr)
    assert not Path("out").exists()


def test_endless_data_have_no_epochs(mupcheck):
    assert "no epochs" in mupcheck("sweep", "mlp", "sweep.epochs=1", status=2).stderr


def test_a_check_refuses_a_sweeps_key(mupcheck):
    assert "Write steps." in mupcheck("run", "mlp", "sweep.steps=3", status=2).stderr


@pytest.mark.usefixtures("_undrawn")
def test_a_check_leaves_a_sweeps_folder_alone(mupcheck):
    mupcheck(*MLP, "sweep.parametrizations=mup", status=3)
    before = Path("out/report.json").read_text()
    refusal = mupcheck("run", "mlp", "--out", "out", status=2).stderr
    assert "holds a sweep" in refusal
    assert "Checking" not in refusal
    assert Path("out/report.json").read_text() == before


@pytest.mark.parametrize("column", ["width", "loss"])
def test_judge_names_the_flag_for_a_column_that_a_sweeps_table_lacks(column, mupcheck):
    table = bowls({32: -6, 128: -6}).rename(columns={column: f"my/{column}"})
    table.to_csv("table.csv", index=False)
    assert f"--column {column}=my/{column}" in mupcheck("judge", "table.csv", status=2).stderr
    mupcheck("judge", "table.csv", "--column", f"{column}=my/{column}")


def test_a_later_layer_beats_an_earlier_one_and_a_check_keeps_its_own_keys(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("preset: gpt\nsteps: 3\nseeds: 4\nsweep: {epochs: 2, seeds: 5}")
    check, sweep = load_config(path), load_config(path, for_sweep=True)
    assert (check.seeds, check.data.batch_size) == (4, 4)
    assert (sweep.seeds, sweep.data.batch_size, sweep.sweep.epochs) == (5, 8, 2)
    typed = load_config(path, ["steps=7", "seeds=6", "sweep.schedule=constant"], for_sweep=True)
    assert (typed.steps, typed.seeds, typed.sweep.epochs, typed.sweep.warmup) == (7, 6, None, None)


@pytest.mark.parametrize(
    ("changes", "names", "values"),
    [
        ([], ["mup", "sp"], [2**power for power in range(-10, -3)]),
        (["parametrization=sp", "optimizer.lr=8"], ["sp"], [2**power for power in range(7)]),
        (
            ["control.optimizer.name=sgd", "sweep.values=10^-1..10^1"],
            ["mup", "control"],
            [0.1, 1, 10],
        ),
        (
            ["sweep.parametrizations=ntk,mup", "sweep.values=[1e-3, 2^-1]"],
            ["ntk", "mup"],
            [1e-3, 0.5],
        ),
    ],
)
def test_the_grid_of_a_config(changes, names, values):
    config = load_config("mlp", changes, for_sweep=True)
    assert (list(configs_of(config)), values_of(config)) == (names, values)


@pytest.mark.usefixtures("_undrawn")
@pytest.mark.parametrize(
    ("sizes", "axis", "steps", "factors"),
    [
        ("sweep.batch_sizes=8,32", "batch_size", [8, 2], [1, 2]),
        ("sweep.tokens=2^9,2^11", "tokens", [8, 32], [1, 0.5]),
    ],
)
def test_along_a_runs_size_the_steps_and_the_rule_follow(mupcheck, sizes, axis, steps, factors):
    short = [
        "widths=16",
        "base_width=16",
        "steps=8",
        "data.sequence_length=8",
        "sweep.schedule=constant",
    ]
    grid = [sizes, "sweep.values=2^-7..2^-5", "sweep.rules=completed_p,none", "sweep.extend=0"]
    betas = "optimizer.options.betas=[0.95,0.99]"
    mupcheck(
        "sweep", "gpt", *short, *grid, betas, "sweep.validation_batches=1", "--out", "out", status=3
    )
    runs = table("training.csv").query("lr == 2**-7").groupby(["parametrization", axis])
    assert runs["step"].max().tolist() == steps * 2
    assert (runs["rate"].max() * 2**7).tolist() == pytest.approx([*factors, 1, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep.batch_sizes=32,1024 steps=64 sweep.rules=sde", "outside [0, 1)"),
        ("sweep.batch_sizes=32,4096", "0.781 steps"),
        ("sweep.batch_sizes=32,64 widths=32,64", "Give one width"),
        ("sweep.batch_sizes=32,64 sweep.rules=root", "sweep.rules cannot be 'root'"),
        ("sweep.rules=none", "needs sweep.batch_sizes"),
        ("axis=tokens", "set sweep.batch_sizes or sweep.tokens"),
    ],
)
def test_a_sweep_along_a_run_refuses_bad_input_before_it_trains(mupcheck, arguments, message):
    assert message in mupcheck("sweep", "mlp", *arguments.split(), status=2).stderr
    assert not Path("mupcheck-out").exists()
