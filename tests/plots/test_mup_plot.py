import io

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import power_laws
import pytest
from matplotlib.colors import to_hex
from numpy.testing import assert_allclose

from mupcheck.plots import plot_coord_data


def mup_frame(slopes=None, steps=(1,)):
    """As mup records it: seeds are unnumbered repeats, and the root is there."""
    slopes = slopes or {"fc1": 0.0, "fc2": 1.0, "out": -0.5, "": -0.5}
    return power_laws.frame(slopes, steps=steps)[["width", "module", "t", "l1"]]


def legend(figure):
    return [text.get_text() for key in figure.legends for text in key.get_texts()]


def test_lines_are_means_bands_span_the_seeds_and_the_worst_is_named(drawn, texts):
    frame = mup_frame(steps=(1, 2))
    before = frame.copy()
    figure = plot_coord_data(frame)
    assert [axes.get_title() for axes in figure.axes] == ["t=1", "t=2"]
    assert legend(figure) == ["fc1", "fc2", "out"]
    axes = figure.axes[1]
    steepest = drawn(axes)["lines"].get_segments()[-1]
    assert_allclose(steepest, [[64, 2], [128, 4], [256, 8], [512, 16]])
    band = drawn(axes)["bands"].get_paths()[-1].vertices
    assert_allclose(band[band[:, 0] == 512, 1], [16 * 0.9, 16 * 1.1])
    assert "fc2  +1.00" in texts(axes)
    assert frame.equals(before)


def test_mups_appearance_arguments_take_effect(tmp_path):
    frame = mup_frame(steps=(0, 1)).rename(columns={"width": "d_model", "l1": "l2"})
    path = tmp_path / "check.svg"
    in_mups_order = ["l2", path, "Title", "d_model", "module", False, None, None, None, True, 10]
    figure = plot_coord_data(frame, *in_mups_order, "ivory", 3, 2)
    axes = figure.axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("d_model", "l2")
    assert axes.xaxis.get_transform().base == axes.yaxis.get_transform().base == 10
    assert figure.get_size_inches() == pytest.approx((6, 2))
    assert figure.get_suptitle() == "Title"
    assert not figure.legends
    assert to_hex("ivory") in path.read_text()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name_contains": "^fc"}, ["fc1", "fc2"]),
        ({"name_contains": "fc", "name_not_contains": "2|x"}, ["fc1"]),
        ({"module_list": ["out", ""], "name_contains": "fc"}, ["out", "(model)"]),
    ],
)
def test_modules_are_filtered_as_in_mup(options, expected):
    assert legend(plot_coord_data(mup_frame(), **options)) == expected


def test_a_sequential_read_by_pandas_keeps_its_names():
    frame = pd.read_csv(io.StringIO(mup_frame({"0": 0, "2": 0, "": 0}).to_csv()))
    assert frame["module"].dtype == float
    assert legend(plot_coord_data(frame)) == ["0", "2"]
    assert legend(plot_coord_data(frame, module_list=[2])) == ["2"]


def test_hue_gives_one_line_for_each_value(drawn):
    parts = [mup_frame({"a": slope, "b": slope}).assign(lr=lr) for lr, slope in [(0.1, 0), (1, 1)]]
    figure = plot_coord_data(pd.concat(parts), hue="lr")
    assert legend(figure) == ["0.1", "1.0"]
    assert_allclose(
        [line[-1, 1] for line in drawn(figure.axes[0])["lines"].get_segments()], [1.5, 12]
    )


def test_negative_values_are_kept_on_linear_axes_and_declared_on_log_ones(drawn):
    frame = mup_frame({"fc": 0.0}).assign(mean=-2.0)
    (linear,) = plot_coord_data(frame, y="mean", loglog=False).axes
    assert (linear.get_xscale(), linear.get_yscale()) == ("linear", "linear")
    assert drawn(linear)["lines"].get_segments()[0][0, 1] == -2
    (log,) = plot_coord_data(frame, y="mean").axes
    assert (log.get_ylabel(), drawn(log)["lines"].get_segments()[0][0, 1]) == ("|mean|", 2)


def test_nan_and_zero_are_marked_where_they_occur(drawn):
    frame = power_laws.frame({"fc": 0.0, "dead": 0.0}, steps=(1,))
    frame.loc[(frame["width"] == 512) & (frame["seed"] == 1), "l1"] = np.nan
    frame.loc[frame["module"] == "dead", "l1"] = 0.0
    figure = plot_coord_data(frame)
    assert list(drawn(figure.axes[0])["diverged"].get_offsets()[:, 0]) == [512]
    assert list(drawn(figure.axes[0])["zero"].get_offsets()[:, 0]) == [64, 128, 256, 512]
    assert legend(figure)[-2:] == ["NaN or Inf", "zero, or below"]


def test_a_statistic_that_inputs_lack_is_no_divergence():
    frame = mup_frame({"fc": 0.0, "fc:in[0]": np.nan})
    frame.loc[frame["module"] == "fc:in[0]", "l1"] = np.nan
    assert legend(plot_coord_data(frame)) == ["fc"]


def test_a_reports_frame_shows_activations_unless_told():
    data = power_laws.report().data
    assert legend(plot_coord_data(data)) == ["first", "second"]
    assert legend(plot_coord_data(data, quantity="update")) == ["first.weight", "second.weight"]


def test_two_hundred_modules_cost_no_more_artists_and_keep_the_legend_outside(drawn):
    small, large = (
        plot_coord_data(mup_frame(dict.fromkeys(power_laws.transformer(blocks), 0.5), (1, 2)))
        for blocks in (3, 33)
    )
    assert len(large.findobj()) <= len(small.findobj())
    assert len(drawn(large.axes[0])["lines"].get_segments()) == 200
    assert "blocks.*.mlp.up (x33)" in legend(large)
    box = large.legends[0].get_window_extent()
    assert large.axes[-1].bbox.x1 <= box.x0 < box.x1 <= large.bbox.x1


@pytest.mark.parametrize("kind", ["brief", "auto"])
def test_a_short_legend_lists_kinds_of_layer(kind):
    frame = mup_frame(dict.fromkeys(power_laws.transformer(3), 0.0))
    expected = ["embedding", "norm", "attention", "MLP", "readout"]
    assert legend(plot_coord_data(frame, legend=kind)) == expected


def test_names_stay_text_and_matplotlib_is_left_alone():
    names = ["_private", r"$\broken{$", "=1+1", "<script>"]
    with mpl.rc_context({"text.usetex": True, "font.size": 30}):
        before = dict(mpl.rcParams.copy()), plt.get_fignums()
        figure = plot_coord_data(mup_frame(dict.fromkeys(names, 1.0)), suptitle=names[1])
        assert figure._repr_png_().startswith(b"\x89PNG")
        figure.savefig(io.BytesIO())
        assert (dict(mpl.rcParams.copy()), plt.get_fignums()) == before
    assert legend(figure) == names


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": "l2"}, "no column 'l2'"),
        ({"x": "module"}, "must hold numbers"),
        ({"name_contains": "conv"}, "No module is left"),
        ({"name_contains": "out[0"}, "not a regular expression"),
        ({"legend": "short"}, "legend must be"),
        ({"logbase": 1}, "logbase must be"),
        ({"subplot_width": 0}, "must be positive"),
        ({"quantity": "update"}, "no quantity 'update'"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        plot_coord_data(mup_frame(), **options)
