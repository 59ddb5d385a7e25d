"""Every figure in the user's own figure or axes, without its verdict, and as a file."""

import inspect
import io
import itertools
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import ladders
import matplotlib as mpl
import numpy as np
import pandas as pd
import power_laws
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text
from small_checks import adam, run
from small_sweeps import bowls

from mupcheck import plots, transfer
from mupcheck.plots.palette import by_layer, by_value

LONG = "model.language_model.decoder.layers.0.feed_forward.shared_expert.$gate_up_projection$"
VERDICTS = ("PASS", "FAIL", "INCONCLUSIVE", "TUNED", "①")


def failed():
    report = power_laws.report((LONG,), {f"{LONG}.weight": 1.0})
    return replace(report, data=report.data.query("t == 2"))


def sweep():
    report = transfer.judge(bowls({32: -6.25, 128: -6.5}, seeds=1))
    report.curves = pd.concat(report.data.assign(step=t, split="train") for t in (1, 2))
    return report


def search():
    trials = pd.DataFrame({"trial": [0, 1], "state": "complete", "loss": [2.0, 1.0], LONG: [1, 2]})
    space, reruns = {LONG: transfer.Range(0.5, 4)}, trials.assign(seed=1)
    return transfer.TuneReport(space=space, trials=trials, reruns=reruns, size=32)


@pytest.fixture(scope="module")
def arguments():
    """By function: what it is given, and how many axes it takes."""
    report, exact = failed(), run(optimizer=partial(adam, hidden=0), method="exact")
    curved = power_laws.report(data=power_laws.frame({"": 0.5}, "sharpness"))
    forecast = transfer.forecast(ladders.logs(ladders.WIDTHS), {"width": 4096})
    return {
        "plot_back_tests": ([forecast], 1),
        "plot_comparison": ([{LONG: report}], 2),
        "plot_coord_data": ([report.data], 1),
        "plot_coordinates": ([report], 2),
        "plot_curvature": ([curved], 1),
        "plot_edits": ([np.ones((2, 3))], 1),
        "plot_errors": ([exact], 2),
        "plot_exponents": ([report], 2),
        "plot_finding": ([report, report.findings[0]], 1),
        "plot_forecast": ([forecast], 1),
        "plot_forecast_curve": ([forecast], 1),
        "plot_search": ([search()], 2),
        "plot_sweep": ([sweep()], 1),
        "plot_training": ([sweep()], 1),
    }


def overhang(figure):
    """By how many inches the drawing leaves the figure."""
    box = figure.get_tightbbox()
    return max(-box.x0, -box.y0, box.x1 - figure.get_figwidth(), box.y1 - figure.get_figheight())


def has_verdict(figure):
    return any(word in text.get_text() for text in figure.findobj(Text) for word in VERDICTS)


@pytest.mark.parametrize("name", [name for name in plots.__all__ if name.startswith("plot_")])
@pytest.mark.filterwarnings("error")
def test_a_figure_fits_its_own_canvas_and_the_users_figure_and_axes(name, arguments):
    given, count = arguments[name]
    draw = partial(getattr(plots, name), *given)
    plain = {"verdict": False} if "verdict" in inspect.signature(draw).parameters else {}
    with mpl.rc_context({"font.family": "STIXGeneral", "font.size": 8}):
        before = dict(mpl.rcParams.copy())
        own, page, panels = draw(), Figure((5.5, 4.5)), Figure((7, 3))
        assert draw(fig=page, **plain) is page
        axes = panels.subplots(1, count, squeeze=False)
        assert draw(ax=axes, **plain) is panels
        assert max(overhang(own), overhang(page)) <= 0
        assert dict(mpl.rcParams.copy()) == before
    assert all(panel.has_data() for panel in axes.flat)
    assert has_verdict(own) == (bool(plain) and name != "plot_finding")
    assert not has_verdict(page)
    assert not has_verdict(panels)


@pytest.mark.filterwarnings("error")
def test_a_layout_engine_makes_room_in_subfigures_and_around_axes():
    figure = Figure((6, 6), layout="constrained")
    upper, lower = figure.subfigures(2, height_ratios=[3, 2])
    plots.plot_sweep(sweep(), fig=upper)
    axes = lower.subplots()
    with mpl.rc_context({"text.usetex": True}):  # No TeX is started for our text.
        assert plots.plot_coordinates(failed(), quantities=["update"], ax=axes) is figure
    figure.draw_without_rendering()
    assert overhang(figure) <= 0
    assert axes.get_legend().get_window_extent().y1 < axes.xaxis.label.get_window_extent().y0
    assert upper.axes[0].bbox.height > figure.dpi
    names = [text for text in figure.findobj(Text) if "$" in text.get_text()]
    assert {text.get_parse_math() for text in names} == {False}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (lambda: {"ax": Figure().subplots()}, ValueError, "2 x 1 panels, and ax has 1"),
        (lambda: {"ax": Figure()}, TypeError, "ax must be"),
        (lambda: {"fig": Figure().subplots()}, TypeError, "fig must be"),
        (lambda: {"ax": [], "fig": Figure()}, ValueError, "not both"),
        (lambda: {"fig": Figure((1, 1))}, ValueError, "too small"),
    ],
)
def test_a_place_that_cannot_hold_the_figure_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        plots.plot_coordinates(failed(), **options())


def test_text_stays_text_in_vector_files(tmp_path):
    report = power_laws.report(faults={"first.weight": 1.0})
    figure = plots.plot_finding(report, report.findings[0])
    figure.savefig(tmp_path / "a.svg")
    words = ElementTree.parse(tmp_path / "a.svg").iterfind(".//{*}text")
    assert {"first.weight, t=2", "+1.00", "width", "256"} <= {word.text for word in words}
    figure.savefig(tmp_path / "a.pdf")
    assert b"/CIDFontType2" in (tmp_path / "a.pdf").read_bytes()
    with PdfPages(pages := io.BytesIO()) as document:
        document.savefig(figure)
    assert b"/Type3" in pages.getvalue()
    assert b"/CIDFontType2" not in pages.getvalue()


# Machado, Oliveira and Fernandes (2009), at full severity, on linear RGB.
EYES = {
    "protan": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deutan": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritan": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
XYZ_OVER_WHITE = [[0.434, 0.376, 0.190], [0.213, 0.715, 0.072], [0.018, 0.109, 0.873]]


def least_difference(colours, eye):
    """In CIELAB, where 2 is just noticeable."""
    seen = (np.array([to_rgb(colour) for colour in colours]) ** 2.2 @ np.transpose(eye)).clip(0, 1)
    x, y, z = np.cbrt(XYZ_OVER_WHITE @ seen.T)
    lab = np.c_[116 * y, 500 * (x - y), 200 * (y - z)]
    return min(np.linalg.norm(a - b) for a, b in itertools.combinations(lab, 2))


@pytest.mark.parametrize("eye", EYES.values(), ids=EYES)
def test_kinds_of_layer_stay_apart_under_colour_blindness(eye):
    entries = by_layer([*power_laws.transformer(2), "conv", "gate"]).entries
    assert len(entries) == 7
    assert least_difference([entry.get_color() for entry in entries], eye) > 15


def test_red_and_green_would_not_and_in_grey_the_markers_differ(drawn):
    assert least_difference(["tab:red", "tab:green"], EYES["deutan"]) < 15
    assert len(set(by_value("abcdefghi").markers.values())) == 9
    (axes,) = plots.plot_coord_data(power_laws.frame({"a": 0, "b": 0}, steps=(1,))).axes
    assert len({path.vertices.tobytes() for path in drawn(axes)["points"].get_paths()}) == 2
