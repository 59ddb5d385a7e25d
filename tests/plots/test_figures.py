from dataclasses import replace

import numpy as np
import pandas as pd
import power_laws
import pytest
from matplotlib.colors import rgb_to_hsv
from numpy.testing import assert_allclose

from mupcheck.coord_check.report import Exemption
from mupcheck.plots import plot_comparison, plot_coordinates, plot_exponents
from mupcheck.plots.evidence import curves_of
from mupcheck.plots.palette import by_layer


def with_rows(report, *frames):
    return replace(report, data=pd.concat([report.data, *frames]))


def test_rows_are_the_judged_quantities_and_probes_but_no_bookkeeping():
    extras = ["lr", "gradient", "sharpness", "attention"]
    report = with_rows(power_laws.report(), *(power_laws.frame({"a": 0}, name) for name in extras))
    figure = plot_coordinates(report, steps=[2])
    rows = [axes.get_ylabel().removesuffix(" (l1)") for axes in figure.axes]
    assert rows == ["Activations", "Effective updates", "Attention logits", "Sharpness"]


def test_the_culprit_is_marked_and_a_vanishing_update_is_named(texts):
    report = power_laws.report(("a", "b", "c"), {"a.weight": 0.5, "b.weight": -1.0})
    report.findings.pop()
    activations, updates = plot_coordinates(report, steps=[2]).axes
    assert {"① a.weight  +0.50", "b.weight  -1.00"} <= set(texts(updates))
    assert not any("①" in text for text in texts(activations))


def test_a_weight_blamed_for_activations_marks_its_module(texts):
    report = power_laws.report(faults={"second.weight": 1.0})
    report.findings[0] = replace(report.findings[0], quantity="twin_init")
    assert curves_of(report, "activation").culprits == {"second": 1}
    report.findings[0] = replace(report.findings[0], quantity="activation")
    assert "① second  +0.00" in texts(plot_coordinates(report, quantities=["activation"]))


def test_a_multiplier_is_drawn_with_the_layer_that_it_belongs_to():
    """`head(x) / m` is flat, as is `hidden` in `head(hidden(x) / m)`, where m is the readout's."""
    frame = power_laws.frame
    report = with_rows(
        power_laws.report(("hidden",), {"head.weight": 1.0}),
        frame({"head": 1.0}),
        frame({"hidden.weight": 0.0, "head.weight": 0.5}, "layer_output"),
        frame({"hidden.weight": 1.0, "head.weight": 0.0}, "output_size"),
        frame(
            dict.fromkeys(["hidden", "hidden.weight", "head", "head.weight"], -1.0), "multiplier"
        ),
    )
    for quantity in ("activation", "update"):
        assert_allclose(curves_of(report, quantity).exponents, 0, atol=1e-9)


def test_an_exempt_line_is_not_named_and_does_not_set_the_scale(texts, drawn):
    noise = power_laws.frame({"key.bias": 2.0}, "update", steps=(2,))
    report = with_rows(power_laws.report(), noise.assign(l1=noise["l1"] * 1e-12))
    report.exemptions = [Exemption(names=("key.bias",), reason="It has no true gradient.")]
    figure = plot_coordinates(report, quantities=["update"])
    assert figure.axes[0].get_ylim()[0] > 0.1
    assert "zero" in drawn(figure.axes[0])
    assert "not judged" in texts(figure)
    assert not any("+2.00" in text for text in texts(figure))


def test_a_long_run_keeps_its_ends_and_the_cited_step():
    report = power_laws.report(faults={"first.weight": 1.0})
    report.data = power_laws.frame({"first.weight": 1.0}, "update", steps=range(1, 41))
    report.findings[0] = replace(report.findings[0], t=17)
    titles = [axes.get_title("left").split()[0] for axes in plot_coordinates(report).axes]
    assert titles == ["t=1", "t=2", "t=3", "t=4", "t=17", "t=40"]


@pytest.mark.parametrize("stack", ["blocks", "encoder.0.blocks"])
def test_along_depth_the_blocks_add_up_to_one_line(drawn, texts, stack):
    rows = [
        (depth, 0, 2, "update", f"{stack}.{block}.weight", 0, 0.5)
        for depth in (2, 4, 8)
        for block in range(depth)
    ]
    data = pd.DataFrame(rows, columns=["depth", "seed", "t", "quantity", "module", "call", "l1"])
    report = power_laws.report(faults={f"{stack}.7.weight": 1.0}, data=data, axis="depth")
    (axes,) = plot_coordinates(report).axes
    assert_allclose(drawn(axes)["lines"].get_segments(), [[[2, 0.5], [4, 1], [8, 2]]])
    assert f"① {stack}.*.weight  +1.00" in texts(axes)
    assert f"① {stack}.*.weight" in texts(plot_exponents(report))


def test_a_comparison_shares_axes_and_shows_first_updates_as_ratios(drawn, texts):
    good = power_laws.report()
    late = power_laws.frame({"late.weight": 1.0}, "update", steps=(2, 3, 4))
    late["l1"] *= late["t"].map({2: 0.0, 3: 5.0, 4: 1.0}) * late["width"] ** (late["t"] - 3.0)
    bad = with_rows(power_laws.report(verdict="fail"), late)
    figure = plot_comparison({"muP": good, "SP": bad})
    _, _, flat, growing = figure.axes
    assert flat.get_ylim() == growing.get_ylim()
    assert flat.get_xlim() == growing.get_xlim()
    assert_allclose(drawn(growing)["lines"].get_segments()[-1][:, 1], [1, 2, 4, 8])
    assert {"muP", "PASS", "SP", "FAIL"} <= {text.strip() for text in texts(figure)}


def test_the_heat_map_folds_blocks_and_keeps_the_worst(texts):
    report = power_laws.report(power_laws.transformer(33), {"blocks.20.mlp.up.weight": 0.75})
    (axes, _) = plot_exponents(report, quantities=["update"]).axes
    assert "① blocks.*.mlp.up.weight (x33)" in texts(axes)
    assert [text.get_text() for text in axes.texts if text.get_weight() == "bold"] == ["+0.75"]
    red, _, blue, _ = axes.collections[0].get_facecolors().T
    assert (len(red), (red - blue > 0.2).sum()) == (200, 1)


def test_the_experts_of_all_blocks_share_a_row(texts):
    names = [f"blocks.{block}.experts.{expert}.up" for block in range(2) for expert in range(16)]
    report = power_laws.report(data=power_laws.frame(dict.fromkeys(names, 0.0), steps=(1,)))
    assert "blocks.*.experts.*.up (x32)" in texts(plot_exponents(report))


def test_the_heat_map_of_unlike_names_drops_the_mildest(texts):
    slopes = {f"layer{index}": index / 100 for index in range(70)}
    report = power_laws.report(data=power_laws.frame(slopes, steps=(1,)))
    shown = texts(plot_exponents(report))
    assert {"layer10", "layer69", "Activations (worst 60 of 70)"} <= set(shown)
    assert "layer9" not in shown


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (0.0, "zero"), (1e308, "no fit")])
def test_a_run_with_nothing_to_fit_still_draws(texts, value, word):
    data = power_laws.report().data.query("width == 64 and t == 2").assign(l1=value)
    report = power_laws.report(data=data, verdict="inconclusive")
    assert word in texts(plot_exponents(report))
    assert plot_comparison({"run": report})._repr_png_().startswith(b"\x89PNG")


def test_colour_tells_the_kind_and_shade_the_depth():
    names = [*power_laws.transformer(3), "blocks.0.mlp.up.weight"]
    colours = by_layer(names).colours
    shallow, deep, other = (
        rgb_to_hsv(colours[f"blocks.{name}"]) for name in ("0.mlp.up", "2.mlp.up", "0.attn.qkv")
    )
    assert shallow[0] == pytest.approx(deep[0])
    assert shallow[2] > deep[2]
    assert abs(shallow[0] - other[0]) > 0.2
    assert colours["blocks.0.mlp.up.weight"] == colours["blocks.0.mlp.up"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantities": ["fisher"]}, "choose among .'activation', 'update'."),
        ({"steps": [9]}, "choose among .1, 2."),
        ({"statistic": "l2"}, "No statistic 'l2'"),
    ],
)
def test_what_was_not_recorded_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        plot_coordinates(power_laws.report(), **options)


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match="cannot share axes"):
        plot_comparison({"a": power_laws.report(), "b": power_laws.report(axis="depth")})
    with pytest.raises(ValueError, match="at least one"):
        plot_comparison({})
    with pytest.raises(TypeError, match="judge"):
        plot_coordinates(power_laws.report().data)
