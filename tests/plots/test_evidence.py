"""Each finding's own figure, and the exact check's."""

from dataclasses import replace

import numpy as np
import power_laws
import pytest
import torch
from small_checks import Net, adam, run

from mupcheck.coord_check import load
from mupcheck.plots import (
    plot_comparison,
    plot_coordinates,
    plot_errors,
    plot_finding,
    render_page,
    write_files,
)


def large_init(width):
    model = Net(width)
    model.hidden.weight.data *= model.m**0.5
    return model


def slope(figure):
    x, y = figure.axes[0].lines[-1].get_data()
    return np.polyfit(np.log(x), np.log(y), 1)[0]


def dots(axes):
    return [x for marks in axes.collections[1:] for x, _ in marks.get_offsets()]


def test_a_derived_quantity_is_drawn_from_a_new_report_and_from_one_without_points(tmp_path):
    run(large_init, method="statistical").save(tmp_path, figures=())
    report = load(tmp_path)
    (finding,) = report.findings
    assert finding.quantity == "init_gain" not in set(report.data["quantity"])
    # Torch draws with a variance of 1 / (3 fan-in), here times m = width / 32.
    assert [mean for _, _, mean, _ in finding.points] == pytest.approx(
        [(m / 3) ** 0.5 for m in (1, 4, 16)], rel=0.05
    )
    for cited in (finding, replace(finding, points=())):
        assert slope(plot_finding(report, cited)) == pytest.approx(0.5, abs=0.02)
    assert report.subject == "Net, Adam, learning rate 0.01 at width 32"


def test_rows_that_disagree_with_a_finding_are_not_drawn_as_its_evidence(texts):
    report = power_laws.report(faults={"first.weight": 1.0})
    figure = plot_finding(report, report.findings[0])
    assert slope(figure) == pytest.approx(1)
    assert "Effective update" in texts(figure)
    with pytest.raises(ValueError, match="no numbers"):
        plot_finding(report, replace(report.findings[0], exponent=0.5))
    with pytest.raises(ValueError, match="no exact check"):
        plot_errors(report)


def test_a_fault_that_no_line_shows_is_drawn_above_them(texts):
    """Late in training all groups get one rate: m = 16 times too much for the hidden layer."""

    def with_floor(model):
        optimizer = adam(model)
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100, eta_min=6e-4)

    report = run(optimizer=with_floor, method="auto", steps=2)
    assert [finding.kind for finding in report.findings] == ["rates-overwritten"]
    for figure in (plot_errors(report), plot_coordinates(report), plot_comparison({"a": report})):
        assert figure.axes[0].get_title("left").startswith("① Learning rate (relative")
        assert figure.axes[0].lines[-1].get_ydata()[0] == 1
        assert slope(figure) == pytest.approx(report.findings[0].exponent)
    assert "in a finding" not in texts(plot_errors(report))


def test_a_fault_without_numbers_is_told_and_one_that_a_line_shows_is_not_repeated(texts):
    report = power_laws.report(faults={"first.weight": 1.0})
    assert len(plot_coordinates(report, steps=[2]).axes) == 2
    report.findings[0] = replace(report.findings[0], names=("second",), exponent=np.nan)
    told, _, _ = plot_coordinates(report, steps=[2]).axes
    assert any(text.startswith("hidden-rate-unscaled: second. Divide") for text in texts(told))


def test_an_exact_check_alone_has_a_page_and_a_figure_of_its_errors(tmp_path, texts):
    report = run(optimizer=lambda model: adam(model, hidden=-0.75), method="exact")
    inits, steps = (figure := plot_errors(report)).axes
    assert ([text.get_text() for text in steps.texts], "① hidden.weight" in texts(figure)) == (
        ["+0.25"],
        True,
    )
    errors = dots(steps)
    assert sorted(errors)[-2] < 1e-3
    assert len(errors) == len(dots(inits)) == 4
    assert [path.name for path in write_files(report, tmp_path)] == ["errors.png", "report.html"]
    assert "Net, Adam, learning rate 0.01 at width 32" in render_page(report)
    with pytest.raises(ValueError, match="Use plot_errors"):
        plot_coordinates(report)
