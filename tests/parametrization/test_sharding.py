"""On two real ranks, each wrapper must train a scaled model as one process does."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from unusual_models import VOCABULARY, token_loss, tokens

from mupcheck.models import gpt
from mupcheck.parametrization import Parametrization, fold_multipliers

WIDTH, DEPTH = 64, 2
ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


def build(width, depth):
    return gpt.build(width, depth, vocabulary=VOCABULARY, heads=2)


def scaling():
    """It sets all three kinds of multiplier: the readout's, attention's and the branches'."""
    return Parametrization(build, 16, "depth_mup", base_depth=1)


def optimizer_of(mup, model):
    return mup.optimizer(model, "adamw", lr=0.01, eps=1e-4)


def start(mup):
    torch.manual_seed(0)
    return mup.model(WIDTH, DEPTH)


def loss_of(model, rows):
    return token_loss(model(tokens()[rows]), tokens(seed=1)[rows])


def trained(mup, model, rows):
    optimizer = optimizer_of(mup, model)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, rows).backward()
        optimizer.step()
    with torch.no_grad():
        return model(tokens()).numpy()


def own_rows():
    return slice(dist.get_rank(), None, 2)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh)
    return model


def under_ddp():
    mup = scaling()
    return trained(mup, DistributedDataParallel(start(mup)), own_rows())


def under_fsdp():
    mup = scaling()
    return trained(mup, sharded(copy.deepcopy(start(mup))), own_rows())


def under_zero3(folder):
    import deepspeed
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Two minutes of compiling.
    deepspeed.init_distributed("gloo", dist_init_required=False)
    mup = scaling()
    with deepspeed.zero.Init(config_dict_or_path=ZERO3, dtype=torch.float32):
        model = mup.model(WIDTH, DEPTH)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        assert model.head.weight.std().item() == pytest.approx((3 * 16) ** -0.5, rel=0.05)
        model.load_state_dict(start(mup).state_dict())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(mup, model), config=ZERO3)
    for _ in range(2):
        engine.backward(loss_of(engine, own_rows()))
        engine.step()
    with torch.no_grad():
        logits = engine(tokens()).numpy()
    engine.save_checkpoint(folder)
    engine.load_checkpoint(folder)
    with pytest.raises(RuntimeError, match="fold_multipliers"):
        build(WIDTH, DEPTH).load_state_dict(get_fp32_state_dict_from_zero_checkpoint(folder))
    engine.destroy()
    return logits


@pytest.mark.parametrize("wrapped", [under_ddp, under_fsdp, under_zero3])
def test_two_ranks_train_like_one_process(two_ranks, wrapped, tmp_path):
    arguments = []
    if wrapped is under_zero3:
        arguments = [str(tmp_path)]
        pytest.importorskip("deepspeed")
    mup = scaling()
    expected = trained(mup, start(mup), slice(None))
    for logits in two_ranks(wrapped, *arguments):
        assert_close(logits, expected, rtol=1e-4, atol=1e-5)


def meta_then_fsdp():
    mup = scaling()
    with torch.device("meta"):
        model = mup.model(256, DEPTH)
    sharded(model).to_empty(device="cpu")
    for tensor in model.parameters():
        tensor.to_local().detach().normal_(std=0.5)
    mup.rescale_init(model)
    layers = (model.embed.tokens, model.blocks[1].attn.out, model.head)
    return [layer.weight.full_tensor().std().item() for layer in layers]


def test_a_model_sharded_on_the_meta_device_gets_its_init(two_ranks):
    for sizes in two_ranks(meta_then_fsdp):
        assert sizes == pytest.approx([1, (3 * 256) ** -0.5, (3 * 16) ** -0.5], rel=0.02)


def saved_under_fsdp(folder):
    mup = scaling()
    model, resumed = sharded(start(mup)), sharded(mup.model(WIDTH, DEPTH))
    logits = trained(mup, model, own_rows())
    dcp.save(get_model_state_dict(model), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    whole = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
    torch.save(whole, folder / f"whole-{dist.get_rank()}.pt")
    plain = fold_multipliers(model, lambda: build(WIDTH, DEPTH), tokens())
    with torch.no_grad():
        return logits, resumed(tokens()).numpy(), plain(tokens()).numpy()


def test_a_sharded_model_resumes_and_folds_and_a_plain_one_refuses_it(two_ranks, tmp_path):
    for logits, resumed, folded in two_ranks(saved_under_fsdp, tmp_path):
        assert_close(resumed, logits, rtol=0, atol=0)
        assert_close(folded, logits)
    with pytest.raises(RuntimeError, match="fold_multipliers"):
        build(WIDTH, DEPTH).load_state_dict(torch.load(tmp_path / "whole-0.pt"))
