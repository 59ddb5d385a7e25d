"""Modules and outputs that a recorder can get wrong."""

import copy
import dataclasses
import math
import weakref

import pytest
import torch
from small_checks import Net, adam, batches, hooks_on, l1, record, run, value
from torch import nn
from torch.utils.checkpoint import checkpoint

from mupcheck.coord_check import TorchEngine, get_coord_data
from mupcheck.coord_check.recording import host

X = torch.linspace(-2, 1, 24).view(6, 4)


class Calls(nn.Module):
    """A linear layer, used as `how(layer, x)` says."""

    def __init__(self, how):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.how = nn.Linear(4, 4), how

    def forward(self, x):
        return self.how(self.layer, x)


LAYER = Calls(None).layer


def activations(frame):
    return frame[(frame.quantity == "activation") & (frame.t == 1)]


def test_only_floating_point_tensors_in_an_output_are_activations():
    class Cache:
        keys = torch.ones(2)

    @dataclasses.dataclass
    class Extra:
        state: torch.Tensor

    def mixed(layer, x):
        y = layer(x)
        return y, None, y > 0, y.argmax(1), 0.5, Cache(), {"extra": Extra(2 * y)}

    frame = record(lambda: Calls(mixed), X, loss=lambda output, _: output[0].sum())
    assert list(activations(frame).module) == ["layer", ":out[0]", ":out[6][extra][state]"]
    assert value(frame, "activation", ":out[6][extra][state]") == pytest.approx(2 * l1(LAYER(X)))


def test_a_transformers_output_with_its_cache():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_embd=8, n_head=2, n_layer=1, vocab_size=16, use_cache=True)
    tokens = torch.arange(8).view(2, 4)
    data = [{"input_ids": tokens, "labels": tokens}]
    options = {"mup": False, "dict_in_out": True, "show_progress": False}
    frame = get_coord_data({8: lambda: GPT2LMHeadModel(config)}, data, **options)
    by_name = frame[frame.t == 1].set_index("module").l1
    assert by_name[":out[logits]"] == by_name["lm_head"]
    assert not any("past_key_values" in name for name in by_name.index)


@pytest.mark.parametrize("factor", [0.0, math.inf, math.nan])
def test_zero_and_non_finite_activations_keep_their_rows(factor):
    frame = record(lambda: Calls(lambda layer, x: layer(x) * factor), X)
    assert value(frame, "activation", "") == pytest.approx(factor, nan_ok=True)


def test_each_call_of_a_module_has_its_own_row():
    frame = record(lambda: Calls(lambda layer, x: layer(layer(x))), X)
    assert value(frame, "activation", "layer", call=0) == pytest.approx(l1(LAYER(X)))
    assert value(frame, "activation", "layer", call=1) == pytest.approx(l1(LAYER(LAYER(X))))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_changes_no_row(reentrant):
    def recomputed(layer, x):
        return checkpoint(lambda h: layer(h).tanh(), x.requires_grad_(), use_reentrant=reentrant)

    plain = record(lambda: Calls(lambda layer, x: layer(x).tanh()), X, steps=3)
    checkpointed = record(lambda: Calls(recomputed), X, steps=3)
    if reentrant:  # Its first pass builds no graph.
        plain = plain[plain.quantity != "layer_gradient"]
    assert list(checkpointed.module) == list(plain.module)
    assert list(checkpointed.l1) == pytest.approx(list(plain.l1))


def test_a_model_that_is_already_compiled_shows_its_inner_modules():
    def compiled():
        model = torch.compile(Calls(lambda layer, x: layer(x).tanh()), backend="eager")
        model(X)
        return model

    frame = record(compiled, X)
    assert list(activations(frame).module) == ["layer", ""]
    assert value(frame, "update", "layer.weight", t=2) > 0


def test_an_in_place_operation_alters_neither_input_nor_earlier_output():
    def model():
        return nn.Sequential(copy.deepcopy(LAYER), nn.ReLU(inplace=True))

    frame = record(model, X, input_statistics=["l1"])
    assert value(frame, "activation", "0") == pytest.approx(l1(LAYER(X)))
    assert value(frame, "input", "1:in[0]") == pytest.approx(l1(LAYER(X)))
    assert value(frame, "activation", "1") == pytest.approx(l1(LAYER(X).relu()))


def test_a_model_that_writes_to_its_batch_leaves_the_next_step_alone():
    frame = record(
        lambda: Calls(lambda layer, x: layer(x.mul_(2))),
        X.clone(),
        optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0),
    )
    assert value(frame, "change", "layer", t=2) == 0


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_statistics_are_neither_rounded_nor_infinite(dtype):
    x = torch.tensor([[300.0, 1.0, 0.25, 0.125]], dtype=dtype)  # 300 ** 2 overflows fp16.
    model = nn.Sequential(nn.Identity(), nn.Linear(4, 1, dtype=dtype))
    frame = record(lambda: model, x, statistics=["l2"])
    assert value(frame, "activation", "0") == 301.375 / 4
    assert value(frame, "activation", "0", column="l2") == pytest.approx(90001.078125**0.5 / 2)


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_hooks_and_the_tracer_are_gone_after_an_exception(error):
    def crash(layer, x):
        layer(x)
        raise error("in forward")

    model = Calls(crash)
    with pytest.raises(error, match="in forward"):
        record(lambda: model, X)
    assert hooks_on(model) == 0
    assert not torch.overrides._get_current_function_mode_stack()


def test_one_model_is_alive_at_a_time_even_with_a_reference_cycle():
    built, alive = [], []

    def network(width):
        alive.append(sum(reference() is not None for reference in built))
        model = Net(width)
        model.cycle = [model]
        built.append(weakref.ref(model))
        return model

    run(network, (8, 16), seeds=2)
    assert len(alive) >= 4
    assert not any(alive)


def test_recording_leaves_the_run_as_it_would_have_been():
    def network():
        torch.manual_seed(0)
        layers = [nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.ReLU(True)]
        return nn.Sequential(*layers, nn.Linear(16, 4))

    def optimizer(model):
        return torch.optim.AdamW(model.parameters(), lr=0.1)

    x, recorded = batches(1)[0][0], []
    record(lambda: recorded.append(network()) or recorded[-1], x, optimizer=optimizer, steps=4)
    plain = network()
    steps = optimizer(plain)
    for _ in range(3):
        plain(x).square().mean().backward()
        steps.step()
        steps.zero_grad()
    plain(x)
    torch.testing.assert_close(recorded[-1].state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_micro_batches_pool_to_the_statistics_of_the_whole_batch():
    options = {"widths": (16,), "seeds": 1, "statistics": ["std", "max", "covl1"]}
    whole = run(**options).data
    pieces = run(**options, device=None, engine=TorchEngine("cpu", accumulation=4)).data
    chosen = whole.quantity.isin(["activation", "change", "update", "gradient", "loss"])
    for column in ("l1", "std", "max", "covl1"):
        expected = pytest.approx(list(whole[chosen][column]), rel=1e-4, nan_ok=True)
        assert list(pieces[chosen][column]) == expected


def test_values_leave_the_device_once_a_step(monkeypatch):
    monkeypatch.setattr(host, "is_on_host", lambda x: False)
    fetches = []
    for name in ("item", "tolist", "__float__", "__bool__", "cpu"):
        original = getattr(torch.Tensor, name)
        counted = lambda self, *a, f=original: fetches.append(f) or f(self, *a)  # noqa: E731
        monkeypatch.setattr(torch.Tensor, name, counted)
    record(lambda: nn.Sequential(*(nn.Linear(4, 4) for _ in range(20))), X, steps=3)
    assert len(fetches) == 1 + 3 + 1  # The batch's check for NaN, the steps, and eval mode.


@pytest.mark.gpu
def test_a_gpu_gives_the_verdicts_of_a_cpu():
    assert run(device="cuda").verdict == "pass"
    assert run(device="cuda", optimizer=lambda model: adam(model, hidden=0)).verdict == "fail"
