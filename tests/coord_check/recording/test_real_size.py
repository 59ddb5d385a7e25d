"""Large tensors are sampled and small updates stay exact, whatever the precision."""

import copy

import pytest
import torch
import torch.nn.functional as F
from small_checks import l1, record, value
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from mupcheck.coord_check import TorchEngine
from mupcheck.coord_check.recording import host
from mupcheck.coord_check.recording.reductions import Reducer, fetch

PRODUCTS = ("mm", "addmm", "bmm")


def trained(model, x, **options):
    """The rows of one update, and the model after it."""
    built = []
    frame = record(lambda: built.append(copy.deepcopy(model)) or built[-1], x, **options)
    return frame, built[-1]


class Products(TorchDispatchMode):
    """Notes each matrix product's result. With `tf32`, rounds its factors as a GPU would."""

    def __init__(self, tf32=False):
        super().__init__()
        self.tf32, self.results = tf32, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket.__name__ not in PRODUCTS or args[-1].is_meta:
            return function(*args, **(kwargs or {}))
        if self.tf32:
            args = (
                *args[:-2],
                *(((x.view(torch.int32) + 4096) & -8192).view(x.dtype) for x in args[-2:]),
            )
        result = function(*args, **(kwargs or {}))
        self.results.append((result.dtype, result.shape))
        return result


def draw(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def test_a_warm_ups_tiny_update_does_not_drown_in_tf32():
    model, x = nn.Linear(256, 256, bias=False), draw(16, 256)
    with Products(tf32=True):
        frame, new = trained(model, x, optimizer=lambda m: torch.optim.Adam(m.parameters(), 1e-6))
    expected = x.double() @ (new.weight.double() - model.weight.double()).T
    assert value(frame, "update", "weight", t=2) == pytest.approx(l1(expected), rel=1e-3)


def test_under_bf16_no_product_is_added_in_fp32():
    model, x = nn.Linear(32, 32), draw(16, 32)
    options = {"device": None, "engine": TorchEngine("cpu", precision="bf16")}
    with Products() as products:
        frame, new = trained(model, x, **options)
    assert {dtype for dtype, _ in products.results} == {torch.bfloat16}
    expected = x @ (new.weight - model.weight).T
    assert value(frame, "update", "weight", t=2) == pytest.approx(l1(expected), rel=5e-3)


class Large(nn.Module):
    """Each kind of operation, on tensors above the size at which sampling begins."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm = nn.Embedding(500, 160), nn.LayerNorm(160)
        self.gain, self.shift = nn.Parameter(torch.ones(160)), nn.Parameter(torch.zeros(512, 160))
        self.conv, self.head = nn.Conv1d(160, 160, 1), nn.Linear(160, 200)

    def features(self, tokens):
        x = self.norm(self.embed(tokens)) * self.gain + self.shift
        heads = x.unflatten(-1, (2, 80)).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads.roll(1, -1), heads, scale=0.01)
        return self.conv((x + mixed.transpose(1, 2).flatten(2)).mT).mT

    def forward(self, tokens):
        return self.head(self.features(tokens))


def test_a_sample_of_tokens_estimates_the_rows_of_all_of_them():
    tokens = torch.randint(500, (4, 512), generator=torch.Generator().manual_seed(0))
    options = {"optimizer": lambda m: torch.optim.AdamW(m.parameters(), 1e-3)}
    model = Large()
    with Products() as products:
        frame, new = trained(model, tokens, **options)
    # Two steps and eval mode apply the head to all tokens, and one replay to a sample.
    heads = [shape[0] for _, shape in products.results if shape[1:] == (200,) and shape[0] != 160]
    assert sorted(heads) == [2**14 // 200, 2048, 2048, 2048]

    update = new.features(tokens) @ (new.head.weight - model.head.weight).T
    assert value(frame, "update", "head.weight", t=2) == pytest.approx(l1(update), rel=0.03)
    assert value(frame, "activation", "head", t=2) == pytest.approx(l1(new(tokens)), rel=1e-5)

    whole, _ = trained(model, tokens, statistics=["max"], **options)  # No sample estimates a max.
    assert value(whole, "update", "head.weight", t=2) == pytest.approx(l1(update), rel=1e-4)
    assert list(frame.module) == list(whole.module)
    assert list(frame.l1) == pytest.approx(list(whole.l1), rel=0.05)


@pytest.mark.parametrize(
    "shape", [(), (7,), (300, 1000), (2, 3, 300, 100), (300_000,), (90_000, 2), (2100, 1001)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_on_host", [True, False])
def test_sizes_are_those_of_float64_in_any_shape(shape, dtype, is_on_host, monkeypatch):
    monkeypatch.setattr(host, "is_on_host", lambda x: is_on_host)
    x, reducer = (draw(shape) + 3).to(dtype), Reducer()
    sizes = [reducer.now(x), reducer.later(x), reducer.later(x, x, times=0.5) * 2]
    reducer.flush()
    fetch(slot for size in sizes for slot in size.above)
    assert [size.evaluate() for size in sizes] == pytest.approx([l1(x)] * 3, rel=2e-5)


def test_a_measured_tensor_can_still_be_freed_as_fsdp_frees_it():
    x = draw(8, 4)
    assert Reducer().now(x.T).evaluate() == pytest.approx(l1(x))
    x.untyped_storage().resize_(0)
