"""A training script that knows nothing of mupcheck, with the habits of real ones as flags."""

import argparse
import atexit
import copy
import io
import itertools
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BASE, LR = 32, 1e-2


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.m = width / BASE
        self.stem, self.hidden = nn.Linear(8, width), nn.Linear(width, width, bias=False)
        self.head = nn.Linear(width, 4, bias=False)
        nn.init.normal_(self.head.weight, std=BASE**-0.5)

    def forward(self, x):
        return self.head(self.hidden(self.stem(x).tanh()).tanh() / self.m)


class Parts:
    def __init__(self, net):
        self.layers, self.m = [net.stem, net.hidden, net.head], net.m
        net._modules.clear()

    def train(self, mode):
        pass

    def __call__(self, x):
        stem, hidden, head = self.layers
        return head(hidden(stem(x).tanh()).tanh() / self.m)


def groups(model, hidden=-1):
    rest = [*model.stem.parameters(), *model.head.parameters()]
    return [{"params": rest}, {"params": [model.hidden.weight], "lr": LR * model.m**hidden}]


def examples():
    x = torch.randn(512, 8, generator=torch.Generator().manual_seed(0))
    return x, x[:, :4].argmax(1)


def loader(habits):
    data = TensorDataset(*examples())
    if dist.is_initialized():
        sampler = DistributedSampler(data, shuffle=False)
        return DataLoader(data, 32 // dist.get_world_size(), sampler=sampler)
    size = 16 if "accumulation" in habits else 32
    return DataLoader(data, size, shuffle="shuffle" in habits, num_workers="workers" in habits)


def save_whenever_possible(model, folder):
    def save(*_):
        (folder / "last words").touch()

    atexit.register(save)
    signal.signal(signal.SIGTERM, save)
    daemon = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (folder / "pids").write_text(f"{os.getpid()} {daemon.pid}")
    torch.save(model.state_dict(), folder / "init.pt")
    model.load_state_dict(torch.load(folder / "init.pt"))  # This is no resuming.


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("habits", nargs="*")
    parser.add_argument("--width", type=int, default=os.environ.get("MUPCHECK_WIDTH"))
    parser.add_argument("--hidden", type=float, default=-1)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--resume")
    args = parser.parse_intermixed_args()
    habits = args.habits
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = Net(args.width)
    if args.resume:
        model.load_state_dict(torch.load(args.resume))
    if args.folder:
        save_whenever_possible(model, args.folder)
    if "fsdp" in habits:
        from torch.distributed.fsdp import fully_shard

        fully_shard(model)
    teacher = copy.deepcopy(model) if "teacher" in habits else None
    parts = groups(model, args.hidden)
    parts = [[part] for part in parts] if "optimizers" in habits else [parts]
    optimizers = [torch.optim.Adam(part, lr=LR, fused="fused" in habits) for part in parts]
    factor = (lambda t: t / 2) if "warmup" in habits else (lambda t: 1)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(own, factor) for own in optimizers]
    if "state" in habits:  # As for a checkpoint at step 0. It steps the optimizer.
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        get_optimizer_state_dict(model, optimizers)
    if dist.is_initialized() and "fsdp" not in habits:
        model = nn.parallel.DistributedDataParallel(model)
    if "compile" in habits:
        model = torch.compile(model, backend="eager")
    if "parts" in habits:  # No one module holds them all.
        model = Parts(model)
    if "tracker" in habits:
        import wandb

        print("tracking:", not wandb.init(mode="offline").disabled)
    if "hang" in habits:
        time.sleep(600)
    train(model, teacher, optimizers, schedulers, args)


def train(model, teacher, optimizers, schedulers, args):
    habits = args.habits
    scaler = torch.amp.GradScaler("cpu", enabled="scaler" in habits)
    if scaler.is_enabled():  # A first step that overflows.
        scaler.scale(model(torch.ones(3, 8)).sum() * 1e38).backward()
        scaler.step(optimizers[0])
        scaler.update()
        model.zero_grad()
    batches, pieces = itertools.cycle(loader(habits)), 1 + ("accumulation" in habits)

    def backward():
        for x, y in itertools.islice(batches, pieces):
            if teacher:
                teacher(x)
            scaler.scale(F.cross_entropy(model(x), y) / pieces).backward()

    for _ in range(args.steps):
        if "evaluation" in habits:
            with torch.no_grad():
                model(torch.ones(3, 8))
        model.train("eval-mode" not in habits)
        if "closure" in habits:
            optimizers[0].step(backward)
        else:
            backward()
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.zero_grad()
            scheduler.step()
        if "snapshots" in habits:
            torch.save([model, copy.deepcopy(model)], io.BytesIO())
    sys.exit()


if __name__ == "__main__":
    main()
