"""Forecasts from tables that known laws generate."""

import json
import math

import numpy as np
import pandas as pd
import pytest
from ladders import TARGET, WIDTHS, curve, grid, law, logs, stored_sweep, swept, widths

from mupcheck.transfer import forecast
from mupcheck.transfer.forecasting.laws import LossLaw, fit_loss, fit_setting


def kinds(findings):
    return [finding.kind for finding in findings]


def holds(interval, value):
    return interval[0] <= value <= interval[1]


def test_an_exact_law_is_recovered_at_each_target_in_order():
    targets = [TARGET, {"tokens": 1e12, "params": 1e9}]
    report = forecast(grid(), targets)
    assert report.verdict == "pass"
    for one, at in zip(report.forecasts, targets, strict=True):
        assert one.at == at
        assert one.loss == pytest.approx(law(**at), rel=1e-4)
        assert holds(one.interval, law(**at))
    assert report.forecasts[0].extrapolation == pytest.approx({"params": 21.875, "tokens": 5.46875})
    additive = report.to_dict()["fits"]["loss"]["laws"][0]
    assert additive["exponents"] == pytest.approx([0.35, 0.37], rel=1e-3)


def test_the_gradient_of_a_coupled_law_agrees_with_differences():
    def made(v):
        return LossLaw(floor=v[0], factors=np.exp(v[1:3]), exponents=v[3:5], coupling=v[5])

    point, sizes = np.array([1.5, 1, 2, 0.3, 0.4, 0.6]), np.array([[10.0, 200], [500, 30]])
    steps = 1e-6 * np.eye(6)
    slopes = [np.log(made(point + h)(sizes) / made(point - h)(sizes)) / 2e-6 for h in steps]
    np.testing.assert_allclose(made(point).gradient(sizes), np.transpose(slopes), rtol=1e-5)


def test_the_leverage_of_a_line_is_the_textbooks():
    x = np.arange(5.0)
    fit = fit_setting(np.exp(x)[:, None], np.exp(2 * x))
    assert fit.leverage(np.exp([[9.0]])) == pytest.approx(1 / 5 + (9 - 2) ** 2 / 10)


def test_a_bad_run_does_not_bend_the_fit():
    runs = grid(noise=0.001)
    runs.loc[12, "loss"] *= 1.3
    fit = fit_loss(runs[["params", "tokens"]].to_numpy(), runs["loss"].to_numpy())
    assert fit(np.array([[*TARGET.values()]])) == pytest.approx(law(**TARGET), rel=0.01)


def test_intervals_hold_a_noisy_run_and_widen_with_the_distance():
    rng, held, margins = np.random.default_rng(1), [], []
    for seed in range(20):
        near, far = forecast(widths(0.002, seed), [{"width": 2048}, {"width": 16384}]).forecasts
        held += [
            holds(f.interval, curve(f.at["width"]) * rng.lognormal(0, 0.002)) for f in (near, far)
        ]
        margins.append([math.log(one.interval[1] / one.loss) for one in (near, far)])
    assert np.mean(held) >= 0.85
    assert all(near < far for near, far in margins)
    assert np.median(margins, axis=0)[0] < 0.02


def test_a_wrong_law_shows_in_the_back_tests_and_widens_the_interval():
    def margin(runs):
        (one,) = forecast(runs, {"width": 4096}).forecasts
        return one.interval[1] - one.loss

    bent = widths().assign(loss=lambda runs: runs["loss"] * np.where(runs["width"] > 400, 0.97, 1))
    assert margin(bent) > 30 * margin(widths())


def test_a_back_test_never_sees_the_runs_that_it_forecasts():
    runs = widths()
    runs.loc[runs["width"] == 1024, "loss"] *= 0.9
    tests = forecast(runs, {"width": 4096}).back_tests.query("width == 1024")
    assert len(tests) == 3
    np.testing.assert_allclose(tests["predicted"], curve(1024), rtol=1e-4)


@pytest.mark.parametrize(
    ("count", "verdict", "has_loss"),
    [
        (1, "inconclusive", False),
        (2, "inconclusive", False),
        (3, "inconclusive", True),
        (4, "pass", True),
    ],
)
def test_too_few_sizes_are_inconclusive(count, verdict, has_loss):
    report = forecast(widths().head(count), {"width": 4096})
    (one,) = report.forecasts
    assert (report.verdict, one.loss is not None) == (verdict, has_loss)
    assert (one.interval is None) == (kinds(report.findings) == ["too-few-sizes"]) == (count < 4)


def test_losses_without_a_law_are_inconclusive():
    runs = widths().head(4).assign(loss=[3.0, 2.9, 2.85, 6.0])
    report = forecast(runs, {"width": 4096})
    assert (report.verdict, kinds(report.findings)) == ("inconclusive", ["wide-interval"])
    assert "larger-is-worse" in kinds(report.warnings)


def test_runs_at_one_ratio_of_tokens_forecast_only_along_it():
    runs = grid().query("tokens == 20 * params")
    report = forecast(runs, [TARGET, TARGET | {"tokens": 1e12}])
    along, beside = report.forecasts
    assert along.loss == pytest.approx(law(**TARGET), rel=1e-3)
    assert (beside.loss, beside.interval) == (None, None)
    assert kinds(report.findings) == ["off-the-ladder"]
    assert "tokens=1.4e11" in report.findings[0].advice
    for at in ({"params": 7e9}, {"compute": 6 * 7e9 * 1.4e11}):
        assert forecast(runs, at).forecasts[0].loss == pytest.approx(along.loss, rel=1e-4)


def test_runs_of_one_length_say_nothing_of_another():
    at = [{"width": 4096, "tokens": tokens} for tokens in (1e9, 2e9)]
    same, longer = forecast(widths().assign(tokens=1e9), at).forecasts
    assert (same.loss, longer.loss) == (pytest.approx(curve(4096), rel=1e-4), None)


def test_a_trackers_export_names_the_count_that_was_used(tmp_path):
    runs = grid().assign(
        flops=lambda r: 6 * r["params"] * r["tokens"], total=lambda r: r["params"] + 5e7
    )
    names = {"params": "n_params_body", "total": "n_params", "loss": "val/loss"}
    runs.drop(columns="tokens").rename(columns=names).to_json(
        tmp_path / "runs.jsonl", orient="records", lines=True
    )
    columns = {"params": "n_params_body", "compute": "flops", "loss": "val/loss"}
    report = forecast(tmp_path / "runs.jsonl", TARGET, columns=columns)
    assert report.forecasts[0].loss == pytest.approx(law(**TARGET), rel=1e-4)
    assert "params is `n_params_body`" in str(report)
    assert "parameter-count" in kinds(report.warnings)


def test_the_best_rate_and_batch_size_follow_their_laws():
    runs = swept().sample(frac=0.97, random_state=0)
    runs.loc[runs["lr"] == runs["lr"].max(), "loss"] = math.inf
    (one,) = forecast(runs, TARGET).forecasts
    best = {"lr": 0.004 * 70**-0.5 * 70**0.2, "batch_size": 128 * 70**0.5}
    for name, value in best.items():
        assert one.settings[name].value == pytest.approx(value, rel=0.15)
        assert holds(one.settings[name].interval, value)
    assert one.loss == pytest.approx(law(**TARGET), rel=0.003)


def test_an_optimum_on_the_edge_of_the_grid_is_not_extrapolated():
    runs = pd.concat(
        widths().assign(lr=lr, loss=lambda r: r["loss"] - r["lr"]) for lr in (0.01, 0.02, 0.04)
    )
    report = forecast(runs, {"width": 4096})
    assert report.forecasts[0].settings == {}
    assert "optimum-on-edge" in kinds(report.warnings)


@pytest.mark.parametrize(
    ("offsets", "labels"),
    [
        ((-0.01, 0.01, math.nan), {"seed": (0, 1, 2)}),
        ((-0.01, 0.01, math.inf), {"seed": (0, 1, 2)}),
        ((-0.01, 0.01), {}),
        ((0.5, 0, 0.9), {}),
        ((0.01, 0, 0.02), {"seed": (0, 1, 2), "weight_decay": (0, 0.1, 1)}),
        ((0, -0.3), {"parametrization": ("mup", "sp")}),
    ],
)
def test_repeats_are_averaged_and_the_best_setting_counts(offsets, labels):
    runs = pd.concat(
        widths().assign(loss=widths()["loss"] + offset, **{n: v[i] for n, v in labels.items()})
        for i, offset in enumerate(offsets)
    )
    ladder = forecast(runs, {"width": 4096}).ladder
    np.testing.assert_allclose(ladder["loss"], widths()["loss"])


def test_the_interval_is_for_one_run_and_not_for_the_mean_of_seeds():
    runs = pd.concat(
        widths().assign(seed=s, loss=widths()["loss"] * (0.99 + 0.01 * s)) for s in range(3)
    )
    (one,) = forecast(runs, {"width": 2048}).forecasts
    assert one.interval[1] / one.loss == pytest.approx(math.exp(1.96 * 0.01), rel=1e-3)


@pytest.mark.parametrize(
    ("runs", "at", "message"),
    [
        (grid(), {"params": 7e9}, "differ in tokens.*--at params=N,tokens=N"),
        (grid(), {"width": 4096}, "no column width.*could name params, tokens"),
        (grid(), {"size": 1}, "not 'size'"),
        (grid(), {"params": math.nan}, "above 0"),
        (grid(), [], "needs a target"),
        (grid(), [TARGET, {"params": 1e9}], "same sizes"),
        (grid(), {"params": 7e9, "compute": 1e22}, "overlap"),
        (grid(), {"params": 7, "tokens": 140}, "own unit"),
        (grid().assign(loss=-1.0), TARGET, "losses above 0"),
        (grid().assign(loss=math.inf), TARGET, "finite loss"),
        (grid().assign(compute=5.0).drop(columns="tokens"), TARGET, "not in FLOPs"),
        (
            pd.concat(grid().assign(data=n, loss=grid()["loss"] + len(n)) for n in ("c4", "web")),
            TARGET,
            "--where data=c4",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(runs, at, message):
    with pytest.raises(ValueError, match=message):
        forecast(runs, at)


def test_more_sizes_than_are_fitted_are_thinned():
    sizes = np.geomspace(64, 1024, 20_000)
    report = forecast(pd.DataFrame({"width": sizes, "loss": curve(sizes)}), {"width": 4096})
    assert (len(report.ladder), report.ladder["width"].max()) == (4000, 1024)
    assert report.forecasts[0].loss == pytest.approx(curve(4096), rel=1e-4)


def by_steps(runs):
    return runs.assign(step=(runs["fraction"] * 100).round() * 7).drop(columns="fraction")


@pytest.mark.parametrize(
    "export",
    [
        lambda runs: runs,
        by_steps,
        lambda runs: by_steps(runs).assign(tokens=lambda r: r["step"] * 512),
        lambda runs: runs.assign(tokens=runs["fraction"] * 358_400),
        lambda runs: by_steps(runs).assign(lr=lambda r: 1e-3 * (1 - r["step"] / 800)),
        lambda runs: pd.concat([by_steps(runs), by_steps(runs).assign(step=701, loss=math.nan)]),
        lambda runs: pd.concat([runs, logs([2048]).head(40)]),
    ],
    ids=["fractions", "steps", "steps, tokens", "tokens", "schedule", "empty rows", "unfinished"],
)
def test_the_whole_curve_is_forecast_from_a_log_of_any_form(export):
    runs = export(logs(WIDTHS))
    (one,) = forecast(
        runs, {"width": 4096} | dict.fromkeys({"tokens"} & {*runs}, 358_400)
    ).forecasts
    assert one.loss == pytest.approx(curve(4096), rel=1e-4)
    assert [point.fraction for point in one.curve] == pytest.approx(np.arange(1, 21) / 20)
    for point in one.curve:
        assert point.loss == pytest.approx(curve(4096, point.fraction), rel=2e-3)


def test_the_curve_follows_both_parameters_and_tokens():
    rows = grid().merge(pd.DataFrame({"fraction": np.arange(1, 11) / 10}), how="cross")
    rows["loss"] = law(rows["params"], rows["tokens"] * rows["fraction"])
    band = {point.fraction: point for point in forecast(rows, TARGET).forecasts[0].curve}
    assert min(band) == 0.1
    assert band[0.2].loss == pytest.approx(law(7e9, 0.2 * 1.4e11), rel=1e-3)


@pytest.mark.parametrize(
    ("start", "end", "factor", "verdict", "left_at"),
    [
        (0, 0, 1, "pass", None),
        (0.375, 1, 1.05, "fail", 0.4),
        (0.375, 1, 0.95, "fail", 0.4),
        (0.375, 0.425, 1.05, "pass", None),
        (0.675, 1, 1.05, "inconclusive", None),
        (0.615, 1, math.inf, "fail", 0.62),
    ],
    ids=["sound", "above", "below", "a spike", "the latest point", "diverged"],
)
def test_the_log_of_the_large_run_is_held_against_the_band(start, end, factor, verdict, left_at):
    log = logs([4096], noise=0.002, seed=9).head(72)
    log.loc[log["fraction"].between(start, end), "loss"] *= factor
    report = forecast(logs(WIDTHS, noise=0.002), {"width": 4096}, log=by_steps(log), steps=700)
    assert (report.verdict, report.progress.left_at) == (verdict, left_at)
    assert report.progress.reached == 0.72
    json.dumps(report.to_dict(), allow_nan=False)


def test_sound_runs_stay_in_their_bands():
    pairs = [(logs(WIDTHS, 0.003, seed), logs([4096], 0.003, seed + 100)) for seed in range(10)]
    assert "fail" not in [forecast(runs, {"width": 4096}, log=log).verdict for runs, log in pairs]


@pytest.mark.parametrize("loss", [3.0, math.inf])
def test_a_log_that_ends_before_the_band_is_no_pass(loss):
    report = forecast(logs(WIDTHS), {"width": 4096}, log=logs([4096]).head(2).assign(loss=loss))
    assert kinds(report.findings) == ["log-not-compared" if loss == 3 else "diverged"]


def test_a_log_is_compared_with_its_own_split():
    def both(runs):
        return pd.concat(
            [runs.assign(split="train", loss=runs["loss"] - 0.3), runs.assign(split="validation")]
        )

    runs, log = both(logs(WIDTHS, 0.002)), both(logs([4096]))
    for split in ("train", "validation"):
        report = forecast(runs, {"width": 4096}, log=log[log["split"] == split])
        assert (report.verdict, report.split) == ("pass", split)
    with pytest.raises(ValueError, match="same loss"):
        forecast(runs, {"width": 4096}, log=logs([4096]))


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (logs(WIDTHS), {"log": by_steps(logs([4096]))}, "--steps"),
        (logs(WIDTHS), {"log": by_steps(logs([4096])), "steps": 100}, "7 times the length"),
        (logs(WIDTHS), {"log": logs([2048, 4096])}, "one run's rows"),
        (logs(WIDTHS), {"steps": 100}, "give both"),
        (widths(), {"log": logs([4096])}, "small runs' curves"),
        (
            pd.concat(logs(WIDTHS).assign(lr=lambda r, p=p: p / r["fraction"]) for p in (1, 1.001)),
            {},
            "lr changes during a run",
        ),
    ],
)
def test_a_log_that_cannot_be_placed_is_refused(runs, options, message):
    with pytest.raises(ValueError, match=message):
        forecast(runs, {"width": 4096}, **options)


def test_several_sweeps_are_one_ladder(tmp_path):
    for steps in (100, 200, 400):
        stored_sweep(tmp_path / f"{steps}", steps)
    report = forecast(tmp_path, {"width": 4096, "examples": 8 * 1600})
    (one,) = report.forecasts
    assert one.loss == pytest.approx(curve(4096) + 1600**-0.5, rel=1e-3)
    assert one.settings["lr"].value == pytest.approx(0.01)
    assert (report.parametrization, report.split, len(one.curve)) == ("mup", "train", 19)
    control = forecast(tmp_path / "100", {"width": 4096}, where={"parametrization": "sp"})
    assert control.forecasts[0].loss == pytest.approx(curve(4096) + 0.1 + 1, rel=1e-3)


def test_sweeps_of_different_experiments_are_not_mixed(tmp_path):
    first = stored_sweep(tmp_path / "a", 100)
    other_base = stored_sweep(tmp_path / "b", 100, base_width=256)
    assert forecast([first, other_base], {"width": 4096}).forecasts[0].settings == {}
    with pytest.raises(ValueError, match=r"differ in `model`"):
        forecast([first, stored_sweep(tmp_path / "c", 100, model={"name": "gpt"})], {"width": 4096})
