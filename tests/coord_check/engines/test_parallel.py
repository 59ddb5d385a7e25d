"""DDP, FSDP2 and tensor parallelism on two real ranks, against one process of plain torch."""

from functools import partial

import engine_cases as cases
import mup
import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.engines.parallel import DDPEngine, FSDPEngine
from mupcheck.models.losses import cross_entropy

ENGINES = {"ddp": DDPEngine, "fsdp": FSDPEngine}


def record(engine, name, optimizer, **options):
    return cases.record(ENGINES[engine](**options), name, optimizer)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("name", "optimizer", "options"),
    [("gpt", "adamw", {}), ("tied", "sgd", {"accumulation": 2, "clip": 0.1})],
)
def test_rows_are_those_of_plain_torch(two_ranks, engine, name, optimizer, options):
    first, second = two_ranks(record, engine, name, optimizer, **options)
    assert first.equals(second)
    assert cases.worst_error(first, cases.plain_record(name, optimizer, options.get("clip"))) < 1e-4


def test_the_comparison_notices_another_run():
    clipped, free = (cases.plain_record("tied", "sgd", clip) for clip in (0.1, None))
    assert cases.worst_error(clipped, free) > 0.1


def verdicts(engine, precision):
    return cases.verdicts(ENGINES[engine](precision=precision))


@pytest.mark.parametrize(("engine", "precision"), [("ddp", "fp32"), ("fsdp", "bf16")])
def test_verdict_and_culprit(two_ranks, engine, precision):
    assert two_ranks(verdicts, engine, precision) == [cases.RIGHT_VERDICTS] * 2


def record_mup_package(engine):
    return check(
        {64: partial(cases.with_mup_package, 64)},
        cases.data_for("mlp"),
        optimizer=lambda model: mup.MuAdam(model.parameters(), lr=0.01, eps=1e-4),
        loss=cross_entropy,
        engine=engine,
        seeds=1,
        progress=False,
        method="statistical",
    ).data


def test_the_mup_package_works_under_fsdp(two_ranks):
    sharded, _ = two_ranks(record_mup_package, "fsdp")
    assert cases.worst_error(sharded, record_mup_package(TorchEngine("cpu"))) < 1e-4


def split_gpt():
    model = cases.scaled("gpt").model(32)
    plan = {
        "blocks.*.mlp.up": ColwiseParallel(),
        "blocks.*.mlp.down": RowwiseParallel(),
        "blocks.*.attn.qkv": ColwiseParallel(output_layouts=Replicate()),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def record_split():
    return cases.record(DDPEngine(clip=0.1), model=split_gpt)


def test_tensor_parallel_shards_are_pooled(two_ranks):
    split, _ = two_ranks(record_split)
    quantities = [*cases.EXACT, "multiplier", "inner_multiplier", "fan_in", "fan_out", "size"]
    assert cases.worst_error(split, cases.plain_record(clip=0.1), quantities) < 1e-4


def updates_in_half_precision(is_split):
    def model():
        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        shape = (1, 2) if is_split else (2, 1)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
        whole = cases.scaled("gpt").model(32)
        if is_split:
            plan = {"blocks.*.mlp.up": ColwiseParallel(), "blocks.*.mlp.down": RowwiseParallel()}
            parallelize_module(whole, mesh["tensor"], plan)
        return fully_shard(whole, mesh=mesh["data"], mp_policy=policy)

    return cases.record(FSDPEngine(), optimizer="sgd", model=model)


@pytest.mark.parametrize("is_split", [False, True])
def test_updates_below_bf16s_rounding_are_read_from_the_shards(two_ranks, is_split):
    half, _ = two_ranks(updates_in_half_precision, is_split)
    assert cases.worst_error(half, cases.plain_record("gpt", "sgd"), ["update"]) < 0.05


def resume(engine, precision):
    return cases.losses_with_and_without_resuming(ENGINES[engine](clip=1.0, precision=precision))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_checkpoint_resumes_exactly(two_ranks, engine, precision):
    for straight, resumed in two_ranks(resume, engine, precision):
        assert resumed == straight
        assert straight == pytest.approx(
            cases.plain_losses(), rel=1e-4 if precision == "fp32" else 0.02
        )


def read_and_write(engine, precision):
    return cases.read_and_write(ENGINES[engine](precision=precision))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.02)])
def test_whole_weights_are_read_and_written(two_ranks, engine, precision, tolerance):
    results = two_ranks(read_and_write, engine, precision)
    cases.assert_reads_and_writes_as_plain_torch(results, tolerance)


def experts_under_an_older_fsdp():
    def model():
        holder = nn.Linear(4, 4)
        holder.experts = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
        return holder

    with pytest.MonkeyPatch.context() as patches:
        patches.delattr(FSDPModule, "set_reduce_scatter_unused_params", raising=False)
        with pytest.raises(NotImplementedError) as error:
            cases.record(FSDPEngine(), model=model)
    return str(error.value)


def test_experts_that_would_hang_are_refused(two_ranks):
    assert all("Upgrade torch" in own for own in two_ranks(experts_under_an_older_fsdp))


def record_fsdp1(use_orig_params):
    from torch.distributed.fsdp import FullyShardedDataParallel

    def model():
        options = {"device_id": torch.device("cpu"), "use_orig_params": use_orig_params}
        return FullyShardedDataParallel(cases.scaled("gpt").model(32), **options)

    with pytest.raises(NotImplementedError) as error:
        cases.record(FSDPEngine(), model=model)
    return str(error.value)


@pytest.mark.parametrize("use_orig_params", [False, True])
def test_fsdp1_is_refused(two_ranks, use_orig_params):
    assert "fully_shard" in two_ranks(record_fsdp1, use_orig_params)[0]
