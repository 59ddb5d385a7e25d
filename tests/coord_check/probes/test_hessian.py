"""Every estimate against the dense Hessian, from torch.autograd.functional, in float64."""

import copy
import gc
import math
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import LlamaConfig, LlamaForCausalLM

from mupcheck.coord_check.probes import hessian_diagonal, hessian_trace, sharpness

LABEL_WORDS = [3, 7, 9]


def dense_hessian(model, total_loss, names=None):
    chosen = {n: p.detach() for n, p in model.named_parameters() if names is None or n in names}

    def loss_at(vector):
        parts = vector.split([p.numel() for p in chosen.values()])
        values = {n: part.view_as(chosen[n]) for n, part in zip(chosen, parts, strict=True)}
        return total_loss(lambda *args, **kwargs: functional_call(model, values, args, kwargs))

    with sdpa_kernel(SDPBackend.MATH):
        return torch.autograd.functional.hessian(loss_at, joined(chosen))


def joined(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def exact_error(dense, samples):
    """The variance of z_i (Hz)_i is the sum of the squares of the row's other entries."""
    return ((dense - dense.diag().diag()).square().sum(1) / samples).sqrt()


def assert_within_error(estimate, dense, samples):
    values, errors = joined(estimate), joined(estimate.standard_error)
    assert_close(errors, exact_error(dense, samples), rtol=0.4, atol=1e-9)
    assert ((values - dense.diag()).abs() <= 4.5 * errors + 1e-9).all()
    assert abs(estimate.trace.value - dense.trace()) <= 4 * estimate.trace.standard_error


@pytest.fixture(scope="module")
def small():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.LayerNorm(5), nn.Linear(5, 3)).double()
    data = [(torch.randn(6, 3).double(), torch.randint(3, (6,))) for _ in range(2)]
    dense = dense_hessian(model, lambda f: sum(F.cross_entropy(f(x), y) for x, y in data) / 2)
    return model, data, dense


def two_rates(model):
    """The first layer at 0.5, the last at 0.02, and the norm in no optimizer."""
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[3].parameters()}]
    rates = torch.tensor([0.5] * 20 + [0.0] * 10 + [0.02] * 18, dtype=torch.float64)
    return torch.optim.SGD(groups, lr=0.02), rates


def test_diagonal_lies_within_its_stated_error(small):
    model, data, dense = small
    estimate = hessian_diagonal(model, iter(data), F.cross_entropy, samples=200)
    assert {n: v.shape for n, v in estimate.items()} == {
        n: p.shape for n, p in model.named_parameters()
    }
    assert_within_error(estimate, dense, 200)
    with pytest.raises(AssertionError):  # The errors are small enough to tell a wrong diagonal.
        assert_within_error(estimate, dense + dense.diag().diag(), 200)


def test_traces_raw_and_scaled(small):
    model, data, dense = small
    optimizer, rates = two_rates(model)
    for own, matrix in [(None, dense), (optimizer, (rates[:, None] * dense + dense * rates) / 2)]:
        value, error = hessian_trace(model, data, F.cross_entropy, optimizer=own, samples=100)
        assert error == pytest.approx(2**0.5 * float(exact_error(matrix, 100).norm()), rel=0.3)
        assert abs(value - matrix.trace()) < 4 * error


def test_sharpness_raw_and_scaled(small):
    model, data, dense = small
    optimizer, rates = two_rates(model)
    scaled = rates.sqrt()[:, None] * dense * rates.sqrt()
    for own, matrix in [(None, dense), (optimizer, scaled)]:
        value = sharpness(model, data, F.cross_entropy, optimizer=own, tolerance=1e-7)
        assert value == pytest.approx(float(torch.linalg.eigvalsh(matrix)[-1]), rel=1e-10)


class Quadratic(nn.Module):
    def __init__(self, curvatures):
        super().__init__()
        self.curvatures = torch.tensor(curvatures, dtype=torch.float64)
        self.w = nn.Parameter(torch.ones_like(self.curvatures))
        self.unused = nn.Parameter(torch.ones(1, dtype=torch.float64))

    def forward(self, _):
        return (self.curvatures * self.w**2).sum() / 2


@pytest.mark.parametrize(
    "curvatures", [[-50.0, 1.0, 2.0], [3.0], [0.0, 0.0], [1.0] * 200_000 + [1.2]], ids=len
)
def test_sharpness_is_the_largest_eigenvalue_not_the_largest_magnitude(curvatures):
    assert sharpness(Quadratic(curvatures), [[0]]) == pytest.approx(max(curvatures))


def test_a_diagonal_hessian_is_exact_and_one_sample_has_no_error():
    estimate = hessian_diagonal(Quadratic([-50.0, 1.0]), [[0]], samples=1)
    assert joined(estimate).tolist() == [-50.0, 1.0, 0.0]
    assert joined(estimate.standard_error).isnan().all()


def test_a_diagonal_hessians_trace_is_exact():
    model = Quadratic([-50.0, 1.0])
    assert hessian_trace(model, [[0]]) == (-49, 0)
    assert hessian_trace(model, [[0]], optimizer=torch.optim.SGD([model.w], 0.5)) == (-24.5, 0)


def test_too_few_iterations_are_reported():
    with pytest.warns(UserWarning, match="did not converge"):
        assert sharpness(Quadratic(np.linspace(0, 1, 500)), [[0]], iterations=6) < 1


def test_a_nan_loss_gives_nan():
    assert math.isnan(sharpness(Quadratic([math.nan]), [[0]]))


def last_token_loss(output, target):
    return F.cross_entropy(output.logits[:, -1, LABEL_WORDS], target)


@pytest.fixture(scope="module")
def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 12, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, use_cache=False)
    config.initializer_range = 0.5
    model = LlamaForCausalLM(config).double()
    assert model.config._attn_implementation == "sdpa"
    return model, torch.randint(12, (4, 6))


@pytest.mark.parametrize("loss", [None, last_token_loss], ids=["sequence", "last token"])
def test_llama_with_fused_attention(llama, loss):
    model, tokens = llama
    labels = tokens if loss is None else torch.tensor([0, 2, 1, 0])
    patterns = ["*.k_proj.weight", "model.norm.weight"]
    data = [{"input_ids": tokens, "labels": labels}]
    estimate = hessian_diagonal(model, data, loss, samples=100, parameters=patterns)

    def total(f):
        return f(**data[0]).loss if loss is None else loss(f(tokens), labels)

    dense = dense_hessian(model, total, estimate.keys())
    assert dense.shape == (40, 40)
    assert_within_error(estimate, dense, 100)
    top = sharpness(model, data, loss, parameters=patterns, tolerance=1e-4)
    assert top == pytest.approx(float(torch.linalg.eigvalsh(dense)[-1]), rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gives_what_the_same_weights_give_in_fp32(llama, dtype):
    model, tokens = llama
    half = copy.deepcopy(model).to(dtype)
    data = [{"input_ids": tokens, "labels": tokens}]
    estimate = hessian_diagonal(half, data, samples=2)
    assert {p.dtype for p in [*half.parameters(), *half.buffers()]} == {dtype}
    assert_close(dict(estimate), dict(hessian_diagonal(half.float(), data, samples=2)))


def test_activation_checkpointing_changes_nothing(llama):
    model, tokens = llama
    saving, data = copy.deepcopy(model), [{"input_ids": tokens, "labels": tokens}]
    layer = saving.model.layers[0]
    layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    assert_close(*(dict(hessian_diagonal(m, data, samples=2)) for m in (model, saving)))


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(3, 2, sparse=True)
        self.convolution, self.lstm = nn.Conv1d(2, 2, 2), nn.LSTM(2, 2, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.convolution(self.embedding(tokens).mT).mT)[0].square().sum()


def test_recurrent_convolutional_and_sparse_layers():
    torch.manual_seed(0)
    model, tokens = Mixed(), torch.randint(3, (2, 4))
    twin = copy.deepcopy(model).double()
    twin.embedding.sparse = False
    top = torch.linalg.eigvalsh(dense_hessian(twin, lambda f: f(tokens)))[-1]
    assert sharpness(model, [[tokens]]) == pytest.approx(float(top), rel=1e-4)
    assert model.embedding.sparse


def test_every_product_has_the_same_dropout():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(1, 1, bias=False))
    data = [(torch.ones(16, 1), torch.zeros(16, 1))] * 2
    estimate = hessian_diagonal(model, data, F.mse_loss, samples=5)
    assert estimate["1.weight"] > 0
    assert estimate.standard_error["1.weight"] == 0


def test_memory_does_not_grow_with_the_samples(small):
    model, data, _ = small
    calls, alive = [], []

    def loss(output, target):
        calls.append(None)
        if len(calls) in (5, 79):
            alive.append(sum(type(thing) is torch.Tensor for thing in gc.get_objects()))
        return F.cross_entropy(output, target)

    hessian_diagonal(model, data, loss, samples=40)
    assert alive[1] <= alive[0]


class Once(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x**2

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def test_a_layer_with_no_second_derivative_is_refused(small):
    model, data, _ = small
    with pytest.raises(ValueError, match="no second derivative"):
        sharpness(model, data, lambda output, target: F.cross_entropy(Once.apply(output), target))


def test_another_models_optimizer_is_refused(small):
    model, data, _ = small
    with pytest.raises(ValueError, match="holds none"):
        sharpness(model, data, F.cross_entropy, optimizer=two_rates(copy.deepcopy(model))[0])
