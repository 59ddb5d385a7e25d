import pytest

from mupcheck.launch.placeholders import fill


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
