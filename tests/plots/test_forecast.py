import numpy as np
import pytest
from ladders import WIDTHS, curve, logs, widths
from matplotlib.figure import Figure

from mupcheck.plots import plot_back_tests, plot_forecast, plot_forecast_curve
from mupcheck.transfer import forecast


@pytest.fixture(scope="module")
def report():
    log = logs([4096]).assign(loss=lambda run: run["loss"] + (run["fraction"] > 0.475))
    return forecast(logs(WIDTHS), {"width": 4096}, log=log)


def line(axes, label):
    return next(own for own in axes.lines if own.get_label() == label).get_xydata()


def test_the_fit_is_drawn_on_the_users_axes(report, texts):
    figure = Figure()
    axes = figure.add_subplot()
    assert plot_forecast(report, ax=axes) is figure
    x, y = line(axes, "fit").T
    assert (x[0], x[-1]) == pytest.approx((64, 4096))
    np.testing.assert_allclose(y, curve(x), rtol=1e-4)
    assert figure.axes == [axes]
    assert "FAIL" in texts(axes)


def test_each_back_test_is_a_dot_at_its_distance(report):
    dots = plot_back_tests(report).axes[0].collections[0].get_offsets()
    assert sorted(dots[:, 0]) == pytest.approx([4 / 3, 1.5, 2, 2, 8 / 3, 4])


def test_the_curve_marks_where_the_run_left_the_band(report):
    axes = Figure().add_subplot()
    plot_forecast_curve(report, ax=axes, verdict=False)
    assert line(axes, "left the band")[0, 0] == 0.5
    assert line(axes, "large run")[-1] == pytest.approx([1, curve(4096) + 1])


def test_what_a_forecast_lacks_is_refused():
    report = forecast(widths(), {"width": 4096})
    with pytest.raises(ValueError, match="no 'lr'"):
        plot_forecast(report, "lr")
    with pytest.raises(ValueError, match="no curve"):
        plot_forecast_curve(report)


def test_a_notebook_shows_the_page_and_a_name_stays_text():
    runs = widths().head(2).rename(columns={"loss": "<b>"})
    page = forecast(runs, {"width": 4096}, columns={"loss": "<b>"})._repr_html_()
    assert "too few sizes" in page
    assert "data:image/png" in page
    assert "&amp;lt;b&amp;gt;" in page
