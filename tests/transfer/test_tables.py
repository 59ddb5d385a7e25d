"""Tables as labs have them give the verdict of a clean one."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from small_sweeps import bowls

from mupcheck.transfer import judge, load

STAYS = {32: -6.3, 64: -6.2, 128: -6.4, 256: -6.3}
MOVES = {32: -5.3, 64: -6.3, 128: -7.3, 256: -8.3}


def optima(report):
    return {best.size: math.log2(best.value) for best in report.subject.optima}


def warnings(report):
    return [warning.kind for warning in report.warnings]


def at(table, width, power):
    return (table["width"] == width) & (table["lr"] == 2.0**power)


RAGGED = {
    "row dropped": lambda t: t[~(at(t, 256, -6) & (t["seed"] == 0))],
    "loss empty": lambda t: t.assign(loss=t["loss"].mask(at(t, 256, -6) & (t["seed"] == 2))),
    "value dropped": lambda t: t[~at(t, 64, -6)],
    "run repeated": lambda t: pd.concat([t, t[at(t, 64, -7) & (t["seed"] == 2)]]),
    "extra seeds near the optimum": lambda t: t[(t["seed"] == 0) | t["lr"].between(2**-7, 2**-5)],
    "a seed for each run": lambda t: t.assign(seed=range(len(t))),
    "no seeds": lambda t: t.drop(columns=["seed", "parametrization"]),
    "their name for the seed": lambda t: t.rename(columns={"seed": "config.random_seed"}),
    "shuffled": lambda t: t.sample(frac=1, random_state=0),
    "logarithms": lambda t: t.assign(log10_lr=np.log10(t["lr"])).drop(columns="lr"),
    "single precision": lambda t: t.assign(lr=t["lr"] * (1 + 1e-7 * t["seed"] * t["width"] / 32)),
    "metrics and remarks": lambda t: t.assign(
        name=[f"run{n}" for n in range(len(t))],
        host=np.random.default_rng(0).choice(["a", "b"], len(t)),
        accuracy=(1 / t["loss"]).round(2),
        heads=t["width"] // 16,
    ),
}


@pytest.mark.parametrize("change", RAGGED)
def test_a_ragged_grid_has_the_optima_of_the_full_one(change):
    """Each seed raises its losses by 0.1, which is twice the rise one octave from the optimum."""
    stays, moves = (judge(RAGGED[change](bowls(best, seeds=3))) for best in (STAYS, MOVES))
    assert optima(stays) == pytest.approx(STAYS, abs=1e-4)
    assert (stays.verdict, moves.verdict) == ("pass", "fail")


def test_with_runs_lost_at_random_the_intervals_cover_and_no_verdict_is_wrong():
    rng, covered, verdicts = np.random.default_rng(0), [], set()
    for _ in range(20):
        options = {"seeds": 3, "noise": 0.02, "skew": 0.3, "rng": rng}
        table = pd.concat([bowls(STAYS, **options), bowls(MOVES, name="sp", **options)])
        mup, sp = judge(table[rng.random(len(table)) > 0.2]).transfers.values()
        covered += [o.interval[0] < 2 ** STAYS[o.size] < o.interval[1] for o in mup.optima]
        verdicts |= {("mup", mup.verdict), ("sp", sp.verdict)}
    assert np.mean(covered) >= 0.9
    assert verdicts - {("mup", "inconclusive")} == {("mup", "pass"), ("sp", "fail")}


def test_a_random_search_is_judged():
    rng = np.random.default_rng(0)
    powers = rng.uniform(-10, -3, (4, 60))
    parts = [
        bowls({width: best}, powers=own, seeds=1, noise=0.003, rng=rng)
        for (width, best), own in zip(STAYS.items(), powers, strict=True)
    ]
    report = judge(pd.concat(parts))
    assert (report.verdict, optima(report)) == ("pass", pytest.approx(STAYS, abs=0.15))


@pytest.mark.parametrize(("loss", "verdict"), [(2.0, "pass"), (math.inf, "inconclusive")])
def test_one_run_at_the_widest_size_has_no_optimum_but_may_stop_a_pass(loss, verdict):
    report = judge(pd.concat([bowls(STAYS), bowls({1024: -6}, powers=[-6]).assign(loss=loss)[:1]]))
    assert (report.verdict, list(optima(report))) == (verdict, list(STAYS))
    assert "few-values" in warnings(report)


def test_a_second_setting_is_held_where_it_is_best():
    table = pd.concat(
        bowls({w: best - shift for w, best in STAYS.items()}).assign(decay=decay)
        for decay, shift in [(0.01, -1), (0.1, 0), (1.0, 1)]
    )
    table["loss"] += 0.05 * (np.log10(table["decay"]) + 1) ** 2
    report = judge(table)
    assert optima(report) == pytest.approx(STAYS)
    assert "decay=0.1 (widths 32, 64, 128, 256)" in report.warnings[0].summary
    assert optima(judge(table, where={"decay": "1"}))[32] == pytest.approx(-7.3)
    assert judge(table, columns={"value": "decay"}).key == "decay"


def test_runs_of_two_experiments_are_not_averaged():
    table = pd.concat([bowls(STAYS).assign(scheme="a"), bowls(MOVES).assign(scheme="b")])
    with pytest.raises(ValueError, match="--where scheme=a"):
        judge(table)
    assert judge(table, where={"scheme": "b"}).verdict == "fail"
    both = judge(table, columns={"parametrization": "scheme"}).transfers.values()
    assert [one.verdict for one in both] == ["pass", "fail"]


@pytest.mark.parametrize("wreck", [7.8, math.inf])
def test_a_best_rate_that_wrecks_the_wide_model_fails(wreck):
    losses = {128: [5, 4.1, 3.9, 3.6, 3.8, 7.5], 2048: [3.6, 3.3, 4.2, wreck, 2 * wreck, 9 * wreck]}
    report = judge(pd.DataFrame(losses, index=2.0 ** np.array([-13, -11, -10, -8, -7, -4])))
    assert report.verdict == "fail"
    assert [best.loss for best in report.subject.optima] == [3.6, 3.3]


def test_an_optimum_that_has_left_the_grid_fails():
    report = judge(bowls({32: -5, 64: -7, 128: -12}))
    assert [finding.kind for finding in report.findings] == ["optimum-drifts", "optimum-on-edge"]


def test_a_log_is_judged_by_its_last_step_and_a_short_one_is_missing():
    final = bowls(STAYS, seeds=3)
    log = pd.concat([final.assign(step=50, loss=9 - final["loss"]), final.assign(step=100)[1:]])
    report = judge(log)
    assert (optima(report), len(report.missing)) == (pytest.approx(STAYS), 1)


def test_a_trackers_export_tells_missing_runs_from_diverged_ones(tmp_path):
    table = bowls(STAYS, seeds=3).astype({"loss": object}).assign(State="finished")
    table["Name"] = [f"gpt-w{run.width}_lr{run.lr}_{run.seed}" for run in table.itertuples()]
    table.loc[[12, 13, 95], "loss"] = ["", 9.0, "NaN"]
    table.loc[13, "State"] = "crashed"
    export = table.drop(columns=["width", "lr"]).rename(columns={"loss": "val/loss"})
    export.to_csv(path := tmp_path / "export.csv")
    with pytest.raises(ValueError, match=r"seed, val/loss, State, Name.*--column loss=val/loss"):
        load(path)
    columns = {"loss": "val/loss", "width": r"Name:-w(\d+)", "lr": "Name:lr([^_]+)"}
    report = judge(path, columns=columns)
    assert (report.verdict, optima(report)) == ("pass", pytest.approx(STAYS))
    assert (len(report.missing), len(report.diverged), warnings(report)) == (2, 1, ["missing-runs"])


def test_json_lines_with_nested_keys(tmp_path):
    runs = bowls(STAYS).to_dict("records")
    lines = [{"loss": run.pop("loss"), "config": run} for run in runs]
    lines[0]["loss"], lines[-1]["loss"] = None, math.nan
    (path := tmp_path / "runs.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = judge(path, columns={"width": "config.width", "lr": "config.lr"})
    assert optima(report) == pytest.approx(STAYS)
    assert (len(report.missing), len(report.diverged)) == (1, 1)
    path.write_text(path.read_text()[:-9])
    with pytest.raises(ValueError, match=r"line 64: .* is not a whole JSON object"):
        load(path)


@pytest.mark.parametrize("style", [{}, {"sep": ";", "decimal": ","}])
def test_a_column_for_each_width(tmp_path, style):
    wide = bowls(STAYS, seeds=1).pivot_table("loss", "lr", "width")
    wide.to_csv(path := tmp_path / "wide.csv", **style)
    assert optima(load(path)) == optima(judge(wide)) == pytest.approx(STAYS)
    wide.set_axis(np.log2(wide.index.to_numpy())).to_csv(path, **style)
    with pytest.raises(ValueError, match="--column log2_lr=lr"):
        load(path)
    assert optima(judge(path, columns={"log2_lr": "lr"})) == pytest.approx(STAYS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"val/loss": "loss"}}, "'val/loss' is none of ours"),
        ({"columns": {"width": "widht"}}, "Did you mean 'width'"),
        ({"columns": {"width": "parametrization:("}}, "the pattern is wrong"),
        ({"columns": {"width": r"parametrization:\d"}}, "matches no cell, such as 'mup'"),
        ({"where": {"seed": 7}}, "No row has seed=7. There are 0, 1."),
    ],
)
def test_a_slip_in_a_flag_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        judge(bowls(STAYS), **options)


@pytest.mark.parametrize("key", ["fraction", "log2_lr", "state", "lr"])
def test_a_value_that_is_named_as_swept_is_taken_as_it_stands(key):
    table = bowls(STAYS)
    table[key] = np.log2(table.pop("lr"))
    assert judge(table, columns={"value": key}).recommended == pytest.approx(-6.3)


def test_the_rate_of_a_schedule_is_not_taken_for_the_swept_one():
    rows = [
        {"width": width, "peak": 2.0**power, "step": step, "loss": 3 + (power + 8) ** 2 + 1 / step}
        for width in (64, 256)
        for power in range(-10, -5)
        for step in range(1, 21)
    ]
    log = pd.DataFrame(rows).assign(lr=lambda log: log["peak"] * 0.9 ** log["step"])
    with pytest.raises(ValueError, match="lr changes during a run"):
        judge(log)
    assert judge(log, columns={"lr": "peak"}).recommended == pytest.approx(2**-8)
