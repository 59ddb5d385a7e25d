import pytest

from mupcheck.launch.placeholders import fill, fix


@pytest.mark.parametrize(
    ("argument", "filled"),
    [
        ("--n={width},{4*width},{ width // 64 },{seed + 1}", "--n=96,384,1,3"),
        ("{width/32} {width/32.0} {width/64} {(width/24)**-0.5}", "3 3.0 1.5 0.5"),
        ('{"dim": {width}, "a": {"b": 1}}', '{"dim": 96, "a": {"b": 1}}'),
        ("${HOME} {{name}} {1..3} {scratch}/out", "${HOME} {name} {1..3} /s/out"),
    ],
)
def test_placeholders(argument, filled):
    assert fill(argument, {"width": 96, "seed": 2, "scratch": "/s"}) == filled


@pytest.mark.parametrize(
    ("argument", "filled"),
    [
        ("{lr} {lr/10} {4*lr}", "0.25 0.025 1.0"),
        ("{lr*256/width} {eps*width}", "1.0 0.00064"),
        ("{name} {{lr}} {width}", "a {width} $(b) {lr} 64"),
    ],
)
def test_values_are_filled_in_at_once_or_before_the_width(argument, filled):
    values = {"lr": 0.25, "eps": 1e-5, "name": "a {width} $(b)"}
    assert fill(argument, {"width": 64, **values}) == filled
    assert fill(fix(argument, values), {"width": 64}) == filled
