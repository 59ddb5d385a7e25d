"""A watched job that is requeued, and one that runs for very long."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from small_checks import Net, adam, batches
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

from mupcheck._base.storage.csv_files import write_table
from mupcheck.coord_check import judge, read_table, watch
from mupcheck.coord_check.storage import watched_tables

DATA = batches()
TABLE = "width64_seed0/data.csv"


def train(model, optimizer, steps):
    for x, y in DATA[:steps]:
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()


def job(folder, steps, checkpoint=None, *, seed=0, width=64, kind=torch.optim.Adam, **options):
    """It loads its checkpoint inside the block, as a `train()` function does."""
    torch.manual_seed(seed)
    optimizer = adam(model := Net(width), kind=kind)
    with watch(model, optimizer, folder, width=width, **{"first": 2, "every": 2} | options):
        if checkpoint:
            get_optimizer_state_dict(model, optimizer) if kind is torch.optim.Adam else None
            model.load_state_dict(checkpoint[0])
            optimizer.load_state_dict(checkpoint[1])
        train(model, optimizer, steps)
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()))


def steps_in(path):
    return read_table(path)["t"].unique().tolist()


class CountsInGroups(torch.optim.SGD):
    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
        super().step()


@pytest.mark.parametrize("kind", [torch.optim.Adam, CountsInGroups])
def test_a_resumed_run_appends_and_claims_nothing_about_init(tmp_path, kind):
    checkpoint = job(tmp_path, 4, kind=kind)
    before = (tmp_path / TABLE).read_bytes()
    job(tmp_path, 4, checkpoint, kind=kind)
    assert (tmp_path / TABLE).read_bytes().startswith(before)
    assert steps_in(tmp_path) == [1, 2, 3, 5, 7]
    later = set(read_table(tmp_path).query("t > 4")["quantity"])
    assert {"lr", "spectral_norm", "activation"} <= later
    assert "update" not in later


def test_saving_a_fresh_optimizer_is_not_taken_for_a_step(tmp_path):
    optimizer = adam(model := Net(64))
    get_optimizer_state_dict(model, optimizer)
    assert optimizer.state[model.hidden.weight]["step"] == 1
    with watch(model, optimizer, tmp_path, width=64):
        train(model, optimizer, 2)
    assert steps_in(tmp_path) == [1, 2]


def test_the_samples_after_a_checkpoint_are_set_aside(tmp_path):
    checkpoint = job(tmp_path / "other", 4)
    job(tmp_path / "runs", 8)
    before = read_table(tmp_path / "runs")
    job(tmp_path / "runs", 1, checkpoint)
    assert steps_in(tmp_path / "runs") == [1, 2, 3, 5]
    aside = read_table(tmp_path / "runs" / "width64_seed0" / "superseded-1.csv")
    pd.testing.assert_frame_equal(aside, before.query("t > 4").reset_index(drop=True))


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
@pytest.mark.parametrize("seed", [0, 1])
def test_a_restart_from_scratch_is_judged_and_the_earlier_attempt_kept(tmp_path, kind, seed):
    job(tmp_path, 6, kind=kind)
    before = (tmp_path / TABLE).read_bytes()
    job(tmp_path, 2, seed=seed, kind=kind)
    assert steps_in(tmp_path) == [1, 2]
    assert (tmp_path / "width64_seed0" / "superseded-1.csv").read_bytes() == before


def test_trained_weights_with_no_count_of_steps_are_not_taken_for_an_init(tmp_path, caplog):
    checkpoint = job(tmp_path, 4, kind=torch.optim.SGD)
    before = (tmp_path / TABLE).read_bytes()
    job(tmp_path, 4, checkpoint, kind=torch.optim.SGD)
    assert (tmp_path / TABLE).read_bytes() == before
    assert "`step`" in caplog.text
    job(tmp_path, 2, checkpoint, kind=torch.optim.SGD, step=4)
    assert steps_in(tmp_path) == [1, 2, 3, 5]


@pytest.mark.parametrize("cut", [1, 7, 40])
def test_a_sample_that_a_kill_cut_short_is_left_out(tmp_path, cut):
    checkpoint = job(tmp_path, 4)
    (tmp_path / TABLE).write_bytes((tmp_path / TABLE).read_bytes()[:-cut])
    with pytest.warns(UserWarning, match="that sample is left out"):
        assert steps_in(tmp_path) == [1, 2]
    job(tmp_path, 1, checkpoint)
    assert steps_in(tmp_path) == [1, 2, 5]


def test_a_second_job_with_the_same_label_does_not_mix_its_rows_in(tmp_path, caplog):
    optimizer = adam(model := Net(64))
    with watch(model, optimizer, tmp_path, width=64):
        train(model, optimizer, 1)
        job(tmp_path, 3)
        train(model, optimizer, 3)
    assert steps_in(tmp_path) == [1, 2, 3]
    assert "Another job" in caplog.text


@pytest.mark.parametrize("event", [None, "lr", "nan"])
def test_runs_beyond_the_readers_limit_are_read_in_part(tmp_path, monkeypatch, event):
    """Each sample is the fourth again, with noise. The event lasts from 30,101 to 30,301."""
    noise = np.random.default_rng(0)
    for width in (32, 128, 512):
        job(tmp_path, 4, width=width, first=4)
        frame = read_table(table := tmp_path / f"width{width}_seed0" / "data.csv")
        sample = frame.query("t == 4")
        later = pd.concat(sample.assign(t=t) for t in range(101, 40_000, 100)).reset_index(
            drop=True
        )
        measured = later["quantity"].isin(["activation", "update", "step_spectral_norm"])
        later.loc[measured, "l1"] *= noise.lognormal(0, 0.5, measured.sum())
        during = later["t"].between(30_101, 30_301)
        if event == "lr":
            later.loc[during & (later["quantity"] == "lr"), "l1"] = 0.01
        elif event == "nan" and width == 512:
            later.loc[during & measured, "l1"] = np.nan
        write_table(pd.concat([frame, later]), table)
    whole = judge(read_table(tmp_path))
    monkeypatch.setattr(watched_tables, "MAX_BYTES", 2**20)
    monkeypatch.setattr(watched_tables, "_READ_BYTES", 2**17)
    part = judge(frame := read_table(tmp_path))
    assert frame["t"].nunique() < 70
    for report in (whole, part):
        assert [finding.t for finding in report.findings] == ([30_101] if event else [])
        assert report.verdict == ("fail" if event else "pass")
