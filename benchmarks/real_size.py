"""What a check costs at a real batch and vocabulary, beside a bare loop and the mup package.

python -m benchmarks.real_size [--only counts memory time]
"""

import argparse
from functools import partial
from unittest import mock

import mup.coord_check
import torch
import torch.nn.functional as F

from mupcheck.coord_check import TorchEngine, check
from mupcheck.coord_check.recording import host

from .launches import Launches
from .speed import CUDA, begin, clock, peak_memory
from .workloads import gpt_workload

STEPS, SEEDS = 4, 3
DEVICE = "cuda" if CUDA else "cpu"

if CUDA:
    PRECISION = "bf16"
    TIMED = WEIGHED = partial(gpt_workload, 12, (256, 512, 1024, 2048, 4096), 50_000, (4, 1024), 64)
else:
    PRECISION = "fp32"
    TIMED = partial(gpt_workload, 2, (32, 64, 128, 256, 512), 4096, (4, 256), 32)
    WEIGHED = partial(gpt_workload, 2, (16, 32, 64), 50_000, (1, 1024), 16)
COUNTED = partial(gpt_workload, 4, (16, 32, 64, 128, 256), 4096, (4, 256), 16)


def adamw(model):
    """Fused, so that plain training launches as few kernels as it can."""
    return mup.MuAdamW(model.parameters(), lr=1e-3, fused=True)


def bare_loop(workload, seeds=SEEDS, precision=PRECISION):
    """Plain training of the same models, for the same steps."""
    x, y = (tensor.to(DEVICE) for tensor in workload.data[0])

    def train(model):
        optimizer = adamw(model)
        for _ in range(STEPS):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=precision == "bf16"):
                loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return loss.item()

    return [train(build().to(DEVICE)) for build in [*workload.models.values()] * seeds]


def checked(workload, seeds=SEEDS, precision=PRECISION, **options):
    return check(
        workload.models,
        workload.data,
        optimizer=adamw,
        loss=F.cross_entropy,
        engine=TorchEngine(DEVICE, precision=precision),
        seeds=seeds,
        max_seeds=seeds,
        progress=False,
        **options,
    )


def mups_recording(workload):
    options = {"nsteps": STEPS, "nseeds": SEEDS, "cuda": CUDA, "show_progress": False}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=PRECISION == "bf16", cache_enabled=False):
        return mup.coord_check.get_coord_data(workload.models, workload.data, "adam", **options)


def row(measure, top, bottom, unit=""):
    top_text, bottom_text = (f"{x:,.{0 if bottom > 99 else 1}f}" for x in (top, bottom))
    print(f"| {measure} | {top / bottom:.2f}x | {top_text} / {bottom_text} {unit} |", flush=True)


def counted(job, **options):
    workload = COUNTED()
    as_on_a_gpu = mock.patch.object(host, "is_on_host", return_value=False)
    with as_on_a_gpu, Launches() as launches:
        job(workload, precision="bf16", **options)
    return launches


def counts():
    """Over plain training's, under bf16. They need no GPU, and are the same on every machine."""
    plain = counted(bare_loop, seeds=1)
    checks = {
        "Recording one seed": (counted(checked, seeds=1, method="statistical"), 1),
        "A default check": (counted(checked), SEEDS),
    }
    for name, (ours, seeds) in checks.items():
        flops = seeds * plain.flops.total()
        row(f"{name}: fp32 matrix FLOPs", ours.flops[torch.float32] / 1e9, flops / 1e9, "GFLOP")
        row(f"{name}: all matrix FLOPs", ours.flops.total() / 1e9, flops / 1e9, "GFLOP")
        row(f"{name}: operations", ours.operations.total(), seeds * plain.operations.total())
        row(f"{name}: kernels", ours.kernels.total(), seeds * plain.kernels.total())


def memory():
    """The rise in the peak of a process of its own, on the widest model."""
    ours, plain = (peak_memory(partial(job, seeds=1), WEIGHED) for job in (checked, bare_loop))
    row("Peak memory of a check, over plain training's", ours, plain, "MiB")
    try:
        checked(WEIGHED(), memory_limit=1)
    except MemoryError as error:
        row("The memory estimate, over that peak", error.needed / 2**20, ours, "MiB")


def seconds(job, workload):
    start = clock()
    result = job(workload)
    if CUDA:
        torch.cuda.synchronize()
    if getattr(result, "verdict", "pass") != "pass":
        raise RuntimeError(f"The workload is in muP, but the check says: {result}")
    return clock() - start


def times():
    """Each job once, after a small one that loads its libraries."""
    workload, exact = TIMED(), partial(checked, method="exact")
    jobs = (checked, bare_loop, exact, mups_recording)
    for job in jobs:
        job(gpt_workload(1, (16, 32, 64), head=16))
    ours, plain, twin, theirs = (seconds(job, workload) for job in jobs)
    row("Time of a default check, over plain training's", ours, plain, "s")
    row("Time of a default check, over mup's recording", ours, theirs, "s")
    row('Time of `method="exact"`, over mup\'s recording', twin, theirs, "s")


def main():
    parts = {"counts": counts, "memory": memory, "time": times}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    chosen = parser.parse_args().only
    begin()
    print("| Measure | Ratio | Of |\n|---|---|---|")
    for name in chosen:
        parts[name]()


if __name__ == "__main__":
    main()
