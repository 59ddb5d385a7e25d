"""Run by test_core.py on two ranks: each wrapper must train a scaled model as one process does."""

import copy

import deepspeed
import torch
import torch.distributed as dist
import unusual_models as zoo
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from mupcheck.parametrization import Parametrization

MUP = Parametrization(zoo.attender, 16)
INPUTS, TARGETS = zoo.tokens(), zoo.tokens(seed=1)
ZERO3 = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
}


def optimizer_of(model):
    return MUP.optimizer(model, "adamw", lr=0.01, eps=1e-4)


def loss_of(model, rows):
    return zoo.token_loss(model(INPUTS[rows]), TARGETS[rows])


def trained(model, rows):
    optimizer = optimizer_of(model)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(model, rows).backward()
        optimizer.step()
    return model(INPUTS)


def sharded(model):
    mesh = init_device_mesh("cpu", (2,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


def meta_then_fsdp():
    with torch.device("meta"):
        model = MUP.model(256)
    sharded(model).to_empty(device="cpu")
    for tensor in model.parameters():
        tensor.to_local().detach().normal_(std=0.5)
    MUP.rescale_init(model)
    return model[1].out.weight.full_tensor().std().item()


def zero3(start, rows):
    with deepspeed.zero.Init(config_dict_or_path=ZERO3, dtype=torch.float32):
        model = MUP.model(64)
    with deepspeed.zero.GatheredParameters(list(model.parameters()), modifier_rank=0):
        assert_close(model[2].weight.std().item(), 48**-0.5, rtol=0.1, atol=0)
        model.load_state_dict(start.state_dict())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer_of(model), config=ZERO3)
    for _ in range(2):
        engine.backward(loss_of(engine, rows))
        engine.step()
    return engine(INPUTS)


def main():
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Two minutes of compiling.
    deepspeed.init_distributed("gloo")
    rows = slice(dist.get_rank(), None, 2)
    torch.manual_seed(0)
    start = MUP.model(64)
    expected = trained(copy.deepcopy(start), slice(None))

    def agree(name, actual, wanted=expected, rtol=1e-4):
        assert_close(actual, wanted, rtol=rtol, atol=1e-5)
        if dist.get_rank() == 0:
            print(name, "agrees", flush=True)

    agree("ddp", trained(DistributedDataParallel(copy.deepcopy(start)), rows))
    agree("fsdp", trained(sharded(copy.deepcopy(start)), rows))
    agree("meta init", meta_then_fsdp(), (3 * 256) ** -0.5, rtol=0.01)
    agree("zero3", zero3(start, rows))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
