"""Probes switched on in `check` and in configs."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from typer.testing import CliRunner

from mupcheck._base.random_state import seeded
from mupcheck.cli.app import app
from mupcheck.cli.experiment import Experiment
from mupcheck.configs.loader import load_config
from mupcheck.coord_check import TorchEngine, check, judge, load, probes
from mupcheck.parametrization import Parametrization
from mupcheck.plots import plot_coordinates, plot_curvature

MEASURES = {
    "gradients": {},
    "covariance": None,
    "fisher": {"clip": 10.0},
    "hessian": {"samples": 2},
    "sharpness": {"tolerance": 0.1},
}
QUANTITIES = {
    *("raw_gradient", "backward", "input_covariance", "gradient_covariance", "fisher"),
    *("hessian_diagonal", "hessian_trace", "scaled_trace", "sharpness", "scaled_sharpness"),
}
GENERATOR = torch.Generator().manual_seed(0)
DATA = [(torch.randn(16, 8, generator=GENERATOR), torch.arange(16) % 4) for _ in range(4)]


def build(width, depth=1, dropout=0.0):
    blocks = [nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)]
    return nn.Sequential(nn.Linear(8, width), nn.Dropout(dropout), *blocks, nn.Linear(width, 4))


def run(scheme="mup", widths=(32, 64, 128, 256), dropout=0.0, **options):
    mup = Parametrization(lambda width: build(width, dropout=dropout), 32, scheme)
    defaults = {"steps": 2, "seeds": 1, "max_seeds": 1, "progress": False, "loss": F.cross_entropy}
    defaults["optimizer"] = lambda model: mup.optimizer(model, "adamw", lr=1e-2)
    return check(mup.models(widths), DATA, **defaults | options)


@pytest.fixture(scope="module")
def reports():
    return {s: run(s, dropout=0.1, seeds=2, max_seeds=2, probes=MEASURES) for s in ("mup", "sp")}


def judgement(report):
    return {key: value for key, value in report.to_dict().items() if key != "config"}


@pytest.mark.parametrize(("scheme", "verdict"), [("mup", "pass"), ("sp", "fail")])
def test_probes_change_no_other_row_and_no_verdict(reports, scheme, verdict):
    plain, data = run(scheme, dropout=0.1, seeds=2, max_seeds=2), reports[scheme].data
    is_probe = data["quantity"].isin(QUANTITIES)
    assert set(data["quantity"]) - set(plain.data["quantity"]) == QUANTITIES
    others = data.loc[~is_probe, plain.data.columns].reset_index(drop=True)
    pd.testing.assert_frame_equal(others, plain.data, check_exact=True)
    assert plain.verdict == verdict
    assert judgement(reports[scheme]) == judgement(plain)
    for spoilt in (np.nan, np.inf, 0.0, data["width"] ** 3.0):
        again = judge(data.assign(l1=data["l1"].mask(is_probe, spoilt)))
        assert judgement(again) == judgement(plain)


def test_along_depth_a_nan_in_a_probe_changes_no_verdict():
    options = {"axis": "depth", "steps": 2, "seeds": 1, "max_seeds": 1, "progress": False}
    models = {depth: lambda depth=depth: build(16, depth) for depth in (1, 2, 4)}
    options["optimizer"] = lambda model: torch.optim.Adam(model.parameters(), 1e-2)
    data = check(models, DATA, loss=F.cross_entropy, probes=MEASURES, **options).data
    is_probe = data["quantity"].isin(QUANTITIES)
    spoilt = judge(data.assign(l1=data["l1"].mask(is_probe)))
    assert judgement(spoilt) == judgement(judge(data[~is_probe]))


def probed(report):
    return report.data[report.data["quantity"].isin(QUANTITIES)].set_index(["quantity", "module"])


def test_rows_hold_what_the_functions_give():
    rows = probed(run(widths=[64], steps=1, probes=MEASURES))["l1"]
    mup = Parametrization(build, 32)
    with seeded(0, torch.device("cpu")):
        model = mup.model(64)
    given, optimizer = (model, DATA[:1], F.cross_entropy), mup.optimizer(model, lr=1e-2)
    expected = {
        ("fisher", "0.weight"): probes.fisher_diagonal(*given)["0.weight"].mean(),
        ("hessian_diagonal", "3.bias"): probes.hessian_diagonal(*given, samples=2)["3.bias"].mean(),
        ("hessian_trace", ""): probes.hessian_trace(*given, samples=2).value,
        ("scaled_trace", ""): probes.hessian_trace(*given, optimizer=optimizer, samples=2).value,
        ("scaled_sharpness", ""): probes.sharpness(*given, optimizer=optimizer, tolerance=0.1),
        ("sharpness", ""): probes.sharpness(*given, tolerance=0.1),
        ("input_covariance", "0"): DATA[0][0].square().mean(),
    }
    for key, value in expected.items():
        assert rows[key] == pytest.approx(float(value), rel=1e-5)


def test_accumulation_and_autocast_change_no_probe():
    engine = TorchEngine("cpu", accumulation=2, precision="bf16")
    whole, split = (
        probed(run(widths=[32], steps=1, probes=MEASURES, engine=own))["l1"]
        for own in (None, engine)
    )
    pd.testing.assert_series_equal(split, whole, rtol=1e-3, atol=0)


def test_a_run_that_diverges_gives_nan_and_the_usual_finding():
    def optimizer(model):
        return torch.optim.SGD(model.parameters(), lr=float("inf"))

    report = run(widths=[8, 16, 32], optimizer=optimizer, probes=MEASURES)
    assert report.findings[0].kind == "diverged"
    assert probed(report).query("t == 2").loc["sharpness", "l1"].isna().all()


def test_child_tuning_reports_each_layer_at_each_width_and_is_what_gets_judged():
    options = {"child_tuning": {"reserve_p": 0.2, "parameters": "*.weight", "batches": 2}}
    data = run(widths=[32, 64], probes=options).data
    kept = data.query("quantity == 'kept'").set_index(["width", "module"])["l1"]
    mup = Parametrization(build, 32)
    for width in (32, 64):
        with seeded(0, torch.device("cpu")):
            model = mup.model(width)
        fisher = probes.fisher_diagonal(model, DATA[:2], F.cross_entropy, parameters="*.weight")
        threshold = np.percentile(torch.cat([own.flatten() for own in fisher.values()]), 80)
        expected = {name: (own.numpy() >= threshold).mean() for name, own in fisher.items()}
        assert kept[width].to_dict() == pytest.approx(expected)

    # Adam's first step moves each entry that is kept by the rate.
    moved = data.query("quantity == 'weight_change' and module == '2.0.weight' and width == 32")
    assert moved["l1"].item() == pytest.approx(1e-2 * kept[32, "2.0.weight"], rel=0.02)


def own_step(model, optimizer, batch):
    model.zero_grad()
    F.cross_entropy(model(batch[0]), batch[1]).backward()
    optimizer.step()


def test_random_masks_work_under_a_step_of_your_own():
    options = {"child_tuning": {"mode": "F", "reserve_p": 0.5}}
    data = run(widths=[64], loss=None, step=own_step, probes=options).data
    kept = data.query("quantity == 'kept' and module == '2.0.weight'")["l1"].item()
    assert kept == pytest.approx(0.5, abs=0.03)


def never_built():
    raise AssertionError("A model was built.")


def refuse_under_ddp():
    with pytest.raises(ValueError, match=r"Probes \(fisher\) need the whole model.*DDPEngine"):
        check({8: never_built}, DATA, optimizer=id, engine="ddp", probes=["fisher"], progress=False)


def test_ranks_refuse_a_probe_before_training(two_ranks):
    two_ranks(refuse_under_ddp)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"probes": ["hesian"]}, "Unknown probe 'hesian'.*hessian"),
        ({"probes": [probes.fisher_diagonal]}, "Unknown probe 'fisher_diagonal'.*fisher,"),
        ({"probes": {"hessian": {"sample": 2}}}, "options are samples, parameters"),
        ({"probes": {"hessian": 8}}, "cannot take 8"),
        ({"probes": {"child_tuning": {"mode": "F", "batches": 2}}}, "Leave out `batches`"),
        ({"probes": ["sharpness"], "step": own_step}, "`step` of your own"),
        ({"probes": ["child_tuning"], "step": own_step}, "`step` of your own"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message):
    with pytest.raises(ValueError, match=message):
        check({8: never_built}, DATA, optimizer=id, progress=False, **options)


def test_a_resumed_check_keeps_its_probes_and_refuses_others(tmp_path):
    options = {"widths": [32], "resume": tmp_path, "probes": {"hessian": {"samples": 2}}}
    pd.testing.assert_frame_equal(run(**options).data, run(**options).data)
    with pytest.raises(ValueError, match=r"probes\.hessian\.samples: 2 -> 3"):
        run(**options | {"probes": {"hessian": {"samples": 3}}})


def test_figures_show_the_probes(reports):
    figure = plot_curvature(reports)
    assert len(figure.axes) == 4
    lines = {line.get_label(): line for line in figure.axes[0].lines}
    rows = reports["sp"].data.query("quantity == 'sharpness' and t == 2")
    expected = rows.groupby("width")["l1"].mean()
    np.testing.assert_allclose(lines["sp after 1 step"].get_xydata(), expected.reset_index())
    rows = plot_coordinates(reports["mup"], steps=[2]).axes
    headings = {axes.get_ylabel().removesuffix(" (l1)") for axes in rows}
    assert {"Fisher diagonal", "Backward signal", "Sharpness"} < headings


def test_a_config_switches_probes_on(tmp_path):
    settings = ["widths=16,32", "steps=2", "seeds=1", "probes=sharpness,child_tuning"]
    settings += [
        "probe_options.child_tuning.reserve_p=0.1",
        "probe_options.sharpness.tolerance=0.1",
    ]
    result = CliRunner().invoke(app, ["run", "mlp", *settings, "--out", str(tmp_path), "--json"])
    assert json.loads(result.stdout)["config"]["probes"] == ["sharpness", "child_tuning"]
    assert (tmp_path / "curvature.png").exists()
    assert "top eigenvalue" in (tmp_path / "report.html").read_text()
    rows = load(tmp_path).data.query("width == 32 and t == 1").set_index(["quantity", "module"])
    sizes, kept = rows.loc["size", "l1"], rows.loc["kept", "l1"]
    assert (sizes * kept).sum() / sizes.sum() == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["probes=fisher", "engine.name=fsdp"], "engine.name=torch"),
        (["probe_options.fisher.clip=1"], "Add fisher to probes"),
        (["probes=fischer"], "Unknown probe"),
    ],
)
def test_a_config_that_cannot_work_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        Experiment(load_config("mlp", settings))
