import math

import numpy as np
import pandas as pd
import pytest
from small_sweeps import bowls

from mupcheck.plots import plot_edits, plot_sweep, plot_training
from mupcheck.transfer import judge

STAYS, MOVES = {32: -6.25, 128: -6.5}, {32: -5.5, 128: -7.75}


def marks(axes, marker):
    return [xy for line in axes.lines if line.get_marker() == marker for xy in line.get_xydata()]


def test_optima_and_diverged_runs_are_marked_where_they_are():
    table = pd.concat([bowls(STAYS), bowls(MOVES, name="sp")], ignore_index=True)
    table.loc[table.index[-3:], "loss"] = [300, 3, math.inf]
    mup, sp, _, _ = plot_sweep(judge(table)).axes
    assert np.array(marks(mup, "D")) == pytest.approx(np.array([[-6.25, 2.3], [-6.5, 2.1125]]))
    assert [x for x, _ in marks(sp, "D")] == pytest.approx([-5.5, -7.75])
    assert ([x for x, _ in marks(sp, "x")], marks(mup, "x")) == ([-3], [])
    assert mup.get_ylim() == sp.get_ylim()
    assert sp.get_ylim()[1] < 5


@pytest.mark.parametrize(
    "change",
    [
        lambda table: table.assign(loss=math.inf),
        lambda table: table.assign(loss=0.0),
        lambda table: table.assign(shift=np.log2(table.pop("lr"))),
        lambda table: table.assign(lr=table["lr"].map("${}$".format)),
    ],
    ids=["all diverged", "flat", "negative values", "choices"],
)
@pytest.mark.filterwarnings("error")
def test_any_table_can_be_drawn(change):
    figure = plot_sweep(judge(change(bowls(STAYS))))
    assert np.isfinite([*figure.axes[0].get_xlim(), *figure.axes[0].get_ylim()]).all()
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_the_training_curves_in_colour_are_those_of_the_transferred_rate():
    report = judge(bowls(STAYS, seeds=1))
    steps = [report.data.assign(step=t, split="train", rate=report.data["lr"] / t) for t in (1, 2)]
    report.curves = pd.concat(steps)
    losses, rates = plot_training(report).axes
    assert len(losses.lines) == 16
    assert [line.get_ydata().tolist() for line in rates.lines] == [[2**-6, 2**-7]] * 2


def test_heat_maps_share_a_scale_and_average_a_batch():
    batch = np.stack([np.zeros((2, 3)), np.arange(6).reshape(2, 3)])
    first, second, _ = plot_edits({"a": batch, "b": np.full((2, 3), 4)}).axes
    assert first.images[0].get_array().tolist() == [[0, 0.5, 1], [1.5, 2, 2.5]]
    assert first.images[0].get_clim() == second.images[0].get_clim() == (0, 4)


def test_a_users_text_stays_text(tmp_path):
    report = judge(bowls(STAYS, name="<b>").rename(columns={"lr": "<i>lr"}))
    report.maps = {"../<u>": {"32": [[1.0]]}}
    page = (report.save(tmp_path / "out") / "report.html").read_text()
    assert "&lt;b&gt;" in page
    assert not any(tag in page for tag in ("<b>", "<i>", "<u>"))
    assert {path.name for path in tmp_path.rglob("*.png")} == {"sweep.png", "map1.png"}
    report.maps = {}
    report.save(tmp_path / "out", figures=())
    assert not [*tmp_path.rglob("*.png"), *tmp_path.rglob("*.html")]
