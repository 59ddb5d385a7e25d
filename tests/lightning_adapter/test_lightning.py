"""The callback in a real Lightning Trainer."""

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch.nn.functional as F
from small_checks import Net, adam, batches, hooks_on, run

from mupcheck.coord_check import read_table
from mupcheck.lightning_adapter import CoordCheckCallback

KEYS = ["t", "quantity", "module", "call"]


class Classifier(Net, pl.LightningModule):
    crash_at = None

    def training_step(self, batch, index):
        if index == self.crash_at:
            raise RuntimeError("crash")
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self(100 * batch[0])

    def configure_optimizers(self):
        return adam(self)


def fit(model, callback, data, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = pl.Trainer(callbacks=[callback], accelerator="cpu", max_steps=3, **quiet, **options)
    trainer.fit(model, iter(data), iter(data[:1]))


def test_it_records_what_check_does(tmp_path, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    pl.seed_everything(0)
    twice = [batch for batch in batches() for _ in range(2)]  # A sample sees the first of each two.
    callback = CoordCheckCallback(tmp_path, width=64)
    fit(model := Classifier(64), callback, twice, accumulate_grad_batches=2, val_check_interval=1)
    expected = run(widths=[64], seeds=1, steps=4, fix_data=False, method="statistical").data
    chosen = "t < 4 and quantity in ('activation', 'update', 'gradient', 'lr')"
    frames = (frame.query(chosen) for frame in (read_table(tmp_path), expected))
    ours, theirs = (frame.set_index(KEYS)["l1"].sort_index() for frame in frames)
    pd.testing.assert_series_equal(ours, theirs, rtol=1e-3, check_index_type=False)
    assert hooks_on(model) == 0


def test_a_crash_keeps_the_rows_and_leaves_no_hooks(tmp_path):
    (model := Classifier(64)).crash_at = 2
    with pytest.raises(RuntimeError, match="crash"):
        fit(model, CoordCheckCallback(tmp_path, width=64), batches(), limit_val_batches=0)
    assert (read_table(tmp_path)["t"].max(), hooks_on(model)) == (2, 0)
