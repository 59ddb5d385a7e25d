"""A watched run is the same run, bit for bit, and no failure of `watch` ends it."""

import copy
import io
import random
import resource
import signal
from contextlib import contextmanager, nullcontext
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from pytorch_optimizer import Kron
from small_checks import hooks_on, value
from torch import nn
from torch.nn.attention import flex_attention as flex
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from mupcheck.coord_check import read_table, watch
from mupcheck.coord_check.capture import side_pass
from mupcheck.coord_check.recording.updates import Updates

KEEP_PRODUCTS = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
CALLS = {
    "plain": lambda block, x: block(x),
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "selective": partial(checkpoint, use_reentrant=False, context_fn=KEEP_PRODUCTS),
}


class Blocks(nn.Module):
    """Its layers are square, so that no shape gives a mixed-up product away."""

    def __init__(self, call=CALLS["plain"]):
        super().__init__()
        self.call, self.stem, self.norm = call, nn.Linear(16, 16), nn.BatchNorm1d(16)
        layers = [nn.Linear(16, 16, bias=False), nn.GELU(), nn.Dropout(0.2)]
        self.block = nn.Sequential(*layers, nn.Linear(16, 16, bias=False))

    def forward(self, x):
        return self.call(self.block, self.norm(self.stem(x)))


def squares(model, x):
    return (model(x).float() - 1).square().mean()


def trained(folder, build=Blocks, prepare=None, kind=torch.optim.AdamW, loss=squares, **options):
    """All that the rest of a run depends on, after six steps of which four are samples."""
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(0)
    model = build()
    called = prepare(model) if prepare else model
    optimizer, losses = kind(model.parameters(), lr=0.01), []
    options = {"width": 16, "first": 2, "every": 2} | options
    with watch(model, optimizer, folder, **options) if folder else nullcontext():
        for _ in range(6):
            for _ in range(2):
                losses.append(loss(called, torch.randn(16, 16)))
                losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    state = {k: getattr(v, "_local_tensor", v) for k, v in model.state_dict().items()}
    return state, losses, torch.rand(1), np.random.rand(), random.random()


def assert_unchanged(folder, run=trained, updates=(2, 3, 5), **options):
    assert_close(run(folder, **options), run(None, **options), rtol=0, atol=0)
    rows = read_table(folder).query("quantity == 'update' and l1 > 0")
    assert sorted(set(rows["t"])) == list(updates)


@pytest.mark.parametrize("call", CALLS)
def test_checkpointing(tmp_path, call):
    assert_unchanged(tmp_path, build=partial(Blocks, CALLS[call]))


def test_selective_checkpointing_around_the_whole_model(tmp_path):
    assert_unchanged(tmp_path, prepare=lambda model: partial(CALLS["selective"], model))


def test_autocast(tmp_path):
    assert_unchanged(tmp_path, loss=torch.autocast("cpu", torch.bfloat16)(squares))


def test_compiled_with_dropout(tmp_path):
    """Inductor draws other masks than eager code does, so one uncompiled step would show."""

    def build():
        return nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.2))

    assert_unchanged(tmp_path, build=build, prepare=torch.compile)


def compiled_in_place(part, compile_):
    part.compile(**compile_.keywords)


COMPILED = {
    "wrapped": lambda model, compile_: compile_(model),
    "in place": lambda model, compile_: compiled_in_place(model, compile_) or model,
    "by block": lambda model, compile_: compiled_in_place(model.block, compile_) or model,
}


@pytest.mark.parametrize("how", COMPILED)
def test_every_real_step_runs_the_one_compiled_graph(tmp_path, how):
    torch.compiler.reset()
    runs = []

    def backend(graph, _):
        runs.append(0)

        def counted(*args):
            runs[-1] += 1
            return graph(*args)

        return counted

    compile_ = partial(torch.compile, backend=backend, fullgraph=True)
    trained(tmp_path, prepare=partial(COMPILED[how], compile_=compile_))
    assert runs == [12]
    assert set(read_table(tmp_path).query("quantity == 'update'")["t"]) == {2, 3, 5}


def test_a_model_inside_a_compiled_function_needs_an_example(tmp_path, caplog):
    loss = torch.compile(squares, backend="aot_eager", fullgraph=True)
    assert_unchanged(tmp_path / "without", updates=(), loss=loss)
    assert "`example`" in caplog.text
    assert_unchanged(tmp_path / "with", loss=loss, example=torch.ones(16, 16).tril())


def sharded(model):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    model.norm = nn.LayerNorm(16)
    fully_shard(model.block, mp_policy=policy)
    torch.manual_seed(dist.get_rank())
    return fully_shard(model, mp_policy=policy)


def compare_on_ranks(folder, prepare):
    prepare = {"fsdp": sharded, "ddp": nn.parallel.DistributedDataParallel}[prepare]
    options = {"build": partial(Blocks, CALLS["selective"]), "prepare": prepare}
    assert_close(trained(folder, **options), trained(None, **options), rtol=0, atol=0)


@pytest.mark.parametrize("prepare", ["fsdp", "ddp"])
def test_two_ranks(tmp_path, two_ranks, prepare):
    two_ranks(compare_on_ranks, tmp_path, prepare)
    assert value(read_table(tmp_path), "update", "block.0.weight", 5) > 0


def under_zero(folder, stage):
    from mupcheck.megatron_adapter import DeepSpeedEngine

    torch.manual_seed(0)
    engine = DeepSpeedEngine("cpu", zero_stage=stage, accumulation=2)
    run = engine.start(Blocks, lambda model: torch.optim.AdamW(model.parameters()), squares)
    with (
        watch(run.model, run.engine, folder, width=16, first=2, every=2)
        if folder
        else nullcontext()
    ):
        losses = [run.step(torch.randn(16, 16)).loss for _ in range(6)]
    weights = [run.read(parameter) for parameter in run.model.parameters()]
    run.close()
    return losses, weights


def compare_under_zero(folder, stage):
    assert_close(under_zero(folder, stage), under_zero(None, stage), rtol=0, atol=0)


@pytest.mark.parametrize("stage", [2, 3])
def test_zero(tmp_path, two_ranks, stage):
    two_ranks(compare_under_zero, tmp_path, stage)
    assert value(read_table(tmp_path), "update", "block.0.weight", 5) > 0


def fail_on_one_rank(folder):
    """The recorder fails in mid-pass, with weights yet to be gathered."""
    failures, observe = ["on rank 1"] if dist.get_rank() else [], Updates.observe

    def brittle(*args):
        if failures:
            raise MemoryError(failures.pop())
        observe(*args)

    with patch.object(Updates, "observe", brittle):
        watched = trained(folder, prepare=sharded)
    assert_close(watched, trained(None, prepare=sharded), rtol=0, atol=0)


def test_a_failure_on_one_rank_costs_one_sample(tmp_path, two_ranks):
    two_ranks(fail_on_one_rank, tmp_path)
    assert set(read_table(tmp_path)["t"]) == {2, 3, 5}


def test_an_optimizer_that_draws_from_numpy(tmp_path):
    assert_unchanged(tmp_path, kind=Kron)


class Collected:
    """Auxiliary losses, kept outside the model until the loop takes them."""

    def __init__(self):
        self.losses = []


COLLECTED, PASSES = Collected(), 0


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        global PASSES
        PASSES, self.calls, self.history = 0, 0, []
        self.table, self.layer = nn.Embedding(4, 16, max_norm=1.0), nn.LazyLinear(16)
        self.code = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.noise = torch.Generator().manual_seed(1)

    def forward(self, x):
        global PASSES
        PASSES, self.calls = PASSES + 1, self.calls + 1
        x = self.layer(x.mul_(2) + self.table(torch.arange(16) % 4))
        self.code.data.lerp_(x.detach().mean(0), 0.1)
        self.history.append(float(x.detach().std()))
        self.collect(x)
        scale = sum(self.history) / (PASSES + self.calls) + np.random.rand() + random.random()
        return x * scale + self.code + torch.randn(16, generator=self.noise)

    def collect(self, x):
        COLLECTED.losses.append(x.square().mean())


def test_whatever_the_forward_pass_writes_is_undone(tmp_path):
    def loss(model, x):
        total = squares(model, x) + sum(COLLECTED.losses) + x.mean()
        COLLECTED.losses.clear()
        return total

    assert_unchanged(tmp_path, build=Stateful, loss=loss)


class Capped(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 48), nn.Identity()

    def attend(self, x):
        query, key, values = self.qkv(x)[None, None].chunk(3, -1)
        mask = flex.create_block_mask(lambda b, h, q, k: q >= k, None, None, 16, 16, "cpu")

        def capped(score, b, h, q, k):
            return 5 * (score / 5).tanh() - 0.1 * (q - k).abs()

        return self.out(flex.flex_attention(query, key, values, capped, mask))

    def forward(self, x):
        return checkpoint(self.attend, x, use_reentrant=False)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_run_a_few_queries_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # It has no CPU backward kernel.
    monkeypatch.setattr(side_pass, "_MOST_SCORES", 5 * 16)
    model, x = Capped(), torch.randn(16, 16)
    optimizer = torch.optim.Adam(model.parameters())
    with torch.compiler.set_stance("force_eager"), watch(model, optimizer, tmp_path, width=16):
        (output := model(x)).sum().backward()
        optimizer.step()
    recorded = value(read_table(tmp_path), "activation", "out")
    assert recorded == pytest.approx(output.abs().mean().item(), rel=1e-5)


def test_the_model_can_be_saved_and_copied_at_any_step(tmp_path):
    model, call = nn.Sequential(nn.Linear(16, 16)), nn.Module.__call__
    optimizer = torch.optim.Adam(model.parameters())
    torch.save(model, before := io.BytesIO())
    with watch(model, optimizer, tmp_path, width=16):
        torch.save(model, inside := io.BytesIO())
        assert inside.getvalue() == before.getvalue()
        for _ in range(2):
            squares(model, torch.randn(4, 16)).backward()
            assert hooks_on(copy.deepcopy(model)) == 0
            optimizer.step()
            torch.save([copy.deepcopy(model), model, optimizer], io.BytesIO())
    assert nn.Module.__call__ is call
    assert not hasattr(nn.Sequential.forward, "__wrapped__")


@contextmanager
def full_disk(size):
    handler, limits = (
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.filterwarnings("error")
def test_a_full_disk_is_logged_and_leaves_whole_samples(tmp_path, caplog):
    trained(tmp_path / "whole")
    whole = (tmp_path / "whole" / "width16_seed0" / "data.csv").read_bytes()
    with full_disk(len(whole) - 100):
        result = trained(tmp_path / "full")
    assert_close(result, trained(None), rtol=0, atol=0)
    assert caplog.text.count("File too large") == 1
    assert read_table(tmp_path / "full").equals(read_table(tmp_path / "whole").query("t < 5"))


def test_a_failing_measurement_is_logged_once(tmp_path, caplog):
    result = trained(tmp_path, statistics={"ratio": lambda _: 1 / 0})
    assert_close(result, trained(None), rtol=0, atol=0)
    assert caplog.text.count("ZeroDivisionError") == 1
