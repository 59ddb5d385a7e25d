import math

import pytest
import torch

from mupcheck.models.losses import LOSSES

# The softmax of this row is (1/4, 3/4).
LOGITS = torch.tensor([[[0.0, math.log(3)]] * 3] * 2)
ONES = torch.ones(2, 3, dtype=torch.long)


@pytest.mark.parametrize("output", [LOGITS, (LOGITS, None), {"logits": LOGITS}])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("auto", math.log(4 / 3)),
        ("cross_entropy", math.log(4 / 3)),
        ("nll", -math.log(3)),
        ("mse", (math.log(3) - 1) ** 2 / 2),
        ("l1", (math.log(3) - 1) / 2),
    ],
)
def test_value_on_class_labels(name, expected, output):
    assert LOSSES[name](output, ONES).item() == pytest.approx(expected, rel=1e-5)


def test_a_column_of_predictions_is_not_broadcast_against_its_targets():
    values = torch.tensor([1.0, 2.0, 3.0])
    assert LOSSES["auto"](values[:, None], values + 2) == 4


@pytest.mark.parametrize(
    ("name", "target"), [("cross_entropy", ONES.float()), ("mse", ONES.float())]
)
def test_targets_that_do_not_fit_are_refused(name, target):
    with pytest.raises(ValueError, match=r"output is \(2, 3, 2\)"):
        LOSSES[name](LOGITS, target)
