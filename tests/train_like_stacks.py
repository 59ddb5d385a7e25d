"""Trains train_mlp's model as one of the large stacks would: train_like_stacks.py HOW WIDTH."""

import os
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

sys.path.append(os.path.dirname(__file__))
from train_mlp import LR, Net, groups


def adam(model):
    return torch.optim.Adam(groups(model), lr=LR)


def plain(model):
    return lambda x, labels: F.cross_entropy(model(x), labels).backward()


def traced_and_drawn_late(model):
    optimizer = adam(model)
    torch.jit.trace(model, torch.zeros(1, 8), check_trace=False)
    torch.fx.symbolic_trace(model)
    nn.init.trunc_normal_(model.stem.weight, std=0.3, a=-0.5, b=0.5)
    model.hidden.weight.data.normal_(std=model.hidden.in_features**-0.5)
    return optimizer, plain(model)


def masters(model, is_linked=True):
    optimizer, pairs = adam(model.bfloat16()), []
    for group in optimizer.param_groups:
        for at, parameter in enumerate(group["params"]):
            group["params"][at] = master = parameter.detach().float()
            pairs.append((parameter, master))
            if is_linked:
                parameter.main_param = master

    def backward(x, labels):
        for parameter, master in pairs:
            parameter.data.copy_(master)
        F.cross_entropy(model(x.bfloat16()).float(), labels).backward()
        for parameter, master in pairs:
            master.grad, parameter.grad = parameter.grad.float(), None

    return optimizer, backward


def copies(model):
    return masters(model, is_linked=False)


def pieces_of_masters(model):
    optimizer, backward = masters(model)
    model.hidden.weight.main_param = model.hidden.weight.main_param.flatten()[:7]
    return optimizer, backward


def graph(model):
    """No GPU is needed to say that a graph is being captured."""

    def backward(x, labels):
        capturing = dict.fromkeys(("is_initialized", "is_current_stream_capturing"), lambda: True)
        with patch.multiple(torch.cuda, **capturing):
            plain(model)(x, labels)

    return adam(model), backward


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        dist.all_reduce(x := x.clone())
        return x

    @staticmethod
    def backward(context, signal):
        return signal


def slices(model):
    """Megatron's tensor parallelism: each rank has plain tensors, with other values."""
    for layer, name, axis in (("stem", "weight", 0), ("stem", "bias", 0), ("hidden", "weight", 1)):
        own = getattr(model.get_submodule(layer), name).chunk(2, axis)[dist.get_rank()]
        setattr(model.get_submodule(layer), name, nn.Parameter(own.clone()))
    model.hidden.register_forward_hook(lambda _, args, output: Summed.apply(output))
    return adam(model), plain(model)


def stages(model):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = model.head if dist.get_rank() else model.stem
    stage = PipelineStage(part, dist.get_rank(), 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=F.cross_entropy)

    def backward(x, labels):
        return schedule.step(target=labels) if dist.get_rank() else schedule.step(x)

    return torch.optim.Adam(part.parameters()), backward


def stages_by_hand(model):
    def backward(x, labels):
        if dist.get_rank():
            dist.recv(torch.empty(len(x), model.head.in_features), 0)
        else:
            dist.send(model.stem(x).detach(), 1)

    return torch.optim.Adam((model.head if dist.get_rank() else model.stem).parameters()), backward


def main():
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Net(int(sys.argv[2]))
    optimizer, backward = globals()[sys.argv[1]](model)
    for _ in range(5):
        x = torch.randn(32, 8)
        backward(x, x[:, :4].argmax(1))
        optimizer.step()
        optimizer.zero_grad()
    sys.exit()


if __name__ == "__main__":
    main()
