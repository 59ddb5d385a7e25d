"""A check takes nothing from its caller's state, and leaves nothing in it."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest
import torch
import torch._dynamo
import torch.distributed as dist
from small_checks import Net, run

from mupcheck.coord_check import FSDPEngine, TorchEngine
from mupcheck.coord_check.engines import Step
from mupcheck.coord_check.engines.base import retry_overflow

short = partial(run, widths=(16, 32), seeds=1, max_seeds=1, steps=3)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "mode", [partial(torch.autocast, "cpu", torch.float16), torch.no_grad, torch.inference_mode]
)
def test_the_callers_mode_is_neither_used_nor_changed(mode, precision):
    def state():
        modes = torch.is_autocast_enabled("cpu"), torch.is_inference_mode_enabled()
        return *modes, torch.is_grad_enabled()

    options = {"engine": TorchEngine("cpu", precision=precision), "device": None}
    with mode():
        before = state()
        inside = short(**options).data
        assert state() == before
    assert inside.equals(short(**options).data)


def test_checks_in_two_threads_do_not_disturb_each_other():
    alone, random_state = short().data, torch.get_rng_state()
    with ThreadPoolExecutor(2) as pool:
        reports = [pool.submit(short) for _ in range(2)]
    assert all(report.result().data.equals(alone) for report in reports)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch._dynamo.eval_frame._stance.stance == "default"


@pytest.mark.parametrize("engine", ["ddp", "deepspeed", FSDPEngine("cpu")])
def test_no_process_group_or_variable_is_left(engine):
    options = {"engine": engine, "device": "cpu" if isinstance(engine, str) else None}
    short()  # Torch itself sets a variable when the first optimizer is made.
    before = dict(os.environ)
    first = short(**options).data
    assert not dist.is_initialized()
    assert dict(os.environ) == before
    assert short(**options).data.equals(first)


def test_the_callers_process_group_stays():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        short(engine="deepspeed")
        assert len(dist.distributed_c10d._world.pg_map) == 1
    finally:
        dist.destroy_process_group()


def test_a_factorys_cache_holds_only_real_tensors():
    table = cache(torch.ones)

    def network(width):
        model = Net(width)
        model.register_buffer("table", table(width))
        return model

    short(network)
    assert [table(width).device.type for width in (16, 32)] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("overflows", "loss", "attempts"), [(3, 1.0, 4), (99, 1.0, 64), (99, torch.inf, 1)]
)
def test_an_overflow_is_retried_while_a_lower_scale_can_help(overflows, loss, attempts):
    made = []

    def attempt():
        made.append(Step(loss=torch.tensor(loss), skipped=len(made) < overflows))
        return made[-1]

    assert retry_overflow(attempt).loss.isnan() == (attempts <= overflows)
    assert len(made) == attempts
