import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mupcheck.coord_check.recording.rows import Collector, Key
from mupcheck.coord_check.recording.statistics import STATISTICS, resolve


def covariances(x, diagonal=True):
    pairs = [(a, b) for i, a in enumerate(x) for j, b in enumerate(x) if diagonal or i != j]
    return np.array([np.mean(a * b) for a, b in pairs])


ORACLES = {
    "l0": lambda x: np.mean(x != 0),
    "l1": lambda x: np.abs(x).mean(),
    "l2": lambda x: np.sqrt(np.mean(x**2)),
    "max": lambda x: np.abs(x).max(),
    "mean": np.mean,
    "std": lambda x: x.std(ddof=1),
    "covl1": lambda x: np.abs(covariances(x)).mean(),
    "covl2": lambda x: np.sqrt(np.mean(covariances(x) ** 2)),
    "covoffdiagl1": lambda x: np.abs(covariances(x, False)).mean(),
    "covoffdiagl2": lambda x: np.sqrt(np.mean(covariances(x, False) ** 2)),
}
SHAPES = st.tuples(st.integers(2, 7), st.integers(1, 5))


@settings(derandomize=True, deadline=None, max_examples=60)
@given(arrays(float, SHAPES, elements=st.floats(-1e3, 1e3)), st.integers(1, 4))
def test_any_split_of_a_tensor_gives_numpys_statistics(x, parts):
    collector = Collector({"activation": resolve([*STATISTICS, torch.median])}, in_pieces=parts > 1)
    for piece in torch.from_numpy(x).tensor_split(parts):
        collector.add(Key("activation", "x"), piece)
    (row,) = collector.rows(lambda own: [own])
    for name in STATISTICS:
        assert row[name] == pytest.approx(ORACLES[name](x), rel=1e-6, abs=1e-6), name
    assert row["median"] == np.sort(x, axis=None)[(x.size - 1) // 2]


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        (["l3"], "Unknown statistic 'l3'.*l1, l2"),
        ({"width": "l1"}, "'width' is taken"),
        ([lambda x: x.sum(), lambda x: x.max()], "Name the statistics"),
    ],
)
def test_bad_choices_are_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        resolve(choices)


def test_a_statistic_must_return_one_number():
    collector = Collector({"activation": resolve([torch.abs])}, in_pieces=False)
    with pytest.raises(ValueError, match=r"'abs' returned shape \(3,\)"):
        collector.add(Key("activation", "x"), torch.ones(3))
