"""A run's losses are read as the script meant them."""

import json
import math

import pytest

from mupcheck.transfer.commands.metrics import metric_of


def read(tmp_path, metric, text):
    (tmp_path / "file").write_text(text, newline="")
    return metric_of(metric).read(tmp_path / "file")


@pytest.mark.parametrize(
    ("pattern", "line", "loss"),
    [
        ("val loss ([0-9.]+)", "val loss 2.5.", 2.5),
        ("val loss ([0-9.]+)", "lr 1e-05, val loss nan", math.nan),
        (r"val loss (\d+\.\d{4}),", "val loss inf, more", math.inf),
        ("val loss ([0-9.]+)", "val loss 1.5e+07", 1.5e7),
        ("val loss ([0-9.]+)", "val loss 2.5\nval loss val loss 2.52.5", 2.5),
        ("val loss ([0-9.]+)", "val loss -0.25", -0.25),
        ("val loss.*?([0-9.]+)", "val loss: NaN, time 3.2", math.nan),
        ("val loss ([0-9.]+)", "val loss \x1b[1m2.5\x1b[0m", 2.5),
        ("val loss ([0-9.]+)", "val loss 3\rval loss 2.5\rinfo: done", 2.5),
        (r"val loss (\S+)", "val loss 2.5\nval loss improved", 2.5),
        (r"(val|test) loss (?P<loss>\S+)", "test loss 2.5", 2.5),
    ],
)
def test_the_last_match_is_the_loss(tmp_path, pattern, line, loss):
    points = read(tmp_path, pattern, f"val loss 9.0000, at first\n{line}\n")
    assert points[0] == (1, 9)
    assert points[-1].loss == pytest.approx(loss, nan_ok=True)


HISTORY = [{"loss": 3, "step": 5}, {"val": 2.5, "step": 10}, {"val": 1.25, "step": 20}]


@pytest.mark.parametrize(
    ("metric", "text"),
    [
        ("a.json:val", json.dumps({"global_step": 20, "log_history": HISTORY})),
        ("a.jsonl:val", "\n".join(map(json.dumps, HISTORY))),
        ("a.csv:val", "loss,step,val\n3,5,\n,10,2.5\n,20,1.25\n1,21,\n"),
        ("a.csv:val/loss", "\ufeffStep;val/loss\r\n10;2,5\r\n20;1,25\r\n"),
        (r"(?P<step>\d+): a\.json:(.*)", "10: a.json:2.5\n20: a.json:1.25"),
    ],
)
def test_a_curve_has_the_scripts_steps(tmp_path, metric, text):
    assert read(tmp_path, metric, text) == [(10, 2.5), (20, 1.25)]


@pytest.mark.parametrize(
    ("metric", "text", "message"),
    [
        ("a.json:loss", '{"train": {"loss": 1}, "val": {"loss": 2}}', "train.loss or val.loss"),
        ("a.json:loss", '{"eval_loss": 1}', "Its keys: eval_loss"),
        ("a.json:loss", '{"loss": true}', "not a number"),
        ("a.csv:loss", "step,val\n1,2\n", "no header with the columns loss"),
        ("val loss", "", "needs one group"),
        ("loss ([0-9]", "", "no regular expression"),
    ],
)
def test_a_mistake_is_named(tmp_path, metric, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, metric, text)
