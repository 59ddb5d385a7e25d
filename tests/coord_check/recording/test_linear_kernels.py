"""Layers whose product is hidden in a kernel, as fp8's and TransformerEngine's are."""

import pytest
import torch
from small_checks import record, value
from torch import nn


class InFp8(torch.autograd.Function):
    @staticmethod
    def forward(context, x, transposed, factor):
        context.save_for_backward(x, transposed)
        with torch._C.DisableTorchFunction():
            x, transposed = (own.to(torch.float8_e4m3fn).float() for own in (x, transposed))
            return factor * x @ transposed

    @staticmethod
    def backward(context, signal):
        x, transposed = context.saved_tensors
        return signal @ transposed.T, x.T @ signal, None


class Hidden(nn.Linear):
    factor = 1.0

    def forward(self, x):
        return InFp8.apply(x, self.weight.t(), self.factor) + self.bias


class Scaled(Hidden):
    factor = 0.5


def rows_of(kind):
    batch = torch.randn(16, 8, generator=torch.Generator().manual_seed(0))
    return record(lambda: nn.Sequential(nn.Linear(8, 16), kind(16, 16)), batch)


def test_its_updates_are_those_of_a_plain_layer():
    hidden, plain = rows_of(Hidden), rows_of(nn.Linear)
    for name in ("1.weight", "1.bias"):
        expected = value(plain, "update", name, t=2)
        assert value(hidden, "update", name, t=2) == pytest.approx(expected, rel=0.05)
    assert "opaque" not in set(hidden["quantity"])


def test_a_kernel_that_computes_something_else_is_not_taken_for_one():
    assert rows_of(Scaled).query("quantity == 'update' and module == '1.weight'").empty
